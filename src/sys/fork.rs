//! Surviving `fork`: the child closes every internal descriptor and starts with fresh state.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use once_cell::sync::OnceCell;
use rustc_hash::{FxBuildHasher, FxHashSet};

static EPOCH: AtomicU32 = AtomicU32::new(0);

/// Held across `fork`, so that no descriptor is open but unlisted when the child is made.
static INTERNAL: Mutex<FxHashSet<RawFd>> = Mutex::new(FxHashSet::with_hasher(FxBuildHasher));

type Descriptors = MutexGuard<'static, FxHashSet<RawFd>>;

struct Held(UnsafeCell<Option<Descriptors>>);

// SAFETY: only the thread that holds `INTERNAL` touches the cell.
unsafe impl Sync for Held {}

static HELD: Held = Held(UnsafeCell::new(None));

/// Identifies this process among its ancestors: an object from another epoch was inherited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(u32);

impl Epoch {
    #[inline]
    pub fn current() -> Self {
        Self(EPOCH.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }
}

/// The descriptors that a child must close. No `fork` completes while this is held.
pub(super) fn internal_descriptors() -> Descriptors {
    install_handlers();
    lock()
}

/// For a step under a global lock of a crate's or of libc's, which a child would never see freed.
///
/// `step` must not open or close a descriptor.
pub fn uninterrupted<T>(step: impl FnOnce() -> T) -> T {
    let _no_fork = internal_descriptors();
    step()
}

fn lock() -> Descriptors {
    INTERNAL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The first call would be too late: a `fork` that is under way runs no handler that is new.
#[used]
// SAFETY: the loader calls each function of this section once, and this one needs nothing set up.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = install_handlers;

extern "C" fn install_handlers() {
    extern "C" fn install() {
        // A child starts this again if its parent had not quite finished, and has the handlers.
        if Epoch::current() != Epoch(0) {
            return;
        }
        // An allocator registers its own when first used. It must be the earlier, so that `fork`
        // takes its locks after `INTERNAL`, whose holder may allocate.
        drop(std::hint::black_box(Box::new(0)));
        // SAFETY: the handlers are functions of a library that is never unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
    // Unlike Rust's `Once`, glibc's recovers from a `fork` in the middle of the routine.
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    // SAFETY: only `pthread_once` touches the control word.
    unsafe { libc::pthread_once(&raw mut ONCE, install) };
}

extern "C" fn before() {
    let descriptors = lock();
    // SAFETY: this thread holds `INTERNAL`.
    unsafe { *HELD.0.get() = Some(descriptors) };
}

fn release() -> Option<Descriptors> {
    // SAFETY: this thread has held `INTERNAL` since `before`.
    unsafe { (*HELD.0.get()).take() }
}

extern "C" fn in_parent() {
    release();
}

extern "C" fn in_child() {
    EPOCH.fetch_add(1, Ordering::Relaxed);
    if let Some(mut descriptors) = release() {
        // A handler may run where the allocator must not, and this keeps the set's memory.
        for fd in descriptors.drain() {
            // SAFETY: its owner belongs to the old epoch, so it will not close it again.
            unsafe { rustix::io::close(fd) };
        }
    }
}

/// A lazily made static that a forked child sees as not made yet.
///
/// The parent's value is never dropped in the child: another thread may have been half way through
/// changing it.
pub struct PerProcess<T>(AtomicPtr<Generation<T>>, PhantomData<OnceCell<T>>);

struct Generation<T> {
    epoch: Epoch,
    cell: OnceCell<T>,
    /// Keeps the parent's within reach, so that a leak checker in the child does not report it.
    _inherited: *mut Self,
}

impl<T> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is only of use as a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    #[inline]
    pub fn get(&'static self) -> Option<&'static T> {
        // SAFETY: the pointer is null or a leaked box.
        let Generation { epoch, cell, .. } = unsafe { self.0.load(Ordering::Acquire).as_ref() }?;
        if epoch.is_current() { cell.get() } else { None }
    }

    /// Makes the value if need be. After a failure the next call tries again.
    pub fn get_or_try_init<E>(
        &'static self,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<&'static T, E> {
        self.cell().get_or_try_init(make)
    }

    pub fn get_or_init(&'static self, make: impl FnOnce() -> T) -> &'static T {
        self.cell().get_or_init(make)
    }

    fn cell(&'static self) -> &'static OnceCell<T> {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null or a leaked box.
            match unsafe { seen.as_ref() } {
                Some(Generation { epoch, cell, .. }) if epoch.is_current() => return cell,
                _ => install_handlers(),
            }
            let fresh = Box::into_raw(Box::new(Generation {
                epoch: Epoch::current(),
                cell: OnceCell::new(),
                _inherited: seen,
            }));
            if self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Relaxed).is_err() {
                // SAFETY: another thread won, so nobody else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
