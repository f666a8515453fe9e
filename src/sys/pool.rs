//! A heap of fixed size, for when `malloc` has nothing left.
//!
//! It has no lock, so a child finds it usable whatever other threads were doing at the `fork`.

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering};

/// A block lies within one row, so that one word can mark it.
const UNITS_PER_ROW: usize = u64::BITS as usize;
const ALIGNMENT: usize = 4096;

/// `UNIT` is a power of two. Its pages cost nothing until they are used.
#[repr(C, align(4096))]
pub struct Pool<const UNIT: usize, const ROWS: usize> {
    rows: UnsafeCell<MaybeUninit<[[[u8; UNIT]; UNITS_PER_ROW]; ROWS]>>,
    taken: [AtomicU64; ROWS],
}

// SAFETY: `taken` gives each unit to one owner at a time.
unsafe impl<const UNIT: usize, const ROWS: usize> Sync for Pool<UNIT, ROWS> {}

impl<const UNIT: usize, const ROWS: usize> Pool<UNIT, ROWS> {
    pub const fn new() -> Self {
        let taken = [const { AtomicU64::new(0) }; ROWS];
        Self { rows: UnsafeCell::new(MaybeUninit::uninit()), taken }
    }

    pub fn take(&self, layout: Layout) -> Option<*mut u8> {
        let units = Self::units(layout);
        if units > UNITS_PER_ROW || layout.align() > ALIGNMENT {
            return None;
        }
        let step = layout.align().div_ceil(UNIT);
        let mut places = (0..ROWS).flat_map(|row| {
            (0..=UNITS_PER_ROW - units).step_by(step).map(move |first| (row, first))
        });
        let (row, first) = places.find(|&(row, first)| {
            let wanted = marks(first, units);
            let claim = |taken| (taken & wanted == 0).then_some(taken | wanted);
            self.taken[row].try_update(Ordering::Acquire, Ordering::Relaxed, claim).is_ok()
        })?;
        Some(self.start().wrapping_add((row * UNITS_PER_ROW + first) * UNIT))
    }

    #[inline]
    pub fn owns(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.start().addr()) < size_of_val(&self.rows)
    }

    /// # Safety
    /// `block` came from [`Self::take`] with this `layout`, and is not used again.
    #[cold]
    pub unsafe fn give_back(&self, block: *mut u8, layout: Layout) {
        let unit = (block.addr() - self.start().addr()) / UNIT;
        let freed = marks(unit % UNITS_PER_ROW, Self::units(layout));
        self.taken[unit / UNITS_PER_ROW].fetch_and(!freed, Ordering::Release);
    }

    fn start(&self) -> *mut u8 {
        self.rows.get().cast()
    }

    fn units(layout: Layout) -> usize {
        layout.size().div_ceil(UNIT).max(1)
    }
}

fn marks(first: usize, units: usize) -> u64 {
    u64::MAX >> (UNITS_PER_ROW - units) << first
}

#[cfg(test)]
mod tests {
    use std::{iter, slice, thread};

    use super::*;

    fn layout(size: usize, align: usize) -> Layout {
        Layout::from_size_align(size, align).unwrap()
    }

    #[test]
    fn all_of_it_can_be_taken_and_taken_again() {
        let pool = Pool::<64, 3>::new();
        for (size, count) in [(1, 192), (4096, 3), (65, 96), (1300, 9)] {
            let blocks: Vec<_> = iter::from_fn(|| pool.take(layout(size, 1))).collect();
            assert_eq!(blocks.len(), count);
            for block in blocks {
                assert!(pool.owns(block) && pool.owns(block.wrapping_add(size - 1)));
                // SAFETY: it was taken above.
                unsafe { pool.give_back(block, layout(size, 1)) };
            }
        }
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        let pool = Pool::<64, 3>::new();
        assert_eq!([pool.take(layout(4097, 1)), pool.take(layout(1, 8192))], [None, None]);
        assert!(!pool.owns(pool.start().wrapping_sub(1)));
        assert!(!pool.owns(pool.start().wrapping_add(3 * 4096)));
    }

    #[test]
    fn threads_get_aligned_blocks_of_their_own() {
        let pool = Pool::<64, 8>::new();
        let work = |mark: u8| {
            let mut random = fastrand::Rng::with_seed(mark.into());
            for _ in 0..5000 {
                let layout = layout(random.usize(1..=1500), 1 << random.u32(0..=12));
                let block = pool.take(layout).unwrap();
                assert_eq!(block.addr() % layout.align(), 0);
                // SAFETY: the block is this thread's until it is given back.
                unsafe {
                    block.write_bytes(mark, layout.size());
                    thread::yield_now();
                    assert!(slice::from_raw_parts(block, layout.size()).iter().all(|&b| b == mark));
                    pool.give_back(block, layout);
                }
            }
        };
        thread::scope(|scope| (0..4).for_each(|mark| _ = scope.spawn(move || work(mark))));
    }
}
