//! Running out of memory without aborting the program, which is all that Rust would do.
//!
//! The process keeps a reserve of address space that it never touches. When an allocation fails,
//! the reserve is given back and the allocation tried again, so the step in hand is finished and
//! connections carry on. Whatever would make a new object asks [`require_room`] first.
//!
//! The program can take what is given back, so behind the reserve are two pools that it cannot reach.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::Result;
use super::pool::Pool;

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

/// 1 MiB for blocks of up to 4 KiB, and 4 MiB for those of up to 512 KiB, such as the links' buffers.
static SMALL: Pool<64, 256> = Pool::new();
static LARGE: Pool<8192, 8> = Pool::new();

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

#[cold]
fn from_pools(layout: Layout) -> Option<*mut u8> {
    SMALL.take(layout).or_else(|| LARGE.take(layout))
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: every block goes back to where it came from, and a call that fails changes nothing.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = with_reserve(layout.size(), || unsafe { System.alloc(layout) });
        if block.is_null() { from_pools(layout).unwrap_or_default() } else { block }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = with_reserve(layout.size(), || unsafe { System.alloc_zeroed(layout) });
        if !block.is_null() {
            return block;
        }
        // SAFETY: the block has just been taken, with that size.
        let clear = |block: &*mut u8| unsafe { block.write_bytes(0, layout.size()) };
        from_pools(layout).inspect(clear).unwrap_or_default()
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !SMALL.owns(block) && !LARGE.owns(block) {
            // SAFETY: the caller's promise.
            let resized = with_reserve(size, || unsafe { System.realloc(block, layout, size) });
            if !resized.is_null() {
                return resized;
            }
        }
        // SAFETY: the caller promises that `size` suits the alignment, and a new block is apart.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            if SMALL.owns(block) {
                SMALL.give_back(block, layout);
            } else if LARGE.owns(block) {
                LARGE.give_back(block, layout);
            } else {
                System.dealloc(block, layout);
            }
        }
    }
}
