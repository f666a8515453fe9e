//! A mutex whose whole state is one word.
//!
//! parking_lot's own queues its waiters in a global table, which a forked child may inherit locked,
//! and makes a thread's first wait allocate, at which glibc aborts if memory is short.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use parking_lot::lock_api::{self, RawMutex, RawMutexTimed};
use rustix::thread::futex::{self, Flags, Timespec};

pub type Mutex<T> = lock_api::Mutex<Futex, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, Futex, T>;

const FREE: u32 = 0;
const HELD: u32 = 1;
/// Held, and some thread may be asleep.
const AWAITED: u32 = 2;
/// How often a thread looks at the lock before it sleeps: for a few microseconds.
const SPINS: u32 = 100;

pub struct Futex(AtomicU32);

impl Futex {
    /// Fails only once the deadline has passed.
    #[cold]
    fn wait(&self, deadline: Option<Instant>) -> bool {
        // A thread that has slept cannot tell whether others still do.
        let mut mark = HELD;
        loop {
            for _ in 0..SPINS {
                if self.0.load(Relaxed) == FREE && self.take(mark) {
                    return true;
                }
                std::hint::spin_loop();
            }
            if self.0.swap(AWAITED, Acquire) == FREE {
                return true;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return false;
            }
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            // Whatever ends the sleep, the lock is looked at again.
            let _ = futex::wait(&self.0, Flags::PRIVATE, AWAITED, timeout.as_ref());
            mark = AWAITED;
        }
    }

    #[inline]
    fn take(&self, mark: u32) -> bool {
        self.0.compare_exchange(FREE, mark, Acquire, Relaxed).is_ok()
    }
}

// SAFETY: only the thread that has moved the word from `FREE` holds the lock.
unsafe impl RawMutex for Futex {
    const INIT: Self = Self(AtomicU32::new(FREE));
    type Guard = ();

    #[inline]
    fn lock(&self) {
        if !self.take(HELD) {
            self.wait(None);
        }
    }

    #[inline]
    fn try_lock(&self) -> Option<()> {
        self.take(HELD).then_some(())
    }

    #[inline]
    unsafe fn unlock(&self, (): ()) {
        if self.0.swap(FREE, Release) == AWAITED {
            let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
        }
    }

    fn is_locked(&self) -> bool {
        self.0.load(Relaxed) != FREE
    }
}

// SAFETY: as above.
unsafe impl RawMutexTimed for Futex {
    type Duration = Duration;
    type Instant = Instant;

    fn try_lock_for(&self, timeout: Duration) -> Option<()> {
        self.wait(Instant::now().checked_add(timeout)).then_some(())
    }

    fn try_lock_until(&self, deadline: Instant) -> Option<()> {
        self.wait(Some(deadline)).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns_and_none_is_left_asleep() {
        let count = Mutex::new(0);
        let add = || {
            for _ in 0..500 {
                let mut held = count.lock();
                let seen = *held;
                std::thread::yield_now();
                *held = seen + 1;
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(add)));
        assert_eq!(*count.lock(), 2000);
    }

    #[test]
    fn a_timed_wait_gives_up() {
        let lock = Mutex::new(());
        let held = lock.lock();
        assert!(lock.try_lock_for(Duration::from_millis(1)).is_none());
        drop(held);
        assert!(lock.try_lock_for(Duration::ZERO).is_some());
    }
}
