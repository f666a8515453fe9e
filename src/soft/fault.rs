//! `WIRECM_FAULT`: decides which packets and CM messages come to harm.
//!
//! The decisions depend only on the seed and on how many went before, so a run can be repeated.

#![forbid(unsafe_code)]

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::settings::{CmMessage, Faults};
use crate::wire::mad::Message;

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fate {
    /// 0 if it is lost, and 2 if it is duplicated.
    pub copies: u8,
    pub delay: Duration,
}

pub struct PacketFaults {
    faults: &'static Faults,
    state: u64,
}

impl PacketFaults {
    pub fn new(faults: &'static Faults) -> Option<Self> {
        faults.harm_packets().then_some(Self { faults, state: faults.seed })
    }

    pub fn next_fate(&mut self) -> Fate {
        // Three draws each time, so that adding one fault does not move the others.
        let [lose, duplicate, delay] = [(); 3].map(|()| self.draw());
        let Faults { lose: lost, duplicate: duplicated, delay: delayed, .. } = self.faults;
        Fate {
            copies: if lost.includes(lose) {
                0
            } else {
                1 + u8::from(duplicated.includes(duplicate))
            },
            delay: delayed.filter(|(_, share)| share.includes(delay)).unwrap_or_default().0,
        }
    }

    /// SplitMix64. A seed must mean the same in every release.
    fn draw(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }
}

#[derive(Default)]
pub struct MessageFaults {
    sent: FxHashMap<CmMessage, u64>,
}

impl MessageFaults {
    /// Counts a message that is about to be sent, and says whether to drop it.
    pub fn drops(&mut self, faults: &Faults, message: &Message) -> bool {
        if faults.drops.is_empty() {
            return false;
        }
        let kind = kind_of(message);
        let count = *self.sent.entry(kind).and_modify(|count| *count += 1).or_insert(1);
        let mut drops = faults.drops.iter();
        let dropped = drops.any(|(which, ordinals)| *which == kind && ordinals.contains(&count));
        if dropped {
            log::info!("fault: dropping {message}");
        }
        dropped
    }
}

fn kind_of(message: &Message) -> CmMessage {
    match message {
        Message::Req(_) => CmMessage::Req,
        Message::Mra(_) => CmMessage::Mra,
        Message::Rej(_) => CmMessage::Rej,
        Message::Rep(_) => CmMessage::Rep,
        Message::Rtu(_) => CmMessage::Rtu,
        Message::Dreq(_) => CmMessage::Dreq,
        Message::Drep(_) => CmMessage::Drep,
        Message::SidrReq(_) => CmMessage::SidrReq,
        Message::SidrRep(_) => CmMessage::SidrRep,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Settings;

    fn fates(spec: &str) -> Vec<Fate> {
        let settings = Settings::parse(|name| (name == "WIRECM_FAULT").then(|| spec.into()));
        let mut faults = PacketFaults::new(Box::leak(Box::new(settings.unwrap().faults))).unwrap();
        (0..10_000).map(|_| faults.next_fate()).collect()
    }

    #[test]
    fn a_seed_decides_every_fate() {
        assert_eq!(fates("lose=5%,seed=7"), fates("lose=5%,seed=7"));
        assert_ne!(fates("lose=5%,seed=7"), fates("lose=5%,seed=8"));
    }

    #[test]
    fn each_fault_hits_its_share() {
        let fates = fates("lose=10%,duplicate=20%,delay=1ms:30%");
        let count = |hit: fn(&&Fate) -> bool| fates.iter().filter(hit).count();
        assert!(count(|fate| fate.copies == 0).abs_diff(1000) < 150);
        assert!(count(|fate| fate.copies == 2).abs_diff(1800) < 150);
        assert!(count(|fate| fate.delay == Duration::from_millis(1)).abs_diff(3000) < 150);
    }
}
