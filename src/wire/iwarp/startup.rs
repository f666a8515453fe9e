//! MPA's request and reply frames (RFC 5044 section 7.1), with the additions of RFC 6581.

const FIXED_LEN: usize = 20;
const ENHANCED_LEN: usize = 4;
const ENHANCED_FLAG: u8 = 0x10;
const MAX_PRIVATE_DATA: usize = 512;

/// The IRD or ORD of an end that leaves those to the programs. It is also the fields' mask.
pub const DEPTH_UNSTATED: u16 = 0x3fff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request,
    Reply,
}

impl Kind {
    fn key(self) -> &'static [u8; 16] {
        match self {
            Self::Request => b"MPA ID Req Frame",
            Self::Reply => b"MPA ID Rep Frame",
        }
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// The sender wants markers in what it receives.
        const MARKERS = 0x80;
        const CRC = 0x40;
        const REJECT = 0x20;
        /// The sender takes FPDUs longer than a TCP segment. The RFCs reserve this bit, so a NIC
        /// ignores it; Linux's siw gave it this meaning.
        const LONG_FPDUS = 0x08;
    }

    /// Peer-to-peer mode and its kinds of ready-to-receive message, where they lie in the word
    /// that holds IRD and ORD.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Mode: u32 {
        const PEER_TO_PEER = 1 << 31;
        const SEND = 1 << 30;
        const WRITE = 1 << 15;
        const READ = 1 << 14;
    }
}

/// What revision 2 puts before the private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enhanced {
    pub mode: Mode,
    pub ird: u16,
    pub ord: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub flags: Flags,
    pub revision: u8,
    pub enhanced: Option<Enhanced>,
    pub private_data: &'a [u8],
}

/// Why the bytes are not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Key,
    Revision(u8),
    PrivateDataLength(usize),
}

impl<'a> Frame<'a> {
    /// Reads the frame that `bytes` begins with, and gives its length. `None` asks for more bytes.
    pub fn parse(kind: Kind, bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Error> {
        if bytes.iter().zip(kind.key()).any(|(got, expected)| got != expected) {
            return Err(Error::Key);
        }
        let Some((&[.., flags, revision, high, low], rest)) =
            bytes.split_first_chunk::<FIXED_LEN>()
        else {
            return Ok(None);
        };
        if !matches!(revision, 1 | 2) {
            return Err(Error::Revision(revision));
        }
        let len = usize::from(u16::from_be_bytes([high, low]));
        let is_enhanced = revision == 2 && flags & ENHANCED_FLAG != 0;
        if len > MAX_PRIVATE_DATA || (is_enhanced && len < ENHANCED_LEN) {
            return Err(Error::PrivateDataLength(len));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let (enhanced, private_data) = match body.split_first_chunk() {
            Some((&word, data)) if is_enhanced => (Some(Enhanced::parse(word)), data),
            _ => (None, body),
        };
        let flags = Flags::from_bits_truncate(flags);
        Ok(Some((Self { flags, revision, enhanced, private_data }, FIXED_LEN + len)))
    }

    pub fn emit(&self, kind: Kind) -> Vec<u8> {
        let word = self.enhanced.map(Enhanced::emit);
        let (flag, word) = word.as_ref().map_or((0, &[][..]), |word| (ENHANCED_FLAG, word));
        let [high, low] = ((word.len() + self.private_data.len()) as u16).to_be_bytes();
        let fields = [self.flags.bits() | flag, self.revision, high, low];
        [&kind.key()[..], &fields, word, self.private_data].concat()
    }
}

impl Enhanced {
    fn parse(bytes: [u8; ENHANCED_LEN]) -> Self {
        let word = u32::from_be_bytes(bytes);
        Self {
            mode: Mode::from_bits_truncate(word),
            ird: (word >> 16) as u16 & DEPTH_UNSTATED,
            ord: word as u16 & DEPTH_UNSTATED,
        }
    }

    fn emit(self) -> [u8; ENHANCED_LEN] {
        (self.mode.bits() | u32::from(self.ird) << 16 | u32::from(self.ord)).to_be_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: &[u8] = b"MPA ID Req Frame\x50\x02\x00\x06\x80\x03\xc0\x05hi";

    #[test]
    fn an_enhanced_request_goes_both_ways() {
        let mode = Mode::PEER_TO_PEER | Mode::WRITE | Mode::READ;
        let enhanced = Some(Enhanced { mode, ird: 3, ord: 5 });
        let frame = Frame { flags: Flags::CRC, revision: 2, enhanced, private_data: b"hi" };
        assert_eq!(Frame::parse(Kind::Request, REQUEST), Ok(Some((frame, REQUEST.len()))));
        assert_eq!(frame.emit(Kind::Request), REQUEST);
    }

    #[test]
    fn revision_1_has_no_enhanced_flag() {
        let (frame, len) = Frame::parse(Kind::Reply, b"MPA ID Rep Frame\x30\x01\x00\x04busy, more")
            .unwrap()
            .unwrap();
        assert_eq!((frame.flags, frame.enhanced, len), (Flags::REJECT, None, 24));
        assert_eq!(frame.private_data, b"busy");
    }

    #[test]
    fn every_prefix_asks_for_more() {
        for len in 0..REQUEST.len() {
            assert_eq!(Frame::parse(Kind::Request, &REQUEST[..len]), Ok(None));
        }
    }

    #[test]
    fn bad_frames_are_known_without_their_private_data() {
        for (bytes, error) in [
            (&b"G"[..], Error::Key),
            (b"MPA ID Rep", Error::Key),
            (b"MPA ID Req Frame\x40\x03\x00\x09", Error::Revision(3)),
            (b"MPA ID Req Frame\x40\x01\x02\x01", Error::PrivateDataLength(513)),
            (b"MPA ID Req Frame\x50\x02\x00\x03", Error::PrivateDataLength(3)),
        ] {
            assert_eq!(Frame::parse(Kind::Request, bytes), Err(error));
        }
    }
}
