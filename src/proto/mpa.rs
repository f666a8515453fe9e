//! What the two ends of an iWARP connection agree on before the first FPDU (RFC 5044 and 6581).
//!
//! The initiator sends an [`Offer`] and judges the reply; the responder reads a [`Request`] and
//! accepts or rejects it. Both always ask for CRCs, which by RFC 5044 turns them on for both.

use crate::wire::iwarp::startup::{DEPTH_UNSTATED, Enhanced, Flags, Frame, Kind, Mode};
use crate::wire::iwarp::terminate::Cause;

/// How many READs one end serves at once (IRD) and has outstanding (ORD).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Depths {
    pub ird: u8,
    pub ord: u8,
}

/// The empty message by which an initiator says that it is ready to receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ready {
    Write,
    Read,
    Send,
}

impl Ready {
    /// Cheapest first.
    const ALL: [(Self, Mode); 3] =
        [(Self::Write, Mode::WRITE), (Self::Read, Mode::READ), (Self::Send, Mode::SEND)];

    fn best_of(mode: Mode) -> Option<(Self, Mode)> {
        Self::ALL.into_iter().find(|&(_, bit)| mode.contains(bit))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Initiator,
    Responder,
}

/// The terms of a connection, as one end sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    pub role: Role,
    pub depths: Depths,
    /// Set in peer-to-peer mode.
    pub ready: Option<Ready>,
    /// Whether the peer takes FPDUs longer than a TCP segment.
    pub long_fpdus: bool,
}

/// Why a reply does not lead to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disagreement {
    Rejected,
    Markers,
    /// The responder has gone on to FPDUs, and is owed a Terminate with this cause.
    Terms(Cause),
}

/// The initiator's side.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub depths: Depths,
    /// The most that the device allows for either depth.
    pub max_depth: u8,
}

impl Offer {
    const MODE: Mode = Mode::PEER_TO_PEER.union(Mode::WRITE).union(Mode::READ);

    pub fn request(&self, private_data: &[u8]) -> Vec<u8> {
        let flags = Flags::CRC | Flags::LONG_FPDUS;
        let enhanced = Some(enhanced(Self::MODE, self.depths));
        Frame { flags, revision: 2, enhanced, private_data }.emit(Kind::Request)
    }

    pub fn judge(&self, reply: &Frame) -> Result<Agreement, Disagreement> {
        if reply.flags.contains(Flags::REJECT) {
            return Err(Disagreement::Rejected);
        }
        if reply.flags.contains(Flags::MARKERS) {
            return Err(Disagreement::Markers);
        }
        let long_fpdus = reply.flags.contains(Flags::LONG_FPDUS);
        let plain =
            Agreement { role: Role::Initiator, depths: self.depths, ready: None, long_fpdus };
        let Some(theirs) = reply.enhanced else { return Ok(plain) };
        if theirs.ord != DEPTH_UNSTATED && theirs.ord > self.max_depth.into() {
            return Err(Disagreement::Terms(Cause::INSUFFICIENT_IRD));
        }
        let ready = match Ready::best_of(theirs.mode & Self::MODE) {
            _ if !theirs.mode.contains(Mode::PEER_TO_PEER) => None,
            Some((ready, _)) => Some(ready),
            None => return Err(Disagreement::Terms(Cause::NO_MATCHING_RTR)),
        };
        let depths = Depths {
            ird: stated(theirs.ord, self.max_depth).unwrap_or(self.depths.ird),
            ord: stated(theirs.ird, self.max_depth).unwrap_or(self.depths.ord),
        };
        Ok(Agreement { depths, ready, ..plain })
    }
}

/// The responder's side. Its reply has the revision and the form of the request.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    flags: Flags,
    revision: u8,
    enhanced: Option<Enhanced>,
}

impl Request {
    pub fn new(frame: &Frame) -> Self {
        Self { flags: frame.flags, revision: frame.revision, enhanced: frame.enhanced }
    }

    /// Such a request can only be rejected.
    pub fn demands_markers(&self) -> bool {
        self.flags.contains(Flags::MARKERS)
    }

    /// The depths that would match the initiator's, or the device's where it states none.
    pub fn wanted(&self, max_depth: u8) -> Depths {
        let (ird, ord) = self.mirrored(max_depth);
        Depths { ird: ird.unwrap_or(max_depth), ord: ord.unwrap_or(max_depth) }
    }

    /// Like siw, it raises IRD and lowers ORD to what the initiator needs, and does not fail.
    pub fn accept(&self, own: Depths, max_depth: u8, private_data: &[u8]) -> (Vec<u8>, Agreement) {
        let (ird, ord) = self.mirrored(max_depth);
        let mut depths =
            Depths { ird: own.ird.max(ird.unwrap_or(0)), ord: own.ord.min(ord.unwrap_or(u8::MAX)) };
        let choice = self
            .enhanced
            .filter(|theirs| theirs.mode.contains(Mode::PEER_TO_PEER))
            .map(|theirs| Ready::best_of(theirs.mode).unwrap_or(Ready::ALL[0]));
        let ready = choice.map(|(ready, _)| ready);
        if ready == Some(Ready::Read) {
            depths.ird = depths.ird.max(1);
        }
        let mode = choice.map_or(Mode::empty(), |(_, bit)| Mode::PEER_TO_PEER | bit);
        let long_fpdus = self.flags & Flags::LONG_FPDUS;
        (
            self.reply(long_fpdus, enhanced(mode, depths), private_data),
            Agreement { role: Role::Responder, depths, ready, long_fpdus: !long_fpdus.is_empty() },
        )
    }

