//! The way in from one process.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::gauge::Gauge;
use super::loan;
use super::record::{INLINE_LEN, Record, flag};
use super::ring::{Corrupt, Reader};
use crate::sys::{Fd, unix};

/// How long a ring is left alone after its reader has caught up with a stream.
const REST: Duration = Duration::from_nanos(1500);

/// How much one [`Visit`] may take.
#[derive(Clone, Copy)]
pub struct Budget {
    records: u32,
    bytes: usize,
}

impl Budget {
    /// After this much, answers are overdue and the next ring has its turn.
    pub const TURN: Self = Self { records: 64, bytes: 192 << 10 };
    /// More than a ring holds.
    pub const ALL: Self = Self { records: 2048, bytes: usize::MAX };
}

pub struct Inlet {
    pub ring: Reader,
    pub socket: Option<Fd>,
    /// Until then the ring is left alone, so that a stream of records arrives in batches. A reader
    /// on the writer's heels takes each cache line away just as it is about to be written.
    pub rest: Option<Instant>,
    gauge: Gauge,
}

impl Inlet {
    pub fn new(ring: Reader, socket: Option<Fd>) -> Self {
        Self { ring, socket, rest: None, gauge: Gauge::default() }
    }

    #[inline]
    pub fn has_news(&mut self) -> bool {
        self.rest.take_if(|until| *until <= Instant::now());
        self.rest.is_none() && !self.ring.is_empty()
    }

    #[inline]
    pub fn visit(&mut self, left: Budget) -> Visit<'_> {
        Visit { inlet: self, left, streaming: false }
    }

    /// Notes that a large payload has been copied, and tells the writer which way it should send more.
    fn time(&mut self, lent: bool, bytes: usize) {
        self.gauge.record(lent, bytes, Instant::now());
        let (word, preference) = (self.ring.medium().prefers_ring(), self.gauge.prefers_ring());
        if word.load(Relaxed) != u64::from(preference) {
            word.store(preference.into(), Relaxed);
        }
    }

    #[inline]
    fn release(&mut self) {
        if self.ring.release()
            && let Some(socket) = &self.socket
        {
            unix::ring(socket);
        }
    }
}

/// Takes records one after another, until there are none or its budget is spent.
pub struct Visit<'a> {
    inlet: &'a mut Inlet,
    left: Budget,
    streaming: bool,
}

impl Visit<'_> {
    /// The next record. `None` ends the visit.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Record> {
        if self.left.records > 0 {
            if let Some(record) = self.inlet.ring.peek() {
                return Some(record);
            }
            self.inlet.rest = self.streaming.then(|| Instant::now() + REST);
        }
        self.inlet.release();
        None
    }

    /// Takes the record that [`Self::peek`] gave, and hands its payload to `consume`.
    #[inline(always)]
    pub fn take<T>(
        &mut self,
        record: &Record,
        consume: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, Corrupt> {
        let consumed = self.inlet.ring.take(record, consume)?;
        (self.left.records, self.streaming) = (self.left.records - 1, record.has(flag::STREAMING));
        if record.len as usize > INLINE_LEN || record.lent > 0 {
            self.count_bulk(record);
        }
        Ok(consumed)
    }

    #[inline(never)]
    fn count_bulk(&mut self, record: &Record) {
        let len = record.len.max(record.lent) as usize;
        if record.lent > 0 || len >= loan::SMALLEST as usize {
            self.inlet.time(record.lent > 0, len);
        }
        self.inlet.release();
        self.left.bytes = self.left.bytes.saturating_sub(len);
        if self.left.bytes == 0 {
            self.left.records = 0;
        }
    }
}
