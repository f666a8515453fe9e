//! An id's QP.

use std::ffi::c_int;

use super::arguments::{on_id, place};
use crate::backend::cma::rdma_cm_id;
use crate::backend::verbs::{ibv_pd, ibv_qp_attr, ibv_qp_init_attr, ibv_qp_init_attr_ex};

/// Makes a QP on the id's device, which the library takes through its states.
///
/// A NULL `pd` means the id's. A missing CQ is made, with a completion channel, and kept on the id.
/// The sizes that were granted are written back. EINVAL if the id has no device, or has a QP.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    qp_init_attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { on_id(id, |id| id.create_qp(pd, place(qp_init_attr)?)) }
}

/// `rdma_create_qp` with extended attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    qp_init_attr: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { on_id(id, |id| id.create_qp_ex(place(qp_init_attr)?)) }
}

/// Destroys the id's QP, and the CQs and completion channels that are kept on the id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: the caller's promise.
    unsafe { on_id(id, |id| id.destroy_qp()) };
}

/// Gives the arguments of `ibv_modify_qp` that take a QP of your own to `qp_attr->qp_state`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    qp_attr: *mut ibv_qp_attr,
    qp_attr_mask: *mut c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        on_id(id, |id| {
            let (attr, mask) = (place(qp_attr)?, place(qp_attr_mask)?);
            let (found, bits) = id.qp_attr(attr.qp_state)?;
            // No connection manager has a say in the rate limit.
            (*attr, *mask) = (ibv_qp_attr { rate_limit: attr.rate_limit, ..found }, bits as c_int);
            Ok(())
        })
    }
}
