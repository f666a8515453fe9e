//! Enhanced connection establishment: what an id offers, and what its QP then uses.
//!
//! A provider decides what to make of its own vendor's options. Only when the program has chosen
//! the offer itself are they taken as bits, of which the QP gets those that both ends set.

#![forbid(unsafe_code)]

use super::id::Locked;
use super::qp::Qp;
use super::{CmId, require};
use crate::backend::{Ece, PortCaps};
use crate::sys::Result;

/// The width of the field in REQ and REP.
const VENDOR_BITS: u32 = 24;

#[derive(Clone, Copy, Debug, Default)]
pub struct Negotiation {
    pub local: Ece,
    pub remote: Ece,
    /// What the id's QP said once the library had made it, if it shows a change by the program.
    baseline: Option<Ece>,
    /// The program chose `local`, by an `_ece` call or on the QP.
    chosen: bool,
    /// An `_ece` call was made, after which `remote` can be read even with a QP.
    open: bool,
}

impl CmId {
    /// Sets the offer of an id whose QP is the program's own.
    pub fn set_local_ece(&self, ece: Ece) -> Result<()> {
        let mut id = self.lock()?;
        require(id.qp().is_none() && ece.vendor_id != 0)?;
        id.state.ece.local = ece;
        Ok(())
    }

    pub fn remote_ece(&self) -> Result<Ece> {
        let id = self.lock()?;
        require(id.qp().is_none() || id.state.ece.open)?;
        Ok(id.state.ece.remote)
    }
}

impl Negotiation {
    /// Makes a new QP's ECE the offer. `start` takes the QP to its first state.
    pub fn with_qp(self, qp: Qp, start: impl FnOnce() -> Result<()>) -> Result<Self> {
        let mut local = qp.ece()?;
        let answering = self.remote.vendor_id != 0;
        if answering {
            qp.set_ece(self.for_qp_of(local.vendor_id))?;
        }
        start()?;
        let started = qp.ece()?;
        if answering {
            local.options = started.options;
        }
        let baseline = qp.shows_what_was_set().then_some(started);
        Ok(Self { local, baseline, chosen: false, ..self })
    }

    /// The QP has gone. One that the program puts in its place has made no offer.
    pub fn forget_qp(&mut self) {
        self.baseline = None;
    }

    /// What a QP of that vendor is to use. It drops the options of another.
    fn for_qp_of(&self, vendor_id: u32) -> Ece {
        let allowed = if self.chosen { self.local.options } else { u32::MAX };
        let understood = self.remote.vendor_id == vendor_id;
        Ece { vendor_id, options: if understood { self.remote.options & allowed } else { 0 } }
    }
}

impl Locked<'_> {
    /// The negotiation, with what the program has chosen since the QP was made.
    pub(super) fn offer_ece(&self, given: Option<Ece>) -> Result<Negotiation> {
        let so_far = self.state.ece;
        if let Some(local) = given {
            require(local.vendor_id >> VENDOR_BITS == 0)?;
            return Ok(Negotiation { local, chosen: true, open: true, ..so_far });
        }
        let Some((qp, baseline)) = self.qp().zip(so_far.baseline) else { return Ok(so_far) };
        let local = qp.ece()?;
        Ok(if local == baseline { so_far } else { Negotiation { local, chosen: true, ..so_far } })
    }

    /// The same for an accept, whose answer is always in the request's vendor's name.
    pub(super) fn answer_ece(&self, given: Option<Ece>) -> Result<Negotiation> {
        let vendor_id = self.state.ece.remote.vendor_id;
        // An iWARP request cannot name its vendor, and no answer is carried either.
        let uncarried = self.state.caps.contains(PortCaps::IW_CM);
        require(uncarried || given.is_none_or(|ece| ece.vendor_id == vendor_id))?;
        let mut negotiation = self.offer_ece(given)?;
        // Otherwise the QP was told when it was made.
        if (negotiation.chosen || vendor_id == 0) && !self.is_datagram() {
            self.tell_qp(&negotiation)?;
        }
        negotiation.local.vendor_id = vendor_id;
        Ok(negotiation)
    }

    /// Gives the QP what the reply agreed to.
    pub(super) fn settle_ece(&self) -> Result<()> {
        let Negotiation { local, remote, .. } = self.state.ece;
        require(remote.vendor_id == 0 || remote.vendor_id == local.vendor_id)?;
        self.tell_qp(&self.state.ece)
    }

    fn tell_qp(&self, negotiation: &Negotiation) -> Result<()> {
        let Some(qp) = self.qp() else { return Ok(()) };
        match qp.ece()?.vendor_id {
            0 => Ok(()),
            vendor_id => qp.set_ece(negotiation.for_qp_of(vendor_id)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(chosen: Option<u32>, remote: Ece) -> u32 {
        let local = Ece { vendor_id: 1, options: chosen.unwrap_or(0) };
        let ece = Negotiation { local, remote, chosen: chosen.is_some(), ..Default::default() };
        ece.for_qp_of(1).options
    }

    #[test]
    fn a_qp_gets_only_its_own_vendors_options() {
        assert_eq!(options(None, Ece { vendor_id: 1, options: 6 }), 6);
        assert_eq!(options(None, Ece { vendor_id: 2, options: 6 }), 0);
        assert_eq!(options(None, Ece { vendor_id: 0, options: 6 }), 0);
    }

    #[test]
    fn a_chosen_offer_limits_them() {
        assert_eq!(options(Some(3), Ece { vendor_id: 1, options: 6 }), 2);
    }
}
