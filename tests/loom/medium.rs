//! A ring's memory as loom sees it, with room for one record.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
pub use loom::sync::atomic::{AtomicU64, fence};

pub const SLOTS: u64 = 1;
pub const BULK_LEN: u64 = 64;
pub const MAX_PAYLOAD: usize = 64;

#[derive(Clone)]
pub struct Medium(Arc<Memory>);

struct Memory {
    released: [AtomicU64; 2],
    reader_asleep: AtomicU64,
    writer_asleep: AtomicU64,
    slots: [[AtomicU64; 8]; SLOTS as usize],
    bulk: UnsafeCell<[u8; BULK_LEN as usize]>,
}

impl Default for Medium {
    fn default() -> Self {
        Self(Arc::new(Memory {
            released: Default::default(),
            reader_asleep: Default::default(),
            writer_asleep: Default::default(),
            slots: Default::default(),
            bulk: UnsafeCell::new([0; BULK_LEN as usize]),
        }))
    }
}

impl Medium {
    pub fn released(&self) -> &[AtomicU64; 2] {
        &self.0.released
    }

    pub fn reader_asleep(&self) -> &AtomicU64 {
        &self.0.reader_asleep
    }

    pub fn writer_asleep(&self) -> &AtomicU64 {
        &self.0.writer_asleep
    }

    pub fn slot(&self, position: u64) -> &[AtomicU64; 8] {
        self.0.slots.iter().cycle().nth(position as usize).unwrap()
    }

    pub fn prepare_slot(&self, _: u64) {}

    pub fn prepare_bulk(&self, _: u64) {}

    pub fn write_bulk<T>(
        &mut self,
        position: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        self.0.bulk.with_mut(|bulk| {
            // SAFETY: loom fails the test before it lends the cell to a racing access.
            fill(&mut unsafe { &mut *bulk }[(position % BULK_LEN) as usize..][..len])
        })
    }

    pub fn read_bulk<T>(&self, position: u64, len: usize, consume: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: as in `write_bulk`.
        self.0
            .bulk
            .with(|bulk| consume(&unsafe { &*bulk }[(position % BULK_LEN) as usize..][..len]))
    }
}
