//! The moment after `rlisten`, in which a program may still be setting the listener's options.
//!
//! A connection takes its sizes from the listener when its request is answered. riostream sets them
//! after it listens, and a client on a built-in device is quick enough to come in between.

#![forbid(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::rsocket::service::{self, Source};
use crate::sys::Fd;

/// Long enough for a thread that has lost its core to get it back.
const LONGEST: Duration = Duration::from_millis(100);

static CONNECTS: AtomicU64 = AtomicU64::new(0);

/// Ends every grace of this process, whose program may be about to wait for its own listener.
pub fn note_connect() {
    CONNECTS.fetch_add(1, Relaxed);
}

pub struct Grace {
    socket: RawFd,
    end: Instant,
    connects: u64,
    alarm: Option<Fd>,
}

impl Grace {
    pub fn start(socket: RawFd) -> Self {
        let (end, connects) = (Instant::now() + LONGEST, CONNECTS.load(Relaxed));
        Self { socket, end, connects, alarm: None }
    }

    /// Whether a request is to wait. If so, the socket is served again when the time is up.
    pub fn holds(&mut self) -> bool {
        let left = self.end.saturating_duration_since(Instant::now());
        if left.is_zero() || self.connects != CONNECTS.load(Relaxed) {
            return false;
        }
        if self.alarm.is_none() {
            self.alarm = service::every(left, Source::Grace, self.socket).ok();
        }
        self.alarm.is_some()
    }
}
