//! How slow the machine is. The times that spinning and attention go by are for a quick processor.
//! Where system calls are dear, sleeping and waking are too, and under emulation those times would
//! all run out before a peer could answer.

#![forbid(unsafe_code)]

use std::hint::black_box;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

/// An empty system call on a processor that needs no page-table isolation takes less.
const ORDINARY_CALL: Duration = Duration::from_nanos(250);
const SLOWEST_CALLS: u32 = 16;
/// What formatting an address takes on a quick processor, and on hardly any real one.
const QUICK_CHORE: Duration = Duration::from_nanos(200);
const EMULATED_CHORE: Duration = Duration::from_nanos(3500);
const SLOWEST: u32 = 64;

/// Stretches a time by 1 to [`SLOWEST`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace(u32);

impl Pace {
    pub const ORDINARY: Self = Self(1);

    pub fn measure() -> Self {
        let call = least_time(|| _ = rustix::process::getppid());
        let address = Ipv6Addr::from_bits(u128::MAX / 7);
        let chore = least_time(|| _ = black_box(format!("{address}")));
        log::debug!("an empty system call takes {call:?}, and formatting an address {chore:?}");
        Self::given(call, chore)
    }

    /// An emulator makes system calls at nearly the speed of a slow processor, and all else far below.
    fn given(call: Duration, chore: Duration) -> Self {
        let by_calls = (call.div_duration_f32(ORDINARY_CALL) as u32).min(SLOWEST_CALLS);
        let by_chores =
            if chore < EMULATED_CHORE { 0.0 } else { chore.div_duration_f32(QUICK_CHORE) };
        Self(by_calls.max(by_chores as u32).clamp(Self::ORDINARY.0, SLOWEST))
    }

    #[inline]
    pub fn of(self, time: Duration) -> Duration {
        time * self.0
    }
}

fn least_time(action: impl Fn()) -> Duration {
    const TIMES: u32 = 4;
    let trial = || {
        let start = Instant::now();
        (0..TIMES).for_each(|_| action());
        start.elapsed() / TIMES
    };
    (0..4).map(|_| trial()).min().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dear_calls_stretch_a_little_and_emulation_a_lot() {
        let pace =
            |call, chore| Pace::given(Duration::from_nanos(call), Duration::from_nanos(chore));
        assert_eq!(pace(80, 200), Pace::ORDINARY);
        assert_eq!(pace(1150, 1400), Pace(4));
        assert_eq!(pace(2700, 20_000), Pace(SLOWEST));
    }
}
