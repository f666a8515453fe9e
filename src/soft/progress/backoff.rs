//! Giving up, for longer and longer, on something that keeps not paying.

#![forbid(unsafe_code)]

/// Counts chances. After each failure in a row it lets twice as many go by.
pub struct Backoff {
    skip: u32,
    penalty: u32,
    limit: u32,
}

impl Backoff {
    pub const fn new(limit: u32) -> Self {
        Self { skip: 0, penalty: 0, limit }
    }

    /// Whether to take this chance.
    #[inline]
    pub fn allows(&mut self) -> bool {
        let allowed = self.skip == 0;
        self.skip = self.skip.saturating_sub(1);
        allowed
    }

    pub fn record(&mut self, paid: bool) {
        if paid {
            self.penalty /= 2;
        } else {
            self.skip = self.penalty;
            self.penalty = (self.penalty * 2).clamp(1, self.limit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gaps_double_up_to_the_limit() {
        let mut backoff = Backoff::new(4);
        let taken = (0..20).filter(|_| backoff.allows().then(|| backoff.record(false)).is_some());
        assert_eq!(taken.collect::<Vec<_>>(), [0, 1, 3, 6, 11, 16]);
    }
}
