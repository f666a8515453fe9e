//! The way in from one process.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::gauge::Gauge;
use super::ring::Reader;
use crate::sys::Fd;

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

    /// Notes that a large payload has been copied, and tells the writer which way it should send more.
    pub fn time(&mut self, lent: bool, bytes: usize) {
        self.gauge.record(lent, bytes, Instant::now());
        let (word, preference) = (self.ring.medium().prefers_ring(), self.gauge.prefers_ring());
        if word.load(Relaxed) != u64::from(preference) {
            word.store(preference.into(), Relaxed);
        }
    }

    #[inline]
    pub fn has_news(&mut self) -> bool {
        self.rest.take_if(|until| *until <= Instant::now());
        self.rest.is_none() && !self.ring.is_empty()
    }
}
