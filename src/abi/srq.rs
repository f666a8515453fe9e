//! An id's SRQ: the exports of `<rdma/rdma_verbs.h>`.

use std::ffi::c_int;

use super::arguments::{on_id, place};
// Another header defines it, so cbindgen must be told that it is a struct.
use crate::backend::cma::rdma_cm_id as declared_rdma_cm_id;
use crate::backend::verbs::{ibv_pd, ibv_srq_init_attr, ibv_srq_init_attr_ex};

/// Makes an SRQ on the id's device, for the id's QP to use. A NULL `pd` means the id's.
///
/// On an IBV_QPT_XRC_RECV id it is an XRC SRQ, with a CQ that is kept on the id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_srq(
    id: *mut declared_rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_srq_init_attr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { on_id(id, |id| id.create_srq(pd, place(attr)?)) }
}

/// `rdma_create_srq` with extended attributes, which must give the type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_srq_ex(
    id: *mut declared_rdma_cm_id,
    attr: *mut ibv_srq_init_attr_ex,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { on_id(id, |id| id.create_srq_ex(place(attr)?)) }
}

/// Destroys the id's SRQ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_srq(id: *mut declared_rdma_cm_id) {
    // SAFETY: the caller's promise.
    unsafe { on_id(id, |id| id.destroy_srq()) };
}