    pub fn reject(&self, private_data: &[u8]) -> Vec<u8> {
        self.reply(Flags::REJECT, enhanced(Mode::empty(), Depths::default()), private_data)
    }

    fn mirrored(&self, max_depth: u8) -> (Option<u8>, Option<u8>) {
        let Some(theirs) = self.enhanced else { return (None, None) };
        (stated(theirs.ord, max_depth), stated(theirs.ird, max_depth))
    }

    fn reply(&self, flags: Flags, enhanced: Enhanced, private_data: &[u8]) -> Vec<u8> {
        let (flags, enhanced) = (flags | Flags::CRC, self.enhanced.and(Some(enhanced)));
        Frame { flags, revision: self.revision, enhanced, private_data }.emit(Kind::Reply)
    }
}

fn enhanced(mode: Mode, depths: Depths) -> Enhanced {
    Enhanced { mode, ird: depths.ird.into(), ord: depths.ord.into() }
}

fn stated(depth: u16, max_depth: u8) -> Option<u8> {
    (depth != DEPTH_UNSTATED).then(|| depth.min(max_depth.into()) as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFER: Offer = Offer { depths: Depths { ird: 3, ord: 5 }, max_depth: 16 };

    fn request(rest: &[u8]) -> Request {
        Request::new(&frame(Kind::Request, &[b"MPA ID Req Frame", rest].concat()))
    }

    fn judge(rest: &[u8]) -> Result<Agreement, Disagreement> {
        OFFER.judge(&frame(Kind::Reply, &[b"MPA ID Rep Frame", rest].concat()))
    }

    fn frame(kind: Kind, bytes: &[u8]) -> Frame<'_> {
        Frame::parse(kind, bytes).unwrap().unwrap().0
    }

    #[test]
    fn two_of_ours_agree_on_mirrored_depths_and_an_empty_write() {
        let request = request(&OFFER.request(b"hello")[16..]);
        assert_eq!(request.wanted(16), Depths { ird: 5, ord: 3 });
        let (reply, responder) = request.accept(Depths { ird: 4, ord: 9 }, 16, b"welcome");
        let initiator = judge(&reply[16..]).unwrap();
        assert_eq!((responder.depths, initiator.depths), (Depths { ird: 5, ord: 3 }, OFFER.depths));
        for end in [initiator, responder] {
            assert_eq!((end.ready, end.long_fpdus), (Some(Ready::Write), true));
        }
    }

    #[test]
    fn revision_1_is_answered_in_kind() {
        let (request, own) = (request(b"\x00\x01\0\0"), Depths { ird: 4, ord: 9 });
        assert_eq!(request.wanted(16), Depths { ird: 16, ord: 16 });
        let (reply, terms) = request.accept(own, 16, b"hi");
        assert_eq!(reply, b"MPA ID Rep Frame\x40\x01\0\x02hi");
        assert_eq!((terms.depths, terms.ready, terms.long_fpdus), (own, None, false));
        assert_eq!(request.reject(b"no"), b"MPA ID Rep Frame\x60\x01\0\x02no");
    }

    #[test]
    fn a_reply_of_revision_1_leaves_the_offer_standing() {
        let terms = judge(b"\x40\x01\0\0").unwrap();
        assert_eq!((terms.depths, terms.ready, terms.long_fpdus), (OFFER.depths, None, false));
    }

    #[test]
    fn the_responder_takes_the_ready_message_that_is_offered() {
        for (offered, answer, ready) in [
            (b"\x80\0\x40\0", b"\x80\x01\x40\0", Some(Ready::Read)),
            (b"\xc0\0\0\0", b"\xc0\0\0\0", Some(Ready::Send)),
            (b"\x80\0\0\0", b"\x80\0\x80\0", Some(Ready::Write)),
            (b"\0\0\x80\0", b"\0\0\0\0", None),
        ] {
            let request = request(&[&b"\x50\x02\0\x04"[..], offered].concat());
            let (reply, terms) = request.accept(Depths::default(), 16, b"");
            assert_eq!((&reply[20..], terms.ready), (&answer[..], ready));
        }
    }

    #[test]
    fn depths_are_capped_by_the_device_or_left_unstated() {
        let wanted = request(b"\x50\x02\0\x04\x01\x00\0\x02").wanted(16);
        assert_eq!(wanted, Depths { ird: 2, ord: 16 });
        assert_eq!(judge(b"\x50\x02\0\x04\x3f\xff\x3f\xff").unwrap().depths, OFFER.depths);
    }

    #[test]
    fn each_disagreement_is_told_apart() {
        use Disagreement::*;
        assert!(request(b"\xc0\x01\0\0").demands_markers());
        assert_eq!(judge(b"\xe0\x01\0\0"), Err(Rejected));
        assert_eq!(judge(b"\xc0\x01\0\0"), Err(Markers));
        assert_eq!(judge(b"\x50\x02\0\x04\0\0\0\x11"), Err(Terms(Cause::INSUFFICIENT_IRD)));
        assert_eq!(judge(b"\x50\x02\0\x04\xc0\0\0\0"), Err(Terms(Cause::NO_MATCHING_RTR)));
    }
}
