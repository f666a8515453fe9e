//! Posting work: what is refused at once, and the send queue that keeps the rest.

#![forbid(unsafe_code)]

use smallvec::SmallVec;

use super::limits::MAX_MESSAGE;
use super::ring::{Ring, ScatterList, total_len};
use super::*;
use crate::backend::verbs::*;
use crate::proto::work::{Ending, Extra, Op, Request};
use crate::sys::Result;

#[derive(Clone, Copy, Debug)]
#[repr(u32)] // A plain tag is quicker to test than a niche.
pub enum Action {
    /// An operation on the QP's peer.
    Remote(Op, Extra),
    Datagram {
        ah: AhKey,
        qpn: u32,
        qkey: u32,
        extra: Extra,
    },
    Bind(Binding),
    Invalidate(u32),
}

impl Default for Action {
    fn default() -> Self {
        Self::Remote(Op::Send, Extra::None)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// In registered memory, to be used when the request runs.
    Registered(&'a [ibv_sge]),
    /// Copied at once.
    Inline(&'a [&'a [u8]]),
}

#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    pub id: u64,
    pub action: Action,
    /// `IBV_SEND_*`.
    pub flags: u32,
    pub payload: Payload<'a>,
}

/// A posted send request.
#[derive(Default)]
pub(super) struct Work {
    pub id: u64,
    pub action: Action,
    pub flags: u32,
    /// Above [`MAX_MESSAGE`] for any that is too long.
    pub len: u32,
    pub sges: ScatterList,
    /// Takes the place of `sges` when it is not empty.
    pub inline: SmallVec<[u8; 32]>,
}

impl Work {
    #[inline(always)]
    pub fn awaits_response(&self) -> bool {
        matches!(&self.action, Action::Remote(op, _) if op.has_response())
    }

    /// What a link carries; `None` for an operation on this end's own keys.
    #[inline(always)]
    pub fn request(&self) -> Option<Request> {
        let (op, extra) = match self.action {
            Action::Remote(op, extra) => (op, extra),
            Action::Datagram { extra, .. } => (Op::Send, extra),
            Action::Bind(_) | Action::Invalidate(_) => return None,
        };
        Some(Request {
            op,
            len: self.len,
            ending: Ending { extra, solicited: self.flags & IBV_SEND_SOLICITED != 0 },
        })
    }
}

#[derive(Default)]
pub(super) struct SendQueue {
    /// Everything posted and not finished, the outstanding requests first.
    pub work: Ring<Work>,
    pub issued: usize,
    /// The READs and atomics among the outstanding.
    pub awaiting_response: u32,
    posted_bytes: u64,
    /// How many requests have ever finished.
    pub finished: u64,
    /// How many of those the program knows of, by having polled their completion or a later one.
    retired: u64,
    /// What it holds was posted in answer to a plain WRITE.
    pub answering: bool,
}

impl SendQueue {
    #[inline]
    pub fn outstanding(&self, index: usize) -> Option<&Work> {
        self.work.get(index).filter(|_| index < self.issued)
    }

    #[inline]
    pub fn retire(&mut self, finished: u64) {
        self.retired = self.retired.max(finished);
    }

    pub fn clear(&mut self) {
        self.work.clear();
        (self.issued, self.awaiting_response, self.retired) = (0, 0, self.finished);
    }

    #[inline]
    fn occupied(&self) -> u64 {
        self.finished - self.retired + self.work.len() as u64
    }
}

impl ActiveQp<'_> {
    /// Queues a request. Nothing leaves until a link asks for it.
    #[inline(always)]
    pub fn post_send(&mut self, request: &SendRequest<'_>) -> Result<()> {
        let len = self.check_send(request)?;
        self.qp.send.answering |= std::mem::take(&mut self.qp.incoming.unannounced);
        self.shared.sends_posted += 1;
        self.qp.send.posted_bytes += u64::from(len);
        let work = self.qp.send.work.push();
        (work.id, work.action, work.flags, work.len) =
            (request.id, request.action, request.flags, len);
        match request.payload {
            Payload::Registered(sges) => {
                work.sges.set(sges);
                work.inline.clear();
            }
            Payload::Inline(pieces) => {
                work.sges.set(&[]);
                work.inline.clear();
                pieces.iter().for_each(|piece| work.inline.extend_from_slice(piece))
            }
        }
        if self.state() >= IBV_QPS_SQE {
            self.flush_sends();
        }
        Ok(())
    }

    /// The length of all the requests that have ever been posted.
    #[inline]
    pub fn posted_bytes(&self) -> u64 {
        self.qp.send.posted_bytes
    }

    /// How many more requests the send queue takes.
    pub fn send_room(&self) -> u64 {
        u64::from(self.qp.config.cap.max_send_wr) - self.qp.send.occupied()
    }

    /// Says whether [`Self::post_send`] would take a request, and if so its length.
    #[inline(always)]
    pub fn check_send(&self, request: &SendRequest<'_>) -> Result<u32> {
        let cap = &self.qp.config.cap;
        let (len, fits) = match request.payload {
            Payload::Registered(sges) => (total_len(sges), sges.len() <= cap.max_send_sge as usize),
            Payload::Inline(pieces) => {
                let len: u64 = pieces.iter().map(|piece| piece.len() as u64).sum();
                (len, len <= cap.max_inline_data.into())
            }
        };
        if self.state() < IBV_QPS_RTS || !fits || !self.offers(request.action) {
            return Err(Errno::INVAL);
        }
        let len = match (request.action, request.payload) {
            (Action::Remote(op, _), Payload::Inline(_)) if op.has_response() => {
                return Err(Errno::INVAL);
            }
            (Action::Remote(Op::Atomic(..), _), _) if len < 8 => return Err(Errno::INVAL),
            (Action::Remote(Op::Atomic(..), _), _) => 8,
            _ => len.min(u64::from(MAX_MESSAGE) + 1) as u32,
        };
        if self.send_room() == 0 { Err(Errno::NOMEM) } else { Ok(len) }
    }

    #[inline(always)]
    fn offers(&self, action: Action) -> bool {
        let Attributes { kind, iwarp, .. } = *self.attributes();
        match action {
            Action::Datagram { extra, .. } => {
                kind == QpKind::Ud && !matches!(extra, Extra::Invalidate(_))
            }
            _ if kind == QpKind::Ud => false,
            Action::Remote(Op::Atomic(..), _) | Action::Remote(_, Extra::Immediate(_)) if iwarp => {
                false
            }
            Action::Remote(op, _) => kind == QpKind::Rc || !op.has_response(),
            Action::Bind(_) | Action::Invalidate(_) => true,
        }
    }

    #[inline(always)]
    pub fn post_receive(&mut self, id: u64, sges: &[ibv_sge]) -> Result<()> {
        if self.qp.config.srq.is_some()
            || (self.state() == IBV_QPS_RESET && !self.attributes().iwarp)
        {
            return Err(Errno::INVAL);
        }
        self.qp.receives.post(id, sges)?;
        if self.state() == IBV_QPS_ERR {
            self.flush_receives();
        }
        Ok(())
    }
}
