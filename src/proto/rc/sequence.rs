//! Packet sequence numbers. The wire has 24 bits of them; inside, they are 64 bits and never wrap.

use crate::wire::roce::MASK_24;

pub(super) type Seq = u64;

/// The most packets between the oldest unacknowledged one and the newest.
pub const SPAN: u32 = 512;

/// The number that a connection starts at, with room below it for duplicates.
pub(super) fn first(psn: u32) -> Seq {
    1 << 24 | Seq::from(psn & MASK_24)
}

pub(super) fn psn(seq: Seq) -> u32 {
    seq as u32 & MASK_24
}

/// The number nearest to `near` that has this PSN.
pub(super) fn unwrap(psn: u32, near: Seq) -> Seq {
    let distance = (psn.wrapping_sub(near as u32) << 8).cast_signed() >> 8;
    near.wrapping_add_signed(distance.into())
}

/// What a selective responder puts in a sequence NAK, in place of the message sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gap {
    /// How many packets are missing, from the NAK's PSN on.
    pub len: u32,
    /// How far past the NAK's PSN lies the packet whose arrival caused it.
    pub witness: u32,
}

impl Gap {
    pub fn encode(self) -> u32 {
        self.len << 12 | self.witness
    }

    pub fn decode(msn: u32) -> Self {
        Self { len: (msn >> 12).max(1), witness: msn & 0xFFF }
    }
}

/// A set of sequence numbers that are all within [`SPAN`] of each other.
#[derive(Debug, Default)]
pub(super) struct Marks([u64; SPAN as usize / 64]);

impl Marks {
    fn position(seq: Seq) -> (usize, u64) {
        ((seq % Seq::from(SPAN) / 64) as usize, 1 << (seq % 64))
    }

    pub fn contains(&self, seq: Seq) -> bool {
        let (word, bit) = Self::position(seq);
        self.0[word] & bit != 0
    }

    pub fn insert(&mut self, seq: Seq) {
        let (word, bit) = Self::position(seq);
        self.0[word] |= bit;
    }

    pub fn remove(&mut self, seq: Seq) -> bool {
        let present = self.contains(seq);
        let (word, bit) = Self::position(seq);
        self.0[word] &= !bit;
        present
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_of_the_psns_lie_ahead_and_half_behind() {
        let near = first(MASK_24);
        assert_eq!(unwrap(0, near), near + 1);
        assert_eq!(unwrap(MASK_24 - 1, near), near - 1);
        assert_eq!(unwrap(0x7F_FFFE, near), near + 0x7F_FFFF);
        assert_eq!(unwrap(0x7F_FFFF, near), near - 0x80_0000);
    }
}
