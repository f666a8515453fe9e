//! InfiniBand's encodings of time.

use std::time::Duration;

/// The value of `rnr_retry` that never gives up.
pub const RNR_RETRY_FOREVER: u8 = 7;

/// 4.096 µs × 2^`exponent`, the unit of acknowledgement, CM response and packet life times.
pub fn exponential(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent.min(31))
}

/// How long a requester waits for an acknowledgement. Zero means for ever.
pub fn ack_timeout(timeout: u8) -> Option<Duration> {
    (timeout != 0).then(|| exponential(timeout))
}

/// How long a requester waits after a "receiver not ready" NAK that carries `code`.
///
/// From code 2 on the steps alternate between ×1.5 and ×4/3; code 0 stands for 32.
pub fn rnr_delay(code: u8) -> Duration {
    let code = if code & 31 == 0 { 32 } else { code & 31 };
    let micros = match code {
        1 => 10,
        _ if code % 2 == 0 => 10 << (code / 2),
        _ => 15 << (code / 2),
    };
    Duration::from_micros(micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_codes_follow_the_specification() {
        let micros = |code| rnr_delay(code).as_micros();
        assert_eq!([1, 2, 3, 4, 5].map(micros), [10, 20, 30, 40, 60]);
        assert_eq!([12, 31, 0].map(micros), [640, 491_520, 655_360]);
    }

    #[test]
    fn timeout_zero_waits_for_ever() {
        assert_eq!(ack_timeout(0), None);
        assert_eq!(ack_timeout(14), Some(Duration::from_nanos(67_108_864)));
    }
}
