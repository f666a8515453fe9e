//! The library's own threads, and the hook that runs as the program exits.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::time::Duration;

use super::{Errno, Result, fork};

const LEAST_STACK: usize = 512 * 1024;

/// Starts a thread on which none of the program's signal handlers will ever run.
///
/// It is libc's and not `std`'s, whose start registers destructors: glibc aborts there if memory is short.
pub fn spawn<F: FnOnce() + Send + 'static>(name: &'static CStr, body: F) -> Result<()> {
    extern "C" fn run<F: FnOnce()>(task: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box that `spawn` has given to this thread.
        let (name, body) = *unsafe { Box::from_raw(task.cast::<(&CStr, F)>()) };
        // The name only helps debuggers, and a panic has been reported on standard error.
        let _ = rustix::thread::set_name(name);
        let _ = catch_unwind(AssertUnwindSafe(body));
        ptr::null_mut()
    }

    let task = Box::into_raw(Box::new((name, body)));
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (mut attr, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each value is written before it is read, and the box goes to the thread or is freed.
    // A new thread inherits its maker's mask.
    unsafe {
        libc::pthread_attr_init(attr.as_mut_ptr());
        libc::pthread_attr_setdetachstate(attr.as_mut_ptr(), libc::PTHREAD_CREATE_DETACHED);
        let mut size = 0;
        // The default has room for the program's thread-local variables, but may have been made small.
        fork::uninterrupted(|| libc::pthread_attr_getstacksize(attr.as_ptr(), &mut size));
        libc::pthread_attr_setstacksize(attr.as_mut_ptr(), size.max(LEAST_STACK));
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let error = libc::pthread_create(thread.as_mut_ptr(), attr.as_ptr(), run::<F>, task.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        libc::pthread_attr_destroy(attr.as_mut_ptr());
        if error != 0 {
            drop(Box::from_raw(task));
            return Err(Errno::from_raw_os_error(error));
        }
    }
    Ok(())
}

/// Tells a thread from the others that are running.
pub type Id = libc::pthread_t;

/// The calling thread. Unlike `std`'s, this never allocates.
pub fn current() -> Id {
    // SAFETY: it takes nothing, and cannot fail.
    unsafe { libc::pthread_self() }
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
    fork::uninterrupted(|| unsafe { libc::atexit(hook) });
}
