//! Sparing a CM channel's descriptor while its reader keeps coming back by itself.
//!
//! A program that blocks in `rdma_get_cm_event` never looks at the descriptor, and yet each event
//! that is queued between two calls costs a write and a read of it. So once such a wait has ended
//! without a sleep, events get no token until the progress thread next looks in. CM events are
//! asynchronous on any device; a program that does turn to `poll` sees one a tick late, once.
//! A command from another thread ends this, since that thread may rely on the descriptor.

#![forbid(unsafe_code)]

use std::os::fd::RawFd;

use super::Engine;
use super::backoff::Backoff;
use crate::sys::thread;

/// The most waits that go by after the reader has kept failing to come back.
const MAX_SKIPPED: u32 = 4096;

pub struct Expectation {
    /// The channel, and the thread that reads it.
    reader: Option<(RawFd, thread::Id)>,
    trust: Backoff,
}

impl Default for Expectation {
    fn default() -> Self {
        Self { reader: None, trust: Backoff::new(MAX_SKIPPED) }
    }
}

impl Engine {
    /// A blocking call on this CM channel has waited, and got its event.
    pub fn expect_reader(&mut self, channel: RawFd) {
        // Without a tick nobody would end it.
        if self.expectation.reader.is_none()
            && self.attention.is_programs()
            && self.expectation.trust.allows()
            && let Ok(queue) = self.manager.channel(channel)
        {
            queue.expect_reader();
            self.expectation.reader = Some((channel, thread::current()));
        }
    }

    /// The calling thread is about to give a command that may queue an event.
    pub fn stop_expecting_others(&mut self) {
        if self.expectation.reader.is_some_and(|(_, reader)| reader != thread::current()) {
            self.stop_expecting();
        }
    }

    /// Has the descriptor show every event again.
    #[inline]
    pub fn stop_expecting(&mut self) {
        if let Some((channel, _)) = self.expectation.reader.take()
            && let Ok(queue) = self.manager.channel(channel)
        {
            self.expectation.trust.record(!queue.stop_expecting());
        }
    }
}
