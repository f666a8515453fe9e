//! Enhanced connection establishment.

use std::ffi::{c_int, c_void};

use super::arguments::{bytes, connection, offer, on_id, place, wait_on_id};
use crate::backend::Ece;
use crate::backend::cma::*;
use crate::backend::verbs::ibv_ece;
use crate::sys::Errno;
use crate::wire::mad::reason;

/// Sets the ECE that the id will offer. EINVAL if the id has a QP, or the vendor is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { on_id(id, |id| id.set_local_ece(offer(ece)?.ok_or(Errno::INVAL)?)) }
}

/// Reads the ECE of the peer's request or reply. Vendor zero means that it sent none.
///
/// EINVAL if the id has a QP, except after `rdma_connect_ece` or `rdma_accept_ece`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        on_id(id, |id| {
            let Ece { vendor_id, options } = id.remote_ece()?;
            place(ece).map(|ece| *ece = ibv_ece { vendor_id, options, comp_mask: 0 })
        })
    }
}

/// Refuses a request because of its ECE: `rdma_reject` with reason 35.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_reject_ece(
    id: *mut rdma_cm_id,
    private_data: *const c_void,
    private_data_len: u8,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        on_id(id, |id| {
            id.reject(bytes(private_data, private_data_len), reason::VENDOR_OPTION as u8)
        })
    }
}

/// `rdma_connect`, offering `ece` in place of the QP's. NULL means the plain call.
///
/// EINVAL for a vendor wider than 24 bits, or a `comp_mask` other than zero. Only in wirecm.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_connect_ece(
    id: *mut rdma_cm_id,
    conn_param: *mut rdma_conn_param,
    ece: *const ibv_ece,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { wait_on_id(id, async |id| id.connect(connection(conn_param), offer(ece)?).await) }
}

/// `rdma_accept`, answering with `ece` in place of the QP's. NULL means the plain call.
///
/// EINVAL for a vendor other than the request's, which is then still open. Only in wirecm.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_accept_ece(
    id: *mut rdma_cm_id,
    conn_param: *mut rdma_conn_param,
    ece: *const ibv_ece,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { wait_on_id(id, async |id| id.accept(connection(conn_param), offer(ece)?).await) }
}
