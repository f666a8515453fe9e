//! Making and destroying an id's QP and SRQ, and the CQs that the program leaves to the library.
//!
//! Destroying a verbs object waits for its events to be acknowledged, and the thread that holds one
//! may be about to use the id. So that happens with the id unlocked, and the id's pointer to the
//! object is cleared only afterwards.

use std::ffi::c_int;
use std::ptr::null_mut;

use super::id::Locked;
use super::qp::Qp;
use super::{CmId, require};
use crate::backend::cma::rdma_cm_id;
use crate::backend::verbs::*;
use crate::ibv;
use crate::sys::{Errno, Result};

impl CmId {
    /// # Safety
    /// The pointers in `attr`, and `pd`, are NULL or valid.
    pub unsafe fn create_qp(&self, pd: *mut ibv_pd, attr: &mut ibv_qp_init_attr) -> Result<()> {
        let mut extended = ibv_qp_init_attr_ex {
            qp_context: attr.qp_context,
            send_cq: attr.send_cq,
            recv_cq: attr.recv_cq,
            srq: attr.srq,
            cap: attr.cap,
            qp_type: attr.qp_type,
            sq_sig_all: attr.sq_sig_all,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        unsafe { self.create_qp_ex(&mut extended) }?;
        (attr.send_cq, attr.recv_cq) = (extended.send_cq, extended.recv_cq);
        (attr.srq, attr.cap) = (extended.srq, extended.cap);
        Ok(())
    }

    /// # Safety
    /// The pointers in `attr` that its mask covers are NULL or valid.
    pub unsafe fn create_qp_ex(&self, attr: &mut ibv_qp_init_attr_ex) -> Result<()> {
        let given = (attr.send_cq, attr.recv_cq);
        {
            let id = self.lock()?;
            let agrees = |own: *mut ibv_cq, given: *mut ibv_cq| {
                own.is_null() || given.is_null() || own == given
            };
            require(id.public.qp.is_null() && id.device().is_ok())?;
            require(agrees(id.public.send_cq, given.0) && agrees(id.public.recv_cq, given.1))?;
            if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || attr.pd.is_null() {
                (attr.pd, attr.comp_mask) = (id.public.pd, attr.comp_mask | IBV_QP_INIT_ATTR_PD);
            }
            // SAFETY: the caller's promise.
            require(unsafe { attr.pd.as_ref() }.is_some_and(|pd| pd.context == id.public.verbs))?;
        }
        // SAFETY: the caller's promise.
        let result = unsafe { self.lock()?.make_qp(attr) };
        result.inspect_err(|_| {
            (attr.send_cq, attr.recv_cq) = given;
            self.destroy_unused_cqs();
        })
    }

    /// # Safety
    /// `pd` is NULL or valid.
    pub unsafe fn create_srq(&self, pd: *mut ibv_pd, attr: &mut ibv_srq_init_attr) -> Result<()> {
        let xrc = self.inspect(|id| id.qp_type == IBV_QPT_XRC_RECV)?;
        let mut extended = ibv_srq_init_attr_ex {
            srq_context: attr.srq_context,
            attr: attr.attr,
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
            srq_type: if xrc { IBV_SRQT_XRC } else { IBV_SRQT_BASIC },
            pd,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        unsafe { self.create_srq_ex(&mut extended) }.map(|()| attr.attr = extended.attr)
    }

    /// # Safety
    /// The pointers in `attr` that its mask covers are NULL or valid.
    pub unsafe fn create_srq_ex(&self, attr: &mut ibv_srq_init_attr_ex) -> Result<()> {
        require(attr.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0)?;
        // SAFETY: the caller's promise.
        let result = unsafe { self.lock()?.make_srq(attr) };
        result.inspect_err(|_| self.destroy_unused_cqs())
    }

    pub fn destroy_qp(&self) -> Result<()> {
        let qp = {
            let mut id = self.lock()?;
            require(id.qp().is_some())?;
            id.state.qp_is_going = true;
            id.public.qp
        };
        // SAFETY: it is the id's, and the library has stopped using it.
        report("QP", unsafe { ibv::destroy_qp(qp) });
        {
            let mut id = self.lock()?;
            (id.public.qp, id.state.qp_is_going) = (null_mut(), false);
            id.state.ece.forget_qp();
        }
        self.destroy_unused_cqs();
        Ok(())
    }

    pub fn destroy_srq(&self) -> Result<()> {
        self.dispose("SRQ", |id| &mut id.srq, ibv::destroy_srq)?;
        self.destroy_unused_cqs();
        Ok(())
    }

    fn destroy_unused_cqs(&self) {
        let _ = self.lock().and_then(|id| {
            let public = &mut *id.public;
            let srq_has_one = public.qp_type == IBV_QPT_XRC_RECV && !public.srq.is_null();
            require(public.qp.is_null() && !srq_has_one)?;
            if public.send_cq == public.recv_cq {
                public.send_cq = null_mut();
            }
            if public.send_cq_channel == public.recv_cq_channel {
                public.send_cq_channel = null_mut();
            }
            drop(id);
            self.dispose("CQ", |id| &mut id.recv_cq, ibv::destroy_cq)?;
            self.dispose("CQ", |id| &mut id.send_cq, ibv::destroy_cq)?;
            self.dispose("CQ channel", |id| &mut id.recv_cq_channel, ibv::destroy_comp_channel)?;
            self.dispose("CQ channel", |id| &mut id.send_cq_channel, ibv::destroy_comp_channel)
        });
    }

    /// Destroys the object in one field of the id, if there is one.
    fn dispose<T>(
        &self,
        what: &str,
        field: fn(&mut rdma_cm_id) -> &mut *mut T,
        destroy: unsafe fn(*mut T) -> Result<()>,
    ) -> Result<()> {
        let object = *field(self.lock()?.public);
        if !object.is_null() {
            // SAFETY: it is the id's, and `destroy` is the verb for its type.
            report(what, unsafe { destroy(object) });
            *field(self.lock()?.public) = null_mut();
        }
        Ok(())
    }
}

/// The C calls that destroy have no result.
fn report(what: &str, destroyed: Result<()>) {
    if let Err(errno) = destroyed {
        log::info!("an id's {what} cannot be destroyed, and is leaked: {errno}");
    }
}

impl Locked<'_> {
    unsafe fn make_qp(&mut self, attr: &mut ibv_qp_init_attr_ex) -> Result<()> {
        let has_xrcd = attr.comp_mask & IBV_QP_INIT_ATTR_XRCD != 0 && !attr.xrcd.is_null();
        if self.public.qp_type == IBV_QPT_XRC_RECV && !has_xrcd {
            attr.xrcd = self.device()?.default_xrcd()?;
            attr.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
        }
        if attr.recv_cq.is_null() {
            attr.recv_cq = self.own_cq(attr.cap.max_recv_wr, receiving)?;
        }
        if attr.send_cq.is_null() {
            attr.send_cq = self.own_cq(attr.cap.max_send_wr, sending)?;
        }
        if attr.srq.is_null() {
            attr.srq = self.public.srq;
        }
        // SAFETY: the caller's promise. Nobody else knows of the new QP until it is stored.
        unsafe {
            let raw = ibv::create_qp_ex(self.public.verbs, attr)?;
            let qp = Qp::new(raw);
            let started = self.state.ece.with_qp(qp, || self.start_qp(qp));
            self.state.ece = started.inspect_err(|_| report("QP", ibv::destroy_qp(raw)))?;
            (self.public.qp, self.public.pd) = (raw, (*raw).pd);
        }
        Ok(())
    }

    unsafe fn make_srq(&mut self, attr: &mut ibv_srq_init_attr_ex) -> Result<()> {
        self.device()?;
        if attr.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 || attr.pd.is_null() {
            (attr.pd, attr.comp_mask) = (self.public.pd, attr.comp_mask | IBV_SRQ_INIT_ATTR_PD);
        }
        let mut own_cq = false;
        if attr.srq_type == IBV_SRQT_XRC {
            if attr.comp_mask & IBV_SRQ_INIT_ATTR_XRCD == 0 || attr.xrcd.is_null() {
                attr.xrcd = self.device()?.default_xrcd()?;
            }
            own_cq = attr.comp_mask & IBV_SRQ_INIT_ATTR_CQ == 0 || attr.cq.is_null();
            if own_cq {
                attr.cq = self.own_cq(attr.attr.max_wr, receiving)?;
            }
            attr.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        }
        // SAFETY: the caller's promise.
        let srq = unsafe { ibv::create_srq_ex(self.public.verbs, attr) };
        if srq.is_err() && own_cq {
            attr.cq = null_mut();
        }
        self.public.srq = srq?;
        if self.public.pd.is_null() {
            self.public.pd = attr.pd;
        }
        Ok(())
    }

    /// The id's CQ for one side. Unless the queue is empty, a missing one is made, with a channel.
    fn own_cq(&mut self, size: u32, side: fn(&mut rdma_cm_id) -> Side<'_>) -> Result<*mut ibv_cq> {
        let (device, context) = (self.public.verbs, self.id.as_raw().cast());
        let (cq, channel) = side(self.public);
        if cq.is_null() && size > 0 {
            let size = c_int::try_from(size).or(Err(Errno::INVAL))?;
            // SAFETY: the id keeps its device open.
            unsafe {
                *channel = ibv::create_comp_channel(device)?;
                *cq = ibv::create_cq(device, size, context, *channel, 0)?;
            }
        }
        Ok(*cq)
    }
}

type Side<'a> = (&'a mut *mut ibv_cq, &'a mut *mut ibv_comp_channel);

fn sending(id: &mut rdma_cm_id) -> Side<'_> {
    (&mut id.send_cq, &mut id.send_cq_channel)
}

fn receiving(id: &mut rdma_cm_id) -> Side<'_> {
    (&mut id.recv_cq, &mut id.recv_cq_channel)
}
