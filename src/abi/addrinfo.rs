//! From names to addresses.

use std::ffi::{c_char, c_int};

use super::arguments::{on_id, place, text, wait_on_id};
use crate::backend::cma::{rdma_addrinfo, rdma_cm_id};
use crate::cm::{self, AddrInfo, LookupError};
use crate::sys::boundary;

/// Turns a node and a service into the addresses for `rdma_create_ep`.
///
/// Returns 0, one of getaddrinfo(3)'s EAI_* codes, or -1 with errno set.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    res: *mut *mut rdma_addrinfo,
) -> c_int {
    boundary::value(boundary::blocking(async move {
        // SAFETY: the caller's promise.
        let (node, service, hints, res) =
            unsafe { (text(node), text(service), read(hints), place(res)?) };
        match cm::get_addrinfo(node, service, hints.as_ref()).await {
            Ok(entries) => AddrInfo::to_list(&entries).map(|list| *res = list).map(|()| 0),
            Err(LookupError::Resolver(code)) => Ok(code),
            Err(LookupError::Errno(errno)) => Err(errno),
        }
    }))
}

/// Frees a list from `rdma_getaddrinfo` or `rdma_query_addrinfo`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_freeaddrinfo(res: *mut rdma_addrinfo) {
    // SAFETY: the caller's promise.
    unsafe { cm::free_addrinfo(res) }
}

/// `rdma_getaddrinfo` with the result as an event: RDMA_CM_EVENT_ADDRINFO_RESOLVED or _ERROR.
///
/// With RAI_SA the id must be bound to an InfiniBand port. EBUSY until the last answer has been
/// taken. A kernel that lacks the commands gives EINVAL.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_resolve_addrinfo(
    id: *mut rdma_cm_id,
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        wait_on_id(id, async |id| {
            id.resolve_addrinfo(text(node), text(service), read(hints).as_ref()).await
        })
    }
}

/// Takes the answer of `rdma_resolve_addrinfo`. ENOENT if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_query_addrinfo(
    id: *mut rdma_cm_id,
    info: *mut *mut rdma_addrinfo,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        on_id(id, |id| {
            let info = place(info)?;
            AddrInfo::to_list(&id.take_addrinfo()?).map(|list| *info = list)
        })
    }
}

unsafe fn read(hints: *const rdma_addrinfo) -> Option<AddrInfo> {
    // SAFETY: the caller's promise.
    unsafe { hints.as_ref().map(|hints| AddrInfo::from_hints(hints)) }
}
