//! The way to one process: its ring, and what waits for room in it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use smallvec::SmallVec;

use super::loan::{self, Ledger};
use super::medium::Medium;
use super::record::Record;
use super::ring::Writer;
use crate::soft::verbs::QpKey;
use crate::sys::{Fd, unix};

/// Datagrams and CM messages beyond this many bytes are dropped, as a congested network would.
const MAX_BACKLOG: usize = 16 << 20;
/// A QP also waits while more records arrive behind its own, and that must not cost an allocation.
const USUALLY_WAITING: usize = 16;

/// Readers that must be woken.
///
/// That waits until the engine's lock is free. A reader that takes over the core answers at once,
/// and its answer would find the lock held by a thread that is not running.
#[derive(Default)]
pub struct Bells(SmallVec<[Arc<Fd>; 4]>);

impl Bells {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ring(self) {
        self.0.iter().for_each(|socket| unix::ring(socket));
    }
}

pub struct Outlet {
    pub ring: Writer,
    /// Carries wake-ups, and closes when the process ends. The ring to this process has none.
    pub socket: Option<Arc<Fd>>,
    /// The process at the far end, while loans between it and this one are worth trying.
    pub partner: Option<i32>,
    pub loans: Ledger,
    backlog: VecDeque<(Record, Vec<u8>)>,
    backlog_bytes: usize,
    /// Connected QPs that have more to write, in turn.
    pub waiting: VecDeque<QpKey>,
    /// Datagram QPs that wait for the backlog to clear.
    pub held: Vec<QpKey>,
    /// How far the reader was when datagrams stopped waiting for it.
    pub stalled_at: Option<u64>,
}

impl Outlet {
    pub fn new(medium: Medium, socket: Option<Fd>) -> Self {
        Self {
            ring: Writer::new(medium),
            partner: loan::partner(socket.as_ref()),
            socket: socket.map(Arc::new),
            loans: Ledger::default(),
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            waiting: VecDeque::with_capacity(USUALLY_WAITING),
            held: Vec::new(),
            stalled_at: None,
        }
    }

    /// Whether a record can be written now, without overtaking the backlog.
    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        self.backlog.is_empty() && self.ring.has_room(len)
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        !self.backlog.is_empty() || !self.waiting.is_empty()
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Writes a record whose payload is `parts`, or keeps it until there is room.
    #[inline]
    pub fn send(&mut self, record: Record, parts: &[&[u8]]) {
        let weight = size_of::<Record>() + record.len as usize;
        // What has no payload is an answer that some QP waits for with no timer, so it gets more room.
        let limit = if record.len == 0 { 2 * MAX_BACKLOG } else { MAX_BACKLOG };
        if self.has_room(record.len as usize) {
            write(&mut self.ring, record, parts);
        } else if self.backlog_bytes + weight <= limit {
            self.backlog_bytes += weight;
            self.backlog.push_back((record, parts.concat()));
        }
    }

    /// Writes as much of the backlog as fits. Returns whether any did.
    pub fn flush(&mut self) -> bool {
        let before = self.backlog.len();
        while let Some((record, payload)) =
            self.backlog.pop_front_if(|(_, payload)| self.ring.has_room(payload.len()))
        {
            self.backlog_bytes -= size_of::<Record>() + payload.len();
            write(&mut self.ring, record, &[&payload]);
        }
        self.backlog.len() != before
    }

    /// Has the reader woken, if it sleeps and something has been written.
    #[inline]
    pub fn announce(&mut self, bells: &mut Bells) {
        if self.ring.announce() {
            bells.0.extend(self.socket.clone());
        }
    }

    /// Wakes it now, so that it copies one piece while the next is written.
    pub fn announce_at_once(&mut self) {
        if self.ring.announce()
            && let Some(socket) = &self.socket
        {
            unix::ring(socket);
        }
    }
}

#[inline]
fn write(ring: &mut Writer, record: Record, parts: &[&[u8]]) {
    let Ok(()) = ring.write(record, |mut payload| {
        for part in parts {
            let (filled, rest) = payload.split_at_mut(part.len());
            filled.copy_from_slice(part);
            payload = rest;
        }
        Ok::<_, Infallible>(())
    });
}
