//! Running out of memory without aborting the program, which is all that Rust would do.
//!
//! The process keeps a reserve of address space that it never touches. When an allocation fails,
//! the reserve is given back and the allocation tried again, so the step in hand is finished and
//! connections carry on. Whatever would make a new object asks [`require_room`] first.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::Result;

const LEAST_RESERVE: usize = 8 << 20;
const MOST_RESERVE: usize = 512 << 20;
/// Tables grow by doubling, several of them at about the same time, so the reserve is this many
/// times the largest block that has been asked for.
const HEADROOM: usize = 4;

/// A mapping that begins with its own length, or null.
static RESERVE: AtomicPtr<usize> = AtomicPtr::new(ptr::null_mut());
/// How long the reserve was made, and how long it should be.
static KEPT: AtomicUsize = AtomicUsize::new(0);
static WANTED: AtomicUsize = AtomicUsize::new(LEAST_RESERVE);

/// `ENOMEM` unless there is a full reserve. While there is, this makes no system call.
#[inline]
pub fn require_room() -> Result<()> {
    let wanted = WANTED.load(Ordering::Relaxed);
    if RESERVE.load(Ordering::Relaxed).is_null() || KEPT.load(Ordering::Relaxed) < wanted {
        return refill(wanted);
    }
    Ok(())
}

#[cold]
fn refill(len: usize) -> Result<()> {
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks the address, and the new mapping is ours to write.
    let reserve = unsafe {
        let start = mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE)?;
        start.cast::<usize>().write(len);
        start.cast()
    };
    KEPT.store(len, Ordering::Relaxed);
    replace(reserve);
    Ok(())
}

#[cold]
fn replace(reserve: *mut usize) {
    let old = RESERVE.swap(reserve, Ordering::AcqRel);
    if !old.is_null() {
        // SAFETY: the swap has made this the mapping's only owner.
        let _ = unsafe { mm::munmap(old.cast::<c_void>(), old.read()) };
    }
}

#[inline]
fn with_reserve(size: usize, allocate: impl Fn() -> *mut u8) -> *mut u8 {
    if size > LEAST_RESERVE / HEADROOM {
        WANTED.fetch_max(size.saturating_mul(HEADROOM).min(MOST_RESERVE), Ordering::Relaxed);
    }
    let block = allocate();
    if !block.is_null() {
        return block;
    }
    replace(ptr::null_mut());
    allocate()
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: every block is the system allocator's, and a call that fails changes nothing.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        with_reserve(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        with_reserve(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        with_reserve(size, || unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}
