//! Requests that a selective responder keeps until the gap before them is filled.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::sequence::Seq;
use crate::wire::roce::{Header, Packet};

/// The bytes that all responders together may still keep. Clones share them.
#[derive(Clone, Debug)]
pub struct Allowance(Arc<AtomicUsize>);

impl Allowance {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(bytes)))
    }

    pub fn remaining(&self) -> usize {
        self.0.load(Relaxed)
    }
}

#[derive(Debug)]
pub(super) struct Kept {
    pub seq: Seq,
    header: Header,
    payload: Box<[u8]>,
    allowance: Allowance,
}

impl Kept {
    fn cost(payload: &[u8]) -> usize {
        size_of::<Self>() + payload.len()
    }

    pub fn packet(&self) -> Packet<'_> {
        Packet { header: self.header, payload: &self.payload }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.allowance.0.fetch_add(Self::cost(&self.payload), Relaxed);
    }
}

/// It holds no memory while nothing is missing.
#[derive(Debug)]
pub(super) struct Early {
    /// In order of sequence.
    kept: VecDeque<Kept>,
    allowance: Allowance,
}

impl Early {
    pub fn new(allowance: Allowance) -> Self {
        Self { kept: VecDeque::new(), allowance }
    }

    /// Keeps a copy, unless it has one or the allowance is used up.
    pub fn keep(&mut self, seq: Seq, packet: &Packet<'_>) {
        let Err(at) = self.kept.binary_search_by_key(&seq, |kept| kept.seq) else { return };
        let cost = Kept::cost(packet.payload);
        if self.allowance.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(cost)).is_ok() {
            let (header, allowance) = (packet.header, self.allowance.clone());
            self.kept.insert(at, Kept { seq, header, payload: packet.payload.into(), allowance });
        }
    }

    /// The first and last sequence numbers kept.
    pub fn bounds(&self) -> Option<(Seq, Seq)> {
        Some((self.kept.front()?.seq, self.kept.back()?.seq))
    }

    /// Gives up the first request if it is no longer early.
    pub fn take_due(&mut self, expected: Seq) -> Option<Kept> {
        let due = self.kept.pop_front_if(|kept| kept.seq <= expected)?;
        if self.kept.is_empty() {
            self.clear();
        }
        Some(due)
    }

    pub fn clear(&mut self) {
        self.kept = VecDeque::new();
    }
}
