//! The shared memory of one ring. The rules for using it are in `ring`, which the loom tests run
//! on a model of this file.

pub use std::sync::atomic::{AtomicU64, fence};

use crate::sys::shared_memory::SharedMemory;
use crate::sys::{Fd, Result};

pub const SLOTS: u64 = 1024;
pub const BULK_LEN: u64 = 1024 * 1024;
/// The largest payload of one record.
pub const MAX_PAYLOAD: usize = 32 * 1024;

/// Two cache lines, because processors fetch them in pairs.
#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
struct Layout {
    released: Apart<[AtomicU64; 2]>,
    reader_asleep: Apart<AtomicU64>,
    writer_asleep: Apart<AtomicU64>,
    prefers_ring: Apart<AtomicU64>,
    slots: Apart<[[AtomicU64; 8]; SLOTS as usize]>,
}

const BULK_START: usize = size_of::<Layout>().next_multiple_of(4096);
const SIZE: usize = BULK_START + BULK_LEN as usize;

pub struct Medium(SharedMemory);

impl Medium {
    /// Makes a ring's memory, and the descriptor that the other end needs.
    pub fn create() -> Result<(Self, Fd)> {
        SharedMemory::create(SIZE).map(|(memory, fd)| (Self(memory), fd))
    }

    pub fn attach(fd: &Fd) -> Result<Self> {
        SharedMemory::map(fd, SIZE).map(Self)
    }

    /// How many records, and bulk bytes, the reader has finished with.
    #[inline]
    pub fn released(&self) -> &[AtomicU64; 2] {
        &self.layout().released.0
    }

    /// Set by a reader that wants waking when a record comes.
    #[inline]
    pub fn reader_asleep(&self) -> &AtomicU64 {
        &self.layout().reader_asleep.0
    }

    /// Set by a writer that wants waking when there is room.
    #[inline]
    pub fn writer_asleep(&self) -> &AtomicU64 {
        &self.layout().writer_asleep.0
    }

    /// Set by a reader that finds loans slower than the ring.
    pub fn prefers_ring(&self) -> &AtomicU64 {
        &self.layout().prefers_ring.0
    }

    #[inline]
    pub fn slot(&self, position: u64) -> &[AtomicU64; 8] {
        &self.layout().slots.0[(position % SLOTS) as usize]
    }

    /// Starts taking a slot's cache line from the reader, so that writing it will not have to wait.
    #[inline]
    pub fn prepare_slot(&self, position: u64) {
        prepare_line(self.slot(position).as_ptr().cast());
    }

    /// The same for a line of the bulk bytes.
    #[inline]
    pub fn prepare_bulk(&self, position: u64) {
        prepare_line(self.bulk(position, 0).cast());
    }

    /// Lends bulk bytes that the reader has released.
    #[inline]
    pub fn write_bulk<T>(
        &mut self,
        position: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        // SAFETY: `bulk` stays within the mapping, and `&mut self` lends it once. A peer that breaks
        // the rules changes only bytes that are copied and never interpreted.
        fill(unsafe { &mut *self.bulk(position, len) })
    }

    /// Lends bulk bytes that the writer has published.
    #[inline]
    pub fn read_bulk<T>(&self, position: u64, len: usize, consume: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: as in `write_bulk`; whatever is interpreted is copied out first.
        consume(unsafe { &*self.bulk(position, len) })
    }

    #[inline]
    fn bulk(&self, position: u64, len: usize) -> *mut [u8] {
        let offset = (position % BULK_LEN) as usize;
        assert!(len <= BULK_LEN as usize - offset);
        std::ptr::slice_from_raw_parts_mut(
            self.0.start().as_ptr().wrapping_add(BULK_START + offset),
            len,
        )
    }

    #[inline]
    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is large enough and aligned, and any bits are valid atomics.
        unsafe { self.0.start().cast().as_ref() }
    }
}

#[inline]
fn prepare_line(line: *const u8) {
    // SAFETY: a hint, which accesses no memory. The intrinsic needs a target feature for it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering;

    use super::super::record::{INLINE_LEN, Record};
    use super::super::ring::{Reader, Writer};
    use super::*;

    fn write(writer: &mut Writer, number: u32, len: usize) {
        let record = Record { sequence: number, len: len as u32, ..Record::default() };
        let fill = |payload: &mut [u8]| {
            payload.fill(number as u8);
            Ok::<_, ()>(())
        };
        writer.write(record, fill).unwrap();
    }

    #[test]
    fn records_of_every_size_cross_in_order_between_threads() {
        const COUNT: u32 = 5000;
        let len = |number: u32| {
            [0, 1, INLINE_LEN, INLINE_LEN + 1, 1000, MAX_PAYLOAD, 7][number as usize % 7]
        };
        let (medium, fd) = Medium::create().unwrap();
        let (mut writer, mut reader) =
            (Writer::new(medium), Reader::new(Medium::attach(&fd).unwrap()));
        let sender = std::thread::spawn(move || {
            for number in 0..COUNT {
                while !writer.has_room(len(number)) {
                    std::thread::yield_now();
                }
                write(&mut writer, number, len(number));
            }
        });
        for number in 0..COUNT {
            while reader.is_empty() {
                std::thread::yield_now();
            }
            let got = reader.read(|record, payload| Ok((record.sequence, payload.to_vec())));
            assert_eq!(got.unwrap().unwrap(), (number, vec![number as u8; len(number)]));
            reader.release();
        }
        sender.join().unwrap();
    }

    #[test]
    fn an_impossible_length_is_corruption() {
        let (medium, fd) = Medium::create().unwrap();
        write(&mut Writer::new(medium), 0, 0);
        let medium = Medium::attach(&fd).unwrap();
        medium.slot(0)[1..].iter().for_each(|word| word.store(u64::MAX, Ordering::Relaxed));
        assert!(Reader::new(medium).read(|_, _| Ok(())).unwrap().is_err());
    }

    #[test]
    fn memory_that_could_shrink_is_refused() {
        let fd = Fd::open(|| {
            rustix::fs::memfd_create("unsealed", rustix::fs::MemfdFlags::ALLOW_SEALING)
        })
        .unwrap();
        rustix::fs::ftruncate(&fd, SIZE as u64).unwrap();
        assert!(Medium::attach(&fd).is_err());
    }
}
