//! A ring of records from one process to another.
//!
//! A record is one cache line, which holds a small payload itself; a larger one lies in a second
//! ring of bytes, in the same order. The reader watches the stamp of the next record, so a small
//! message costs one cache miss. Each end keeps its own positions and only publishes copies: nothing
//! that the other end writes is used unchecked.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use zerocopy::{IntoBytes, transmute};

use super::record::{INLINE_LEN, Record};
use crate::sys::shared_memory::SharedMemory;
use crate::sys::{Fd, Result};

const SLOTS: u64 = 1024;
const BULK_LEN: u64 = 512 * 1024;
const LINE: u64 = 64;

/// The largest payload of one record.
pub const MAX_PAYLOAD: usize = 32 * 1024;

/// Two lines, because processors fetch them in pairs.
#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
struct Layout {
    /// How many records, and bulk bytes, the reader has finished with.
    read: Apart<[AtomicU64; 2]>,
    /// Set by a reader that wants waking when a record comes.
    reader_asleep: Apart<AtomicU64>,
    /// Set by a writer that wants waking when there is room.
    writer_asleep: Apart<AtomicU64>,
    slots: Apart<[[AtomicU64; 8]; SLOTS as usize]>,
}

const BULK_START: usize = size_of::<Layout>().next_multiple_of(4096);
const SIZE: usize = BULK_START + BULK_LEN as usize;

/// One end's view of the ring.
struct End {
    memory: SharedMemory,
    records: u64,
    bytes: u64,
}

impl End {
    #[inline]
    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is large enough and aligned, and any bits are valid atomics.
        unsafe { self.memory.start().cast().as_ref() }
    }

    #[inline]
    fn slot(&self, ahead: u64) -> &[AtomicU64; 8] {
        &self.layout().slots.0[((self.records + ahead) % SLOTS) as usize]
    }

    /// What the next record's slot shows once it is written.
    #[inline]
    fn stamp(&self) -> u32 {
        (self.records + 1) as u32
    }

    /// Where the next bulk payload lies, and the position after it. It never wraps.
    #[inline]
    fn place(&self, len: usize) -> (*mut [u8], u64) {
        assert!(len <= MAX_PAYLOAD);
        let room = (len as u64).next_multiple_of(LINE);
        let start = if self.bytes % BULK_LEN + room > BULK_LEN {
            self.bytes.next_multiple_of(BULK_LEN)
        } else {
            self.bytes
        };
        let address =
            self.memory.start().as_ptr().wrapping_add(BULK_START + (start % BULK_LEN) as usize);
        (std::ptr::slice_from_raw_parts_mut(address, len), start + room)
    }
}

/// Whether the other end asked to be woken. The fence pairs with the one in [`fall_asleep`]:
/// either this sees the request, or the sleeper sees what was published before it.
#[inline]
fn must_wake(asleep: &AtomicU64) -> bool {
    fence(SeqCst);
    asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0
}

fn fall_asleep(asleep: &AtomicU64) {
    asleep.store(1, Relaxed);
    fence(SeqCst);
}

fn stay_awake(asleep: &AtomicU64) {
    if asleep.load(Relaxed) != 0 {
        asleep.store(0, Relaxed);
    }
}

pub struct Writer {
    end: End,
    /// The reader's positions when last looked at.
    read: [u64; 2],
    announced: u64,
}

impl Writer {
    /// Makes a ring, and the descriptor that its reader needs.
    pub fn create() -> Result<(Self, Fd)> {
        let (memory, fd) = SharedMemory::create(SIZE)?;
        Ok((Self { end: End { memory, records: 0, bytes: 0 }, read: [0; 2], announced: 0 }, fd))
    }

