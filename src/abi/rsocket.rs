//! The exports of `<rdma/rsocket.h>`.

use std::ffi::c_int;
use std::time::Duration;

use libc::{nfds_t, pollfd};

use crate::cm::require;
use crate::sys::{boundary, wait};

/// Waits for descriptors as poll(2) does.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rpoll(fds: *mut pollfd, nfds: nfds_t, timeout: c_int) -> c_int {
    boundary::value(boundary::blocking(async move {
        require(c_int::try_from(nfds).is_ok() && (nfds == 0 || !fds.is_null()))?;
        let fds = match nfds as usize {
            0 => &mut [],
            // SAFETY: the caller's promise.
            count => unsafe { std::slice::from_raw_parts_mut(fds, count) },
        };
        let timeout = timeout.try_into().ok().map(Duration::from_millis);
        wait::poll(fds, timeout).await.map(|ready| ready as c_int)
    }))
}
