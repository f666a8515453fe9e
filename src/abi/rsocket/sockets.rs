//! Making, connecting, configuring and closing sockets.

use std::ffi::{c_int, c_void};

use libc::{sockaddr, socklen_t};

use super::arguments::{address, items, room, store};
use crate::rsocket::{self, Socket};
use crate::sys::boundary::{blocking, guard, status, value};
use crate::sys::{Errno, Result};

fn on_socket(socket: c_int, call: impl FnOnce(&Socket) -> Result<()>) -> c_int {
    status(guard(|| call(&*rsocket::socket(socket)?)))
}

/// Makes a stream or datagram socket. Only the calls of this header take its descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    value(guard(|| Socket::create(domain, kind, protocol)))
}

/// As bind(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rbind(socket: c_int, addr: *const sockaddr, addrlen: socklen_t) -> c_int {
    on_socket(socket, |socket| {
        // SAFETY: the caller's promise.
        socket.bind(&unsafe { address(addr, addrlen) }?.ok_or(Errno::AFNOSUPPORT)?)
    })
}

/// As listen(2).
#[unsafe(no_mangle)]
pub extern "C" fn rlisten(socket: c_int, backlog: c_int) -> c_int {
    on_socket(socket, |socket| socket.listen(backlog))
}

/// As accept(2).
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn raccept(
    socket: c_int,
    addr: *mut sockaddr,
    addrlen: *mut socklen_t,
) -> c_int {
    value(blocking(async move {
        let (accepted, peer) = rsocket::socket(socket)?.accept().await?;
        if !addr.is_null() && !addrlen.is_null() {
            // SAFETY: the caller's promise.
            unsafe { store(peer, addr, addrlen) }?;
        }
        Ok(accepted)
    }))
}

/// As connect(2). A second call gives `EINPROGRESS` while it is under way, and 0 once connected.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rconnect(
    socket: c_int,
    addr: *const sockaddr,
    addrlen: socklen_t,
) -> c_int {
    status(blocking(async move {
        // SAFETY: the caller's promise.
        rsocket::socket(socket)?.connect(unsafe { address(addr, addrlen) }?.as_ref()).await
    }))
}

/// As shutdown(2), but it returns only once the peer's device has all that was sent.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rshutdown(socket: c_int, how: c_int) -> c_int {
    status(blocking(async move { rsocket::socket(socket)?.shut_down(how).await }))
}

/// Shuts a socket down and frees it, or frees a set of `repoll_create`.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rclose(socket: c_int) -> c_int {
    status(blocking(rsocket::close(socket)))
}

/// As getpeername(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rgetpeername(
    socket: c_int,
    addr: *mut sockaddr,
    addrlen: *mut socklen_t,
) -> c_int {
    // SAFETY: the caller's promise.
    on_socket(socket, |socket| unsafe { store(Some(socket.peer_address()?), addr, addrlen) })
}

/// As getsockname(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rgetsockname(
    socket: c_int,
    addr: *mut sockaddr,
    addrlen: *mut socklen_t,
) -> c_int {
    // SAFETY: the caller's promise.
    on_socket(socket, |socket| unsafe { store(Some(socket.local_address()?), addr, addrlen) })
}

/// As setsockopt(2). An option that rsockets lack is `ENOTSUP`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsetsockopt(
    socket: c_int,
    level: c_int,
    optname: c_int,
    optval: *const c_void,
    optlen: socklen_t,
) -> c_int {
    on_socket(socket, |socket| {
        // SAFETY: the caller's promise.
        socket.set_option(level, optname, unsafe { items(optval.cast(), optlen as usize) }?)
    })
}

/// As getsockopt(2). An option that rsockets lack is `ENOTSUP`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rgetsockopt(
    socket: c_int,
    level: c_int,
    optname: c_int,
    optval: *mut c_void,
    optlen: *mut socklen_t,
) -> c_int {
    // SAFETY: the caller's promise.
    on_socket(socket, |socket| unsafe {
        let len = optlen.as_mut().ok_or(Errno::FAULT)?;
        *len = socket.option(level, optname, room(optval.cast(), *len as usize)?)? as socklen_t;
        Ok(())
    })
}

/// C declares it with `...`, which Rust cannot define. Every Linux ABI passes an `int` there as it
/// passes a named one, and the commands that have none do not look at it.
///
/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn rfcntl(socket: c_int, cmd: c_int, arg: c_int) -> c_int {
    value(guard(|| rsocket::socket(socket)?.control(cmd, arg)))
}
