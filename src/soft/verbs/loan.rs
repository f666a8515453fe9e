//! Payloads that one local process copies straight out of another's memory.
//!
//! Lending only shows where the bytes are. Whoever lends must recall the loan on
//! [`QpEvent::Stopped`] and [`QpEvent::Revoked`], since the memory is then the program's again.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use super::span::Source;
use super::*;
use crate::proto::work::{LocalFault, Piece, Refusal, Remote};
use crate::sys::Result;

/// Memory of this process that has passed its checks.
#[derive(Clone, Copy, Debug)]
pub struct Lent {
    /// The key of its region.
    pub key: u32,
    pub addr: u64,
    pub len: u32,
}

/// Memory of another process.
#[derive(Debug)]
pub struct Borrowed {
    pub pid: i32,
    pub addr: u64,
    pub len: u32,
    /// A word of that process, which holds `addr` for as long as the loan stands.
    pub seal: u64,
    /// Whether the bytes that were stored are the right ones. `ESTALE` if the seal was broken.
    pub outcome: Cell<Result<()>>,
}

impl Source for &Borrowed {
    fn len(self) -> usize {
        self.len as usize
    }

    fn store(self, part: Range<usize>, into: Span) {
        self.outcome.set(self.outcome.get().and_then(|()| {
            let seal = into.pull(self.pid, self.addr.wrapping_add(part.start as u64), self.seal)?;
            if seal == self.addr { Ok(()) } else { Err(Errno::STALE) }
        }));
    }

    /// A loan never ends a message, so its order does not show.
    fn store_in_order(self, into: Span) {
        self.store(0..self.len(), into);
    }
}

impl ActiveQp<'_> {
    /// As much of a SEND's or WRITE's payload as lies in one piece from `offset`, up to `most`.
    pub fn lend_payload(&self, index: usize, offset: u32, most: u32) -> Option<Lent> {
        let work = self.qp.send.outstanding(index)?;
        let (key, span) = self.shared.memory.piece_at(self.qp.config.pd, &work.sges, offset)?;
        Some(Lent { key, addr: span.address(), len: most.min(span.len() as u32) })
    }

    /// Part of a READ's answer. A window lends nothing, since it can go with no event.
    pub fn lend_readable(&mut self, from: Remote, len: u32) -> Option<Lent> {
        let span = self.readable(from, len).ok().filter(|_| self.attributes().is_receiving())?;
        let is_region = self.shared.memory.is_region(self.qp.config.pd, from.key);
        is_region.then_some(Lent { key: from.key, addr: span.address(), len })
    }

    /// Places a piece that is not the last. Abandon the message if the outcome is bad.
    pub fn place_borrowed(&mut self, piece: Piece, data: &Borrowed) -> Result<(), Refusal> {
        self.respond(|qp| qp.place_piece(piece, None, data))
    }

    /// Stores part of the oldest READ's response.
    pub fn scatter_borrowed(&mut self, offset: u32, data: &Borrowed) -> Result<(), LocalFault> {
        self.store_response(0, offset, data)
    }
}
