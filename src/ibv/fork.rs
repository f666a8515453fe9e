//! libibverbs' protection of registered memory from `fork`.
//!
//! Built-in devices need none, since they reach memory through the process's own mappings. The
//! system's library keeps the state, and without it there is nothing to protect.

use std::ffi::{c_int, c_void};

use super::choice::{Choice, choice};
use super::system;
use crate::backend::verbs::{IBV_FORK_DISABLED, IBV_FORK_UNNEEDED};

pub fn init() -> c_int {
    let init = system::get().ok().and_then(|system| system.fork_init);
    // SAFETY: it has no preconditions.
    init.map_or(0, |init| unsafe { init() })
}

pub fn status() -> u32 {
    match system::get() {
        Ok(system) if choice() != Ok(Choice::Builtin) => {
            // SAFETY: it has no preconditions.
            system.is_fork_initialized.map_or(IBV_FORK_DISABLED, |status| unsafe { status() })
        }
        _ => IBV_FORK_UNNEEDED,
    }
}

/// Keeps a range of memory from children, or lets them inherit it again.
///
/// # Safety
/// As for `madvise` on that range.
pub unsafe fn set_inherited(base: *mut c_void, size: usize, inherited: bool) -> c_int {
    let Ok(system) = system::get() else { return 0 };
    let advise = if inherited { system.dofork_range } else { system.dontfork_range };
    // SAFETY: the caller's promise.
    advise.map_or(0, |advise| unsafe { advise(base, size) })
}
