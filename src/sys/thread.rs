//! The library's own thread.

use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use super::{Result, from_io};

const STACK_SIZE: usize = 512 * 1024;

/// Starts a thread on which none of the program's signal handlers will ever run.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are written before they are read. A new thread inherits its maker's mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = std::thread::Builder::new().name(name.into()).stack_size(STACK_SIZE).spawn(body);
    // SAFETY: `before` was filled in above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    spawned.map(drop).map_err(from_io)
}

/// Asks for short turns on the processor. From Linux 6.12 a thread that does so runs as soon as it
/// wakes, even if every core is spinning; earlier kernels ignore it. It needs no privilege.
pub fn prefer_short_slices(slice: Duration) {
    // SAFETY: the struct is plain integers.
    let mut attr: libc::sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: both calls take this struct, whose size they are given, for the calling thread.
    unsafe {
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) == 0
            && attr.sched_policy == libc::SCHED_OTHER as u32
        {
            attr.sched_runtime = slice.as_nanos() as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

/// Has `hook` run when the program calls `exit`.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the hook is a function of a library that is never unloaded.
    unsafe { libc::atexit(hook) };
}
