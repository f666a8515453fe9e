//! Claiming ephemeral ports ahead, for a process that connects many times in quick succession.
//!
//! A claim costs three system calls, whether it is for one port or for a run of them. What the
//! process has not used when it pauses goes back. Until then another that names one of those ports
//! finds it taken, as it would have a moment later.

use std::ops::{Range, RangeInclusive};
use std::time::{Duration, Instant};

use crate::backend::PortSpace;
use crate::soft::link::owner::Service;

const PAUSE: Duration = Duration::from_millis(10);
/// How many ports are claimed at once, after as many have been chosen with no pause.
pub const RUN: u16 = 16;
/// In a smaller range every port may be missed.
const LEAST_RANGE: usize = 1024;

#[derive(Default)]
pub struct Stock {
    run: Option<(PortSpace, Range<u16>)>,
    streak: u16,
    last: Option<Instant>,
}

impl Stock {
    /// Notes that a port is being chosen from `range`. Says whether a run is worth claiming.
    pub fn note_choice(&mut self, range: &RangeInclusive<u16>, now: Instant) -> bool {
        let quick = self.last.replace(now).is_some_and(|last| now < last + PAUSE);
        self.streak = if quick { self.streak.saturating_add(1) } else { 0 };
        self.streak >= RUN && range.len() >= LEAST_RANGE
    }

    pub fn is_empty(&self) -> bool {
        self.run.as_ref().is_none_or(|(_, ports)| ports.is_empty())
    }

    pub fn fill(&mut self, space: PortSpace, ports: Range<u16>) {
        self.run = Some((space, ports));
    }

    pub fn take(&mut self) -> Option<Service> {
        let (space, ports) = self.run.as_mut()?;
        ports.next().map(|port| Service { space: *space, port })
    }

    /// Takes all that is left. The next run needs a new streak.
    pub fn abandon(&mut self) -> impl Iterator<Item = Service> {
        self.streak = 0;
        std::iter::from_fn(|| self.take())
    }

    /// When what is left must go back.
    pub fn expiry(&self) -> Option<Instant> {
        self.last.filter(|_| !self.is_empty()).map(|last| last + PAUSE)
    }
}
