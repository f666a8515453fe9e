//! The QP of an id, and its way through the states.

use std::ffi::c_int;

use super::CmId;
use super::connect::Depths;
use super::id::Locked;
use crate::backend::verbs::*;
use crate::backend::{Ece, PortCaps};
use crate::ibv;
use crate::sys::{Errno, Result};

/// Some kernels pass on these bits of their own, which only an Ethernet port accepts back.
const ETHERNET_ONLY: u32 = 0b111 << 21;

/// A QP that stays alive while its id is locked.
#[derive(Clone, Copy)]
pub struct Qp(*mut ibv_qp);

impl Qp {
    /// # Safety
    /// The QP outlives every copy of the result.
    pub unsafe fn new(qp: *mut ibv_qp) -> Self {
        Self(qp)
    }

    pub fn number(self) -> u32 {
        // SAFETY: the QP is alive.
        unsafe { (*self.0).qp_num }
    }

    pub fn has_srq(self) -> bool {
        // SAFETY: the QP is alive.
        unsafe { !(*self.0).srq.is_null() }
    }

    fn modify(self, mut attr: ibv_qp_attr, mask: u32) -> Result<()> {
        // SAFETY: the QP is alive.
        unsafe { ibv::modify_qp(self.0, &mut attr, mask as c_int) }
    }

    fn enter(self, qp_state: u32, zeros: u32) -> Result<()> {
        self.modify(ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE | zeros)
    }

    /// Nothing, on a device without ECE.
    pub fn ece(self) -> Result<Ece> {
        let mut ece = ibv_ece::default();
        // SAFETY: the QP is alive.
        if_supported(unsafe { ibv::query_ece(self.0, &mut ece) })?;
        Ok(Ece { vendor_id: ece.vendor_id, options: ece.options })
    }

    /// Whether [`Self::ece`] shows the options that were last set. mlx5 shows none until the QP's
    /// next transition.
    pub fn shows_what_was_set(self) -> bool {
        // SAFETY: the QP is alive, and so are its context and device.
        unsafe { ibv::owns_device((*(*self.0).context).device) }
    }

    pub fn set_ece(self, Ece { vendor_id, options }: Ece) -> Result<()> {
        let mut ece = ibv_ece { vendor_id, options, comp_mask: 0 };
        // SAFETY: the QP is alive.
        if_supported(unsafe { ibv::set_ece(self.0, &mut ece) })
    }

    pub fn attach(self, group: &ibv_ah_attr) -> Result<()> {
        // SAFETY: the QP is alive.
        unsafe { ibv::attach_mcast(self.0, &group.grh.dgid, group.dlid) }
    }

    pub fn detach(self, group: &ibv_ah_attr) -> Result<()> {
        // SAFETY: the QP is alive.
        unsafe { ibv::detach_mcast(self.0, &group.grh.dgid, group.dlid) }
    }
}

fn if_supported(result: Result<()>) -> Result<()> {
    if result == Err(Errno::OPNOTSUPP) { Ok(()) } else { result }
}

impl CmId {
    /// The attributes, and their mask, that take a QP of the program's own to `state`.
    pub fn qp_attr(&self, state: u32) -> Result<(ibv_qp_attr, u32)> {
        self.command(|backend, id| backend.qp_attr(id, state))
    }
}

impl Locked<'_> {
    pub(super) fn qp(&self) -> Option<Qp> {
        (!self.public.qp.is_null() && !self.state.qp_is_going).then_some(Qp(self.public.qp))
    }

    /// A new QP can take receives at once, and a datagram QP can send too.
    pub(super) fn start_qp(&self, qp: Qp) -> Result<()> {
        self.advance(qp, IBV_QPS_INIT, |_| ())?;
        if self.is_datagram() {
            qp.enter(IBV_QPS_RTR, 0)?;
            qp.enter(IBV_QPS_RTS, IBV_QP_SQ_PSN)?;
        }
        Ok(())
    }

    /// Takes the QP, if there is one, to RTS. Without `depths` the back end's are used.
    pub(super) fn connect_qp(&self, depths: Option<Depths>) -> Result<()> {
        let Some(qp) = self.qp() else { return Ok(()) };
        // The access flags were not known the first time.
        self.advance(qp, IBV_QPS_INIT, |_| ())?;
        self.advance(qp, IBV_QPS_RTR, |attr| {
            attr.max_dest_rd_atomic = depths.map_or(attr.max_dest_rd_atomic, |d| d.responder);
        })?;
        self.advance(qp, IBV_QPS_RTS, |attr| {
            attr.max_rd_atomic = depths.map_or(attr.max_rd_atomic, |d| d.initiator);
        })
    }

    /// Moves the QP, if there is one, to a state that takes no attributes.
    pub(super) fn force_qp(&self, state: u32) -> Result<()> {
        self.qp().map_or(Ok(()), |qp| qp.enter(state, 0))
    }

    fn advance(&self, qp: Qp, state: u32, adjust: impl FnOnce(&mut ibv_qp_attr)) -> Result<()> {
        let (mut attr, mut mask) = self.id.backend.qp_attr(self.name()?, state)?;
        if self.state.caps.contains(PortCaps::PROT_IB) {
            mask &= !ETHERNET_ONLY;
        }
        adjust(&mut attr);
        qp.modify(attr, mask)
    }
}
