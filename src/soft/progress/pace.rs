//! How slow the machine is. The times that spinning and attention go by are for real processors,
//! and under emulation they would all run out before a peer could answer.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

/// No real processor takes longer over an empty system call.
const ORDINARY_CALL: Duration = Duration::from_nanos(250);
const SLOWEST: u32 = 16;

/// Stretches a time by 1 to [`SLOWEST`].
#[derive(Clone, Copy)]
pub struct Pace(u32);

impl Pace {
    pub const ORDINARY: Self = Self(1);

    pub fn measure() -> Self {
        const CALLS: u32 = 4;
        let trial = || {
            let start = Instant::now();
            (0..CALLS).for_each(|_| _ = rustix::process::getppid());
            start.elapsed() / CALLS
        };
        let call = (0..4).map(|_| trial()).min().unwrap_or_default();
        log::debug!("an empty system call takes {call:?}");
        Self((call.div_duration_f32(ORDINARY_CALL) as u32).clamp(Self::ORDINARY.0, SLOWEST))
    }

    #[inline]
    pub fn of(self, time: Duration) -> Duration {
        time * self.0
    }
}
