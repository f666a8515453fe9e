//! Who watches the links: the program's own threads, or the progress thread.
//!
//! While the program polls, peers need not wake anyone, which is what makes messages free of system
//! calls. But a program gives no notice when it stops polling. So the progress thread looks in every
//! [`TICK`], and takes over if the program has left. If that left work waiting, the program is not
//! trusted again for a while.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::pace::Pace;

/// The longest that a message waits for a program that has stopped polling.
pub const TICK: Duration = Duration::from_millis(1);
/// The program has left if it has not polled for this long.
const ABSENCE: Duration = Duration::from_micros(250);
/// The clock is read once in this many polls.
const POLLS_PER_LOOK: u32 = 64;
/// A poll that finds work counts as this many, since it and what the program does next take time.
const WEIGHT_OF_WORK: u32 = 32;
const LONGEST_DISTRUST: Duration = Duration::from_millis(64);

pub struct Attention {
    pace: Pace,
    /// When the progress thread next looks in; `None` while it does the watching.
    tick: Option<Instant>,
    /// The program waits in our own blocking calls, which say when they go to sleep.
    spins: bool,
    polls: u32,
    last_seen: Instant,
    distrust: Duration,
    trusted_from: Instant,
}

impl Attention {
    pub fn new(now: Instant, pace: Pace) -> Self {
        Self {
            pace,
            tick: None,
            spins: false,
            polls: 0,
            last_seen: now,
            distrust: Duration::ZERO,
            trusted_from: now,
        }
    }

    #[inline]
    pub fn is_programs(&self) -> bool {
        self.tick.is_some()
    }

    pub fn next_tick(&self) -> Option<Instant> {
        self.tick
    }

    /// Counts a poll. Returns whether to call [`Self::seen`].
    #[inline]
    pub fn count_poll(&mut self, worked: bool) -> bool {
        self.polls += if worked && self.is_programs() { WEIGHT_OF_WORK } else { 1 };
        self.polls >= POLLS_PER_LOOK
    }

    /// The program is polling, or `spinning` in a blocking call. It takes over, if it is trusted.
    pub fn seen(&mut self, now: Instant, spinning: bool) {
        (self.polls, self.last_seen, self.spins) = (0, now, spinning);
        if self.tick.is_none() && now >= self.trusted_from {
            self.tick = Some(now + self.pace.of(TICK));
        }
    }

    /// The program is inside a call, which can take so long that it would look like absence.
    pub fn present_at(&mut self, now: Instant) {
        self.last_seen = now;
    }

    /// The program has armed a CQ, and may now sleep where we cannot see.
    pub fn armed(&mut self) {
        self.polls = 0;
        if !self.spins {
            self.tick = None;
        }
    }

    pub fn sleeping(&mut self) {
        (self.polls, self.spins, self.tick) = (0, false, None);
    }

    /// The progress thread has looked in, and has or has not `found_work`.
    pub fn look_in(&mut self, now: Instant, found_work: bool) {
        if self.tick.is_none_or(|tick| now < tick) {
            return;
        }
        if now.duration_since(self.last_seen) < self.pace.of(ABSENCE) {
            self.distrust -= self.distrust / 8;
            self.tick = Some(now + self.pace.of(TICK));
            return;
        }
        self.sleeping();
        if found_work {
            self.distrust = (self.distrust * 4).clamp(TICK, self.pace.of(LONGEST_DISTRUST));
            self.trusted_from = now + self.distrust;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_keeps_the_links_only_while_it_polls() {
        let start = Instant::now();
        let mut attention = Attention::new(start, Pace::ORDINARY);
        attention.seen(start, false);
        attention.seen(start + TICK, false);
        attention.look_in(start + TICK, true);
        assert!(attention.is_programs());
        attention.look_in(start + 2 * TICK, false);
        assert_eq!(attention.next_tick(), None);
    }

    #[test]
    fn a_long_poll_is_no_absence() {
        let start = Instant::now();
        let mut attention = Attention::new(start, Pace::ORDINARY);
        attention.seen(start, false);
        attention.present_at(start + TICK);
        attention.look_in(start + TICK, true);
        assert!(attention.is_programs());
    }

    #[test]
    fn one_that_left_work_waiting_is_not_trusted_at_once() {
        let start = Instant::now();
        let mut attention = Attention::new(start, Pace::ORDINARY);
        attention.seen(start, false);
        attention.look_in(start + TICK, true);
        attention.seen(start + TICK, false);
        assert!(!attention.is_programs());
        attention.seen(start + 2 * TICK, false);
        assert!(attention.is_programs());
    }
}
