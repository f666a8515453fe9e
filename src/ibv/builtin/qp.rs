//! Making, changing and destroying queue pairs.

use std::ffi::c_int;

use super::builder::{self, Batch};
use super::device::index;
use super::events::await_acks;
use super::object::{Qp, create, free, input, key, number, optional_key, output};
use crate::backend::verbs::*;
use crate::soft::progress;
use crate::soft::verbs::{QpConfig, QpKind};
use crate::sys::boundary::{blocking, catch, code, pointer};
use crate::sys::{Errno, Result};

const IBV_QP_CREATE_BLOCK_SELF_MCAST_LB: u32 = 1 << 1;

fn kind(qp_type: u32) -> Result<QpKind> {
    match qp_type {
        IBV_QPT_RC => Ok(QpKind::Rc),
        IBV_QPT_UC => Ok(QpKind::Uc),
        IBV_QPT_UD => Ok(QpKind::Ud),
        IBV_QPT_RAW_PACKET..=IBV_QPT_XRC_RECV | IBV_QPT_DRIVER => Err(Errno::OPNOTSUPP),
        _ => Err(Errno::INVAL),
    }
}

/// `operations` are those that an extended QP will post; a plain QP has `None`.
unsafe fn make(
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
    block_loopback: bool,
    operations: Option<u64>,
) -> Result<*mut ibv_qp> {
    // SAFETY: the contract of `ibv_create_qp`.
    create(|cookie| unsafe {
        let asked = *input(init)?;
        let config = QpConfig {
            kind: kind(asked.qp_type)?,
            pd: key(pd)?,
            send_cq: key(asked.send_cq)?,
            recv_cq: key(asked.recv_cq)?,
            srq: optional_key(asked.srq)?,
            cap: asked.cap,
            signal_all: asked.sq_sig_all != 0,
            block_loopback,
            cookie,
        };
        if operations.unwrap_or(0) & !builder::operations(config.kind) != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let (key, made) = progress::with(|engine| {
            let base = &mut engine.base;
            let key = base.verbs.create_qp(config, &base.ports, &mut base.directory)?;
            Ok((key, *base.verbs.attributes(key).ok_or(Errno::INVAL)?))
        })?;
        (*init).cap = made.attr.cap;
        let qp = ibv_qp {
            context: (*pd).context,
            qp_context: asked.qp_context,
            pd,
            send_cq: asked.send_cq,
            recv_cq: asked.recv_cq,
            srq: asked.srq,
            handle: number(key),
            qp_num: made.qpn,
            state: IBV_QPS_RESET,
            qp_type: asked.qp_type,
            ..ibv_qp::default()
        };
        let public = match operations {
            Some(_) => builder::extend(qp),
            None => ibv_qp_ex { qp_base: qp, ..ibv_qp_ex::default() },
        };
        Ok((public, key, Batch::new(made.attr.cap)))
    })
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the C contract.
    pointer(catch(|| unsafe { make(pd, init, false, None) }))
}

pub unsafe extern "C" fn create_qp_ex(
    _: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    const FIELDS: u32 =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    // SAFETY: the C contract. The caller's struct begins as the plain one does, and may end before
    // a field that its mask leaves out.
    pointer(catch(|| unsafe {
        kind(input(init.cast::<ibv_qp_init_attr>())?.qp_type)?;
        let has = |field: u32| (*init).comp_mask & field != 0;
        let flags = if has(IBV_QP_INIT_ATTR_CREATE_FLAGS) { (*init).create_flags } else { 0 };
        if has(!FIELDS) || flags & !IBV_QP_CREATE_BLOCK_SELF_MCAST_LB != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let pd = has(IBV_QP_INIT_ATTR_PD).then(|| (*init).pd).ok_or(Errno::INVAL)?;
        let operations = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*init).send_ops_flags);
        make(pd, init.cast(), flags != 0, operations)
    }))
}

pub unsafe extern "C" fn qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    // SAFETY: the QP is live.
    let extended = unsafe { (*qp.cast::<Qp>()).public.wr_start.is_some() };
    pointer(if extended { Ok(qp.cast()) } else { Err(Errno::OPNOTSUPP) })
}

pub unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    let mask = mask.cast_unsigned();
    // SAFETY: the C contract.
    code(catch(|| unsafe {
        let (key, attr) = (key(qp)?, input(attr)?);
        progress::with(|engine| {
            if mask & IBV_QP_AV != 0 {
                engine.links.prepare_vector(
                    &mut engine.base,
                    index((*qp).context),
                    &attr.ah_attr,
                )?;
            }
            engine.base.verbs.modify_qp(key, attr, mask, &mut engine.base.ports)?;
            if mask & IBV_QP_STATE != 0 {
                (*qp).state = attr.qp_state;
            }
            Ok(())
        })
    }))
}

pub unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the C contract.
    code(catch(|| unsafe {
        let key = key(qp)?;
        let (now, config) = progress::with(|engine| {
            let (now, config) = engine.base.verbs.query_qp(key)?;
            if mask.cast_unsigned() & IBV_QP_STATE != 0 {
                (*qp).state = now.qp_state;
            }
            Ok((now, config))
        })?;
        let made_with = ibv_qp_init_attr {
            qp_context: (*qp).qp_context,
            send_cq: (*qp).send_cq,
            recv_cq: (*qp).recv_cq,
            srq: (*qp).srq,
            cap: config.cap,
            qp_type: (*qp).qp_type,
            sq_sig_all: config.signal_all.into(),
        };
        output(attr, now).and(output(init, made_with))
    }))
}

/// No: only the last word of a WRITE is ordered after the rest.
pub unsafe extern "C" fn query_qp_data_in_order(
    _: *mut ibv_qp,
    _opcode: u32,
    _flags: u32,
) -> c_int {
    0
}

pub unsafe extern "C-unwind" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    code(blocking(async move {
        // SAFETY: the C contract.
        unsafe {
            let key = key(qp)?;
            let reported = progress::with(|engine| engine.base.verbs.destroy_qp(key))?;
            let acked = &raw mut (*qp).events_completed;
            await_acks(acked, reported, "ibv_destroy_qp", "ibv_ack_async_event").await;
            free(qp);
            Ok(())
        }
    }))
}

pub unsafe extern "C" fn query_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the C contract.
    code(catch(|| unsafe {
        let key = key(qp)?;
        output(ece, progress::with(|engine| engine.base.verbs.query_ece(key))?)
    }))
}

pub unsafe extern "C" fn set_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the C contract.
    code(catch(|| unsafe {
        let (key, offered) = (key(qp)?, *input(ece)?);
        if offered.vendor_id == 0 {
            return Err(Errno::OPNOTSUPP);
        }
        output(ece, progress::with(|engine| engine.base.verbs.set_ece(key, &offered))?)
    }))
}
