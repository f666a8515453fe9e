//! `WIRECM_FAULT`: decides which packets and CM messages come to harm.
//!
//! The decisions depend only on the seed and on how many went before, so a run can be repeated.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::settings::{CmMessage, Faults};
use crate::wire::mad::Message;

/// The most packets that are held back at once. More are lost, as they are in a full switch.
const MOST_DELAYED: usize = 1 << 14;

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Fate {
    /// 0 if it is lost, and 2 if it is duplicated.
    copies: usize,
    delay: Duration,
}

/// A bad stretch of wire: packets go in, and come out late, twice or never.
pub struct PacketFaults<P> {
    faults: &'static Faults,
    state: u64,
    count: u64,
    /// In the order that they are due, since every delay is as long.
    delayed: VecDeque<(Instant, P)>,
}

impl<P: Clone> PacketFaults<P> {
    pub fn new(faults: &'static Faults) -> Option<Self> {
        let (state, delayed) = (faults.seed, VecDeque::new());
        faults.harm_packets().then_some(Self { faults, state, count: 0, delayed })
    }

    /// Takes a packet, and returns the copies of it that come out at once.
    pub fn handle_packet(&mut self, now: Instant, packet: P) -> Vec<P> {
        let Fate { copies, delay } = self.next_fate();
        self.count += 1;
        match copies {
            0 => log::debug!("fault: losing packet {}", self.count),
            1 => {}
            _ => log::debug!("fault: duplicating packet {}", self.count),
        }
        let copies = std::iter::repeat_n(packet, copies);
        if delay.is_zero() {
            return copies.collect();
        }
        let room = MOST_DELAYED - self.delayed.len();
        self.delayed.extend(copies.take(room).map(|copy| (now + delay, copy)));
        Vec::new()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.delayed.front().map(|&(due, _)| due)
    }

    /// A packet that has been held back for long enough.
    pub fn poll_delayed(&mut self, now: Instant) -> Option<P> {
        self.delayed.pop_front_if(|(due, _)| *due <= now).map(|(_, packet)| packet)
    }

    fn next_fate(&mut self) -> Fate {
        // Three draws each time, so that adding one fault does not move the others.
        let [lose, duplicate, delay] = [(); 3].map(|()| self.draw());
        let Faults { lose: lost, duplicate: duplicated, delay: delayed, .. } = self.faults;
        Fate {
            copies: if lost.includes(lose) {
                0
            } else {
                1 + usize::from(duplicated.includes(duplicate))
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

    fn wire(spec: &str) -> PacketFaults<u32> {
        let settings = Settings::parse(|name| (name == "WIRECM_FAULT").then(|| spec.into()));
        PacketFaults::new(Box::leak(Box::new(settings.unwrap().faults))).unwrap()
    }

    fn fates(spec: &str) -> Vec<Fate> {
        let mut wire = wire(spec);
        (0..10_000).map(|_| wire.next_fate()).collect()
    }

    #[test]
    fn delayed_packets_come_out_when_due_and_in_bounded_number() {
        let (mut wire, start) = (wire("delay=1s,duplicate=100%"), Instant::now());
        for packet in 0..MOST_DELAYED as u32 {
            assert!(wire.handle_packet(start, packet).is_empty());
        }
        assert_eq!(wire.poll_delayed(start), None);
        let due = wire.poll_timeout().unwrap();
        let late: Vec<u32> = std::iter::from_fn(|| wire.poll_delayed(due)).collect();
        assert_eq!(due - start, Duration::from_secs(1));
        assert_eq!((&late[..4], late.len()), (&[0, 0, 1, 1][..], MOST_DELAYED));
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
