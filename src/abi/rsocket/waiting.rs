//! Waiting for sockets and ordinary descriptors together.

use std::ffi::{c_int, c_ulong};
use std::sync::Arc;
use std::time::Duration;

use libc::{epoll_event, fd_set, nfds_t, pollfd, timeval};

use super::arguments::room;
use crate::cm::require;
use crate::rsocket::{self, Set};
use crate::sys::boundary::{blocking, guard, status, value};
use crate::sys::{Errno, Result};

fn milliseconds(timeout: c_int) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

fn set(epfd: c_int) -> Result<Arc<Set>> {
    rsocket::set(epfd).ok_or_else(|| {
        // SAFETY: this command takes no argument, and changes nothing.
        if unsafe { libc::fcntl(epfd, libc::F_GETFD) } < 0 { Errno::BADF } else { Errno::INVAL }
    })
}

/// As poll(2).
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rpoll(fds: *mut pollfd, nfds: nfds_t, timeout: c_int) -> c_int {
    value(blocking(async move {
        require(c_int::try_from(nfds).is_ok() && (nfds == 0 || !fds.is_null()))?;
        // SAFETY: the caller's promise.
        let fds = unsafe { room(fds, nfds as usize) }?;
        rsocket::poll(fds, milliseconds(timeout)).await.map(|ready| ready as c_int)
    }))
}

/// As select(2). The sets may be longer than `FD_SETSIZE`, and `timeout` is left as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rselect(
    nfds: c_int,
    readfds: *mut fd_set,
    writefds: *mut fd_set,
    exceptfds: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    let duration = |time: &timeval| {
        let seconds = Duration::from_secs(time.tv_sec.try_into().ok()?);
        seconds.checked_add(Duration::from_micros(time.tv_usec.try_into().ok()?))
    };
    value(blocking(async move {
        let limit = usize::try_from(nfds).or(Err(Errno::INVAL))?;
        let words = |set: *mut fd_set| {
            if set.is_null() { 0 } else { limit.div_ceil(c_ulong::BITS as usize) }
        };
        let places = [readfds, writefds, exceptfds];
        // SAFETY: the caller's promise. The sets are copied, because two of them may be one.
        unsafe {
            let timeout =
                timeout.as_ref().map(|time| duration(time).ok_or(Errno::INVAL)).transpose()?;
            let [read, write, except] =
                places.map(|set| room(set.cast(), words(set)).map(|set| set.to_vec()));
            let mut sets = [read?, write?, except?];
            let count =
                rsocket::select(limit, sets.each_mut().map(Vec::as_mut_slice), timeout).await?;
            for (place, set) in places.into_iter().zip(sets) {
                room(place.cast(), set.len())?.copy_from_slice(&set);
            }
            Ok(count as c_int)
        }
    }))
}

/// As epoll_create1(2), except that the set is always closed by `exec`. `rclose` frees it.
#[unsafe(no_mangle)]
pub extern "C" fn repoll_create(flags: c_int) -> c_int {
    value(guard(|| require(flags >= 0).and_then(|()| Set::create())))
}

/// As epoll_ctl(2), with `EPOLLET` and `EPOLLONESHOT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn repoll_ctl(
    epfd: c_int,
    op: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    status(guard(|| {
        let event = if op == libc::EPOLL_CTL_DEL { std::ptr::null_mut() } else { event };
        // SAFETY: the caller's promise.
        set(epfd)?.control(op, fd, unsafe { event.as_ref() }.copied())
    }))
}

/// As epoll_wait(2).
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn repoll_wait(
    epfd: c_int,
    events: *mut epoll_event,
    maxevents: c_int,
    timeout: c_int,
) -> c_int {
    value(blocking(async move {
        let set = set(epfd)?;
        require(maxevents > 0)?;
        // SAFETY: the caller's promise.
        let events = unsafe { room(events, maxevents as usize) }?;
        set.wait(events, milliseconds(timeout)).await.map(|count| count as c_int)
    }))
}