    /// Whether a record with `len` bytes of payload fits.
    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        let bytes = if len > INLINE_LEN { self.end.place(len).1 } else { self.end.bytes };
        let fits = |[records, read]: [u64; 2]| {
            self.end.records.wrapping_sub(records) < SLOTS && bytes.wrapping_sub(read) <= BULK_LEN
        };
        if !fits(self.read) {
            self.read = self.end.layout().read.0.each_ref().map(|position| position.load(Acquire));
        }
        fits(self.read)
    }

    #[inline]
    pub fn written(&self) -> u64 {
        self.end.records
    }

    /// How many records the reader had taken when room was last short.
    pub fn taken(&self) -> u64 {
        self.read[0]
    }

    /// Writes a record, for which there must be room. `fill` supplies `record.len` bytes; if it
    /// fails, nothing is written.
    #[inline]
    pub fn write<E>(
        &mut self,
        mut record: Record,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let len = record.len as usize;
        if len > INLINE_LEN {
            let (payload, after) = self.end.place(len);
            // SAFETY: it lies within the mapping, in a part that the reader has released.
            fill(unsafe { &mut *payload })?;
            self.end.bytes = after;
        } else {
            fill(&mut record.inline[..len])?;
        }
        record.stamp = self.end.stamp();
        let (words, slot): ([u64; 8], _) = (transmute!(record), self.end.slot(0));
        (1..8).for_each(|index| slot[index].store(words[index], Relaxed));
        slot[0].store(words[0], Release);
        self.end.records += 1;
        Ok(())
    }

    /// Whether the reader must be woken for what has been written since the last call.
    #[inline]
    pub fn announce(&mut self) -> bool {
        std::mem::replace(&mut self.announced, self.end.records) != self.end.records
            && must_wake(&self.end.layout().reader_asleep.0)
    }

    /// Asks to be woken when there is more room. Look for room once more afterwards.
    pub fn sleep(&self) {
        fall_asleep(&self.end.layout().writer_asleep.0);
    }
}

/// The writer has broken the format.
#[derive(Debug)]
pub struct Corrupt;

pub struct Reader {
    end: End,
    released: u64,
}

impl Reader {
    pub fn attach(fd: &Fd) -> Result<Self> {
        Ok(Self {
            end: End { memory: SharedMemory::map(fd, SIZE)?, records: 0, bytes: 0 },
            released: 0,
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        let [stamp, _]: [u32; 2] = transmute!(self.end.slot(0)[0].load(Acquire));
        stamp != self.end.stamp()
    }

    /// Hands the next record and its payload to `consume`. `None` if there is none.
    ///
    /// A hostile writer can still change the payload, so copy any part of it that is to be trusted.
    #[inline]
    pub fn read<T>(
        &mut self,
        consume: impl FnOnce(&Record, &[u8]) -> Result<T, Corrupt>,
    ) -> Option<Result<T, Corrupt>> {
        if self.is_empty() {
            return None;
        }
        let record: Record = transmute!(self.end.slot(0).each_ref().map(|word| word.load(Relaxed)));
        self.end.records += 1;
        Some(match record.len as usize {
            len @ ..=INLINE_LEN => consume(&record, &record.inline.as_bytes()[..len]),
            len @ ..=MAX_PAYLOAD => {
                let payload;
                (payload, self.end.bytes) = self.end.place(len);
                // SAFETY: it lies within the mapping, and the writer keeps off it until it is released.
                consume(&record, unsafe { &*payload })
            }
            _ => Err(Corrupt),
        })
    }

    /// Gives back the room of what has been read. Returns whether the writer must be woken.
    #[inline]
    pub fn release(&mut self) -> bool {
        if std::mem::replace(&mut self.released, self.end.records) == self.end.records {
            return false;
        }
        let layout = self.end.layout();
        layout.read.0[1].store(self.end.bytes, Release);
        layout.read.0[0].store(self.end.records, Release);
        must_wake(&layout.writer_asleep.0)
    }

    /// Whether enough has been read that the writer may be short of room.
    ///
    /// A writer is never short while less than half the ring is in use, so releasing can wait till then.
    #[inline]
    pub fn should_release(&self) -> bool {
        let released_bytes = self.end.layout().read.0[1].load(Relaxed);
        self.end.records - self.released >= SLOTS / 8
            || self.end.bytes.wrapping_sub(released_bytes) >= BULK_LEN / 16
    }

    /// Asks to be woken by the next record. Look for one once more afterwards.
    pub fn sleep(&self) {
        fall_asleep(&self.end.layout().reader_asleep.0);
    }

    pub fn stay_awake(&self) {
        stay_awake(&self.end.layout().reader_asleep.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Writer, Reader) {
        let (writer, fd) = Writer::create().unwrap();
        (writer, Reader::attach(&fd).unwrap())
    }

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
        let (mut writer, mut reader) = pair();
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
            if reader.should_release() {
                reader.release();
            }
        }
        sender.join().unwrap();
    }

    #[test]
    fn a_sleeper_is_woken_once() {
        let (mut writer, reader) = pair();
        reader.sleep();
        assert!(!writer.announce());
        write(&mut writer, 0, 0);
        assert!(writer.announce());
        write(&mut writer, 1, 0);
        assert!(!writer.announce());
    }

    #[test]
    fn an_impossible_length_is_corruption() {
        let (mut writer, mut reader) = pair();
        write(&mut writer, 0, 0);
        reader.end.slot(0)[1..].iter().for_each(|word| word.store(u64::MAX, Relaxed));
        assert!(reader.read(|_, _| Ok(())).unwrap().is_err());
    }
}
