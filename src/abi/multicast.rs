//! Multicast groups.

use std::ffi::{c_int, c_void};

use libc::sockaddr;

use super::arguments::{address, place, wait_on_id};
use crate::backend::cma::rdma_cm_join_mc_attr_mask::*;
use crate::backend::cma::rdma_cm_mc_join_flags::*;
use crate::backend::cma::{rdma_cm_id, rdma_cm_join_mc_attr_ex};
use crate::cm::require;
use crate::sys::{Errno, Result};

/// Joins a group through the id's port. Taking the event attaches the id's QP.
///
/// RDMA_CM_EVENT_MULTICAST_JOIN or _MULTICAST_ERROR follows, with `context` as its private data.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    addr: *mut sockaddr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { wait_on_id(id, async |id| id.join(&address(addr)?, false, context).await) }
}

/// `rdma_join_multicast` with a kind of membership. A send-only member is not attached.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    mc_join_attr: *mut rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        wait_on_id(id, async |id| {
            let attr = place(mc_join_attr)?;
            let send_only = is_send_only(attr)?;
            id.join(&address(attr.addr)?, send_only, context).await
        })
    }
}

fn is_send_only(attr: &rdma_cm_join_mc_attr_ex) -> Result<bool> {
    if attr.comp_mask >= RDMA_CM_JOIN_MC_ATTR_RESERVED as u32 {
        return Err(Errno::NOTSUP);
    }
    let both = RDMA_CM_JOIN_MC_ATTR_ADDRESS as u32 | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS as u32;
    require(attr.comp_mask == both && attr.join_flags < RDMA_MC_JOIN_FLAG_RESERVED as u32)?;
    Ok(attr.join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER as u32)
}

/// Leaves a group, and detaches the id's QP. EADDRNOTAVAIL if the id is not a member.
///
/// Waits until the events that the membership has already had are acknowledged.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_leave_multicast(
    id: *mut rdma_cm_id,
    addr: *mut sockaddr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { wait_on_id(id, async |id| id.leave(&address(addr)?).await) }
}
