//! How many packets a requester may have on their way.
//!
//! A UDP socket that is full drops packets and tells nobody, so loss is the only sign of a
//! receiver that cannot keep up. The window shrinks on loss and grows back while there is none.

use super::sequence::{SPAN, Seq};

/// Small enough for a socket buffer of the kernel's default size at the largest MTU.
const SMALLEST: u32 = 16;
/// Half of the span stays free for what is sent while a gap is repaired.
const LARGEST: u32 = SPAN / 2;
/// The window grows by one for so many acknowledged packets.
const GROWTH_PERIOD: u32 = 8;

#[derive(Debug)]
pub(super) struct Window {
    /// In units of 1 / [`GROWTH_PERIOD`] of a packet.
    scaled: u32,
    ceiling: u32,
    /// Losses before this belong to a burst that has been paid for.
    calm_from: Seq,
}

impl Window {
    pub fn new() -> Self {
        Self { scaled: LARGEST * GROWTH_PERIOD, ceiling: LARGEST, calm_from: 0 }
    }

    pub fn packets(&self) -> u32 {
        (self.scaled / GROWTH_PERIOD).min(self.ceiling)
    }

    pub fn set_ceiling(&mut self, packets: u32) {
        self.ceiling = packets.max(1);
    }

    pub fn on_acknowledged(&mut self, packets: u32) {
        self.scaled = (self.scaled + packets).min(LARGEST * GROWTH_PERIOD);
    }

    /// `lost` went missing when everything before `sent` had left.
    pub fn on_loss(&mut self, lost: Seq, sent: Seq) {
        if lost >= self.calm_from {
            self.scaled = (self.packets() * 2 / 3).max(SMALLEST) * GROWTH_PERIOD;
            self.calm_from = sent;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_burst_of_losses_shrinks_the_window_once() {
        let mut window = Window::new();
        window.set_ceiling(90);
        window.on_loss(10, 100);
        window.on_loss(50, 120);
        assert_eq!(window.packets(), 60);
        window.on_loss(100, 160);
        assert_eq!(window.packets(), 40);
        window.on_acknowledged(10_000);
        assert_eq!(window.packets(), 90);
    }
}
