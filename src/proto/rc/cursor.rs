//! A place in the stream of packets that a QP's outstanding requests make.

use std::ops::Range;

use super::sequence::Seq;
use crate::proto::segment::Framing;
use crate::proto::work::{Queues, Request};

/// A READ is asked for this many bytes at a time, so that the window paces its responses too.
const READ_CHUNK: u32 = 64 << 10;
/// And for no more packets than this, which matters at small MTUs.
const READ_CHUNK_PACKETS: u32 = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor {
    pub seq: Seq,
    /// The outstanding request that `seq` belongs to, or the next to be issued.
    pub index: usize,
    /// That request's first packet.
    pub first: Seq,
}

impl Cursor {
    /// The start of the oldest outstanding request.
    pub fn oldest(first: Seq) -> Self {
        Self { seq: first, index: 0, first }
    }

    /// Which packet of its request this is, from 0.
    pub fn number(&self) -> u32 {
        (self.seq - self.first) as u32
    }

    /// One past the last packet of `request`, which is the cursor's.
    pub fn end(&self, framing: &Framing, request: &Request) -> Seq {
        self.first + Seq::from(framing.packets(request.len))
    }

    /// The sequence numbers that the cursor's request packet takes when first sent.
    ///
    /// Chunks never move, since a responder may refuse a duplicate that spans two originals.
    pub fn extent(&self, framing: &Framing, request: &Request) -> Range<Seq> {
        if !request.op.has_response() {
            return self.seq..self.seq + 1;
        }
        let chunk = (READ_CHUNK / framing.mtu).min(READ_CHUNK_PACKETS);
        let start = self.seq - Seq::from(self.number() % chunk);
        start..self.end(framing, request).min(start + Seq::from(chunk))
    }

    /// Moves forward within `request`, or to just past it.
    pub fn step(&mut self, framing: &Framing, request: &Request, to: Seq) {
        self.seq = to;
        if to == self.end(framing, request) {
            self.index += 1;
            self.first = to;
        }
    }

    /// The cursor at `seq`, which is not before this one, and its request.
    pub fn seek(
        mut self,
        framing: &Framing,
        queues: &impl Queues,
        seq: Seq,
    ) -> Option<(Self, Request)> {
        loop {
            let request = queues.request(self.index)?;
            let end = self.end(framing, &request);
            if seq < end {
                return Some((Self { seq, ..self }, request));
            }
            self.step(framing, &request, end);
        }
    }
}
