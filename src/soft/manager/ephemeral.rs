//! Source ports by the run, for a process that connects many times in quick succession.
//!
//! Claiming costs three system calls and giving back one, whether for one port or for a run of them.
//! So such a process holds a few ports that it is about to use, or has just used, until it pauses.
//! Another that names one of them finds it taken, as it would have a moment later or earlier.

use std::ops::{Range, RangeInclusive};
use std::time::{Duration, Instant};

use crate::backend::PortSpace;
use crate::soft::link::owner::Service;

const PAUSE: Duration = Duration::from_millis(10);
/// How many ports are claimed at once, after as many have been chosen with no pause.
pub const RUN: u16 = 16;
/// In a smaller range every port may be missed.
const LEAST_RANGE: usize = 1024;

/// Consecutive ports.
pub type Run = (PortSpace, Range<u16>);

#[derive(Default)]
pub struct Stock {
    ahead: Option<Run>,
    spent: Option<Run>,
    streak: u16,
    last: Option<Instant>,
}

impl Stock {
    /// Notes that a port is being chosen from `range`. Says whether to claim a run for [`Self::fill`].
    pub fn note_choice(&mut self, range: &RangeInclusive<u16>, now: Instant) -> bool {
        let quick = self.last.replace(now).is_some_and(|last| now < last + PAUSE);
        self.streak = if quick { self.streak.saturating_add(1) } else { 0 };
        self.streak >= RUN && range.len() >= LEAST_RANGE && self.ahead.is_none()
    }

    pub fn fill(&mut self, run: Run) {
        self.ahead = Some(run);
    }

    pub fn take(&mut self) -> Option<Service> {
        let (space, ports) = self.ahead.as_mut()?;
        let service = ports.next().map(|port| Service { space: *space, port });
        self.ahead.take_if(|(_, ports)| Range::is_empty(ports));
        service
    }

    /// A port that [`Self::take`] gave is finished with. Returns what must go back now.
    pub fn spend(&mut self, Service { space, port }: Service) -> Option<Run> {
        let alone = (space, port..port + 1);
        if self.expiry().is_none() {
            return Some(alone);
        }
        match &mut self.spent {
            Some((own, ports))
                if (*own, ports.end) == (space, port) && port - ports.start < RUN =>
            {
                ports.end += 1;
                None
            }
            spent => spent.replace(alone),
        }
    }

    /// Returns all that it holds. The next run needs a new streak.
    pub fn empty(&mut self) -> impl Iterator<Item = Run> + use<> {
        self.streak = 0;
        self.ahead.take().into_iter().chain(self.spent.take())
    }

    /// When to [`Self::empty`] it.
    pub fn expiry(&self) -> Option<Instant> {
        self.last.filter(|_| self.ahead.is_some() || self.spent.is_some()).map(|last| last + PAUSE)
    }
}
