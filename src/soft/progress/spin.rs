//! Looking for work for a short while, in place of a sleep and a wake-up.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Engine;
use super::backoff::Backoff;
use super::pace::Pace;
use crate::sys::lock::MutexGuard;

/// How long a thread looks without finding any work. A sleep and a wake-up cost about this much.
const SPIN: Duration = Duration::from_micros(50);
/// Work for other QPs is no reason to keep a caller from its signals for ever.
const LONGEST: Duration = Duration::from_millis(2);
/// The clock is read once in this many steps.
const STEPS_PER_LOOK: u32 = 16;
/// The most waits that go straight to sleep after spins have kept failing.
const MAX_SPINS_SKIPPED: u32 = 1024;
/// A thread that seems to have its core to itself makes sure of that, by yielding, this often.
const ALONE: Duration = Duration::from_micros(10);
/// A yield that takes longer has let another thread run.
const EMPTY_YIELD: Duration = Duration::from_nanos(1500);
/// After sharing its core for this long, a thread sleeps once: a wake-up can move it to an idle one.
const LONGEST_SHARING: Duration = Duration::from_millis(2);
/// A thread that keeps the core for this long is computing. Waking up would have displaced it.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// What a quick yield saves over a sleep, and how much more than that slow ones may cost.
const SAVING: Duration = Duration::from_micros(10);
const MOST_LOST: Duration = Duration::from_millis(8);
/// Beyond that, a slow yield is the last for this many times as long as it took.
const YIELD_PENALTY: u32 = 32;
const LONGEST_PENALTY: Duration = Duration::from_secs(1);

/// What spinning has lately been worth.
pub struct Record {
    spins: Backoff,
    yields_from: Instant,
    lost: Duration,
    /// Since when every yield has let another thread run.
    shared_since: Option<Instant>,
}

impl Record {
    pub fn new(now: Instant) -> Self {
        Self {
            spins: Backoff::new(MAX_SPINS_SKIPPED),
            yields_from: now,
            lost: Duration::ZERO,
            shared_since: None,
        }
    }

    fn allows_spin(&mut self, now: Instant, pace: Pace) -> bool {
        match &mut self.shared_since {
            Some(since) if now >= *since + pace.of(LONGEST_SHARING) => {
                *since = now;
                false
            }
            _ => self.spins.allows(),
        }
    }

    fn note_yield(&mut self, start: Instant, pace: Pace) {
        let away = start.elapsed();
        self.shared_since =
            (away > pace.of(EMPTY_YIELD)).then(|| self.shared_since.unwrap_or(start));
        if self.shared_since.is_none() {
            self.yields_from = start + pace.of(ALONE);
        }
        self.lost = match away > pace.of(SLOW_YIELD) {
            true => (self.lost + away).min(pace.of(MOST_LOST)),
            false => self.lost.saturating_sub(pace.of(SAVING)),
        };
        if self.lost == pace.of(MOST_LOST) {
            self.yields_from = start + (away * YIELD_PENALTY).min(LONGEST_PENALTY);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// There has been no work for [`SPIN`].
    Quiet,
    /// There is still work after [`LONGEST`].
    Busy,
}

/// Spins for a thread of the program until `done`, unless that has lately kept failing.
pub(super) fn until(
    engine: &mut MutexGuard<'_, Engine>,
    mut done: impl FnMut(&mut Engine) -> bool,
) {
    let mut success = done(engine);
    let (now, pace) = (Instant::now(), engine.pace);
    if !success && engine.spinning.allows_spin(now, pace) {
        engine.attend(now, true);
        success = spin(engine, true, |engine, _| done(engine)) == Outcome::Done;
        engine.spinning.spins.record(success);
    }
    if success { engine.attend(Instant::now(), true) } else { engine.attention.sleeping() }
}

/// Polls the links until `done`, which is told whether they had work.
///
/// A spin that `yields` offers its core around, since the peer may be waiting for that very core.
pub(super) fn spin(
    engine: &mut MutexGuard<'_, Engine>,
    yields: bool,
    mut done: impl FnMut(&mut Engine, bool) -> bool,
) -> Outcome {
    let (start, pace) = (Instant::now(), engine.pace);
    let mut deadline = start + pace.of(SPIN);
    engine.spinners += 1;
    engine.stay_awake();
    let outcome = 'spin: loop {
        let (mut any_work, crowded) = (false, yields && engine.spinning.shared_since.is_some());
        for _ in 0..if crowded { 1 } else { STEPS_PER_LOOK } {
            let worked = engine.step() | (engine.is_network_busy() && engine.serve_network());
            if done(engine, worked) {
                break 'spin Outcome::Done;
            }
            any_work |= worked;
            unlocked(engine, std::hint::spin_loop);
        }
        let now = Instant::now();
        if any_work {
            deadline = now + pace.of(SPIN);
        }
        if now >= deadline {
            break Outcome::Quiet;
        }
        if now >= start + pace.of(LONGEST) {
            break Outcome::Busy;
        }
        if yields && now >= engine.spinning.yields_from {
            unlocked(engine, std::thread::yield_now);
            engine.spinning.note_yield(now, pace);
        }
    };
    engine.spinners -= 1;
    outcome
}

#[inline]
fn unlocked(engine: &mut MutexGuard<'_, Engine>, pause: impl FnOnce()) {
    if !engine.links.shm.bells.is_empty() {
        let bells = std::mem::take(&mut engine.links.shm.bells);
        MutexGuard::unlocked(engine, || bells.ring());
    }
    MutexGuard::unlocked(engine, pause);
}
