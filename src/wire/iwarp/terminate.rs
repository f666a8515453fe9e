//! The payload of a Terminate message (RFC 5040 section 4.8): why a stream ends.

use std::fmt;

use super::segment::{Header, Message};

const CONTROL_LEN: usize = 4;
const HAS_LENGTH: u8 = 0x80;
const HAS_DDP_HEADER: u8 = 0x40;
const HAS_READ_HEADER: u8 = 0x20;

/// A layer and an error type, four bits each, then an error code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Cause(pub u16);

macro_rules! causes {
    ($($name:ident = $value:literal $text:literal,)*) => {
        impl Cause {
            $(#[doc = $text] pub const $name: Self = Self($value);)*

            fn text(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                    _ => "unknown cause",
                }
            }
        }
    };
}

causes! {
    LOCAL_FAULT = 0x0000 "the sender failed by itself",
    SOURCE_STAG = 0x0100 "no such STag to read",
    SOURCE_BOUNDS = 0x0101 "read out of bounds",
    ACCESS_RIGHTS = 0x0102 "access not granted",
    RDMAP_VERSION = 0x0205 "unknown RDMAP version",
    OPCODE = 0x0206 "unexpected opcode",
    BROKEN_STREAM = 0x0207 "the stream makes no sense",
    CANNOT_INVALIDATE = 0x0209 "the STag cannot be invalidated",
    PLACEMENT_FAULT = 0x1000 "the receiver's own buffer is unusable",
    SINK_STAG = 0x1100 "no such STag to write",
    SINK_BOUNDS = 0x1101 "write out of bounds",
    TAGGED_VERSION = 0x1104 "unknown DDP version, tagged",
    QUEUE = 0x1201 "wrong queue number",
    NO_BUFFER = 0x1202 "no buffer for the message",
    SEQUENCE = 0x1203 "message out of sequence",
    OFFSET = 0x1204 "wrong message offset",
    TOO_LONG = 0x1205 "message too long for its buffer",
    UNTAGGED_VERSION = 0x1206 "unknown DDP version, untagged",
    CRC = 0x2002 "wrong CRC",
    INSUFFICIENT_IRD = 0x2006 "more reads than can be served",
    NO_MATCHING_RTR = 0x2007 "no ready-to-receive message in common",
}

impl Cause {
    /// Whether a key did not allow what was tried with it.
    pub fn is_protection(self) -> bool {
        matches!(self.0 >> 8, 0x01 | 0x11) && self != Self::TAGGED_VERSION
    }

    /// Whether decoders can tell from the error type how long the quoted header is.
    fn can_quote(self, message: &Message) -> bool {
        match self.0 >> 8 {
            0x01 => true,
            0x11 => message.is_tagged(),
            0x02 | 0x12 => !message.is_tagged(),
            _ => false,
        }
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:#06x})", self.text(), self.0)
    }
}

/// The segment that a Terminate complains of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Culprit {
    pub header: Header,
    pub segment_len: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminate {
    pub cause: Cause,
    pub culprit: Option<Culprit>,
}

impl From<Cause> for Terminate {
    fn from(cause: Cause) -> Self {
        Self { cause, culprit: None }
    }
}

impl Terminate {
    pub const MAX_LEN: usize = CONTROL_LEN + size_of::<u16>() + Message::MAX_HEADER_LEN;

    /// Takes what it can: the stream is over however the message is written.
    pub fn parse(payload: &[u8]) -> Self {
        let Some((&[high, low, has, _], rest)) = payload.split_first_chunk::<CONTROL_LEN>() else {
            return Cause::BROKEN_STREAM.into();
        };
        let quoted = rest.split_first_chunk().filter(|_| has & HAS_DDP_HEADER != 0);
        let culprit = quoted.and_then(|(&len, header)| {
            let (header, _) = Header::parse(header).ok()?;
            Some(Culprit { header, segment_len: u16::from_be_bytes(len) })
        });
        Self { cause: Cause(u16::from_be_bytes([high, low])), culprit }
    }

    /// Returns how many bytes it wrote, at most [`Terminate::MAX_LEN`].
    pub fn emit(&self, into: &mut [u8]) -> usize {
        let [high, low] = self.cause.0.to_be_bytes();
        let (control, rest) = into.split_at_mut(CONTROL_LEN);
        let culprit = self.culprit.filter(|culprit| self.cause.can_quote(&culprit.header.message));
        let Some(Culprit { header, segment_len }) = culprit else {
            control.copy_from_slice(&[high, low, 0, 0]);
            return CONTROL_LEN;
        };
        let read = matches!(header.message, Message::ReadRequest(_));
        let has = HAS_LENGTH | HAS_DDP_HEADER | if read { HAS_READ_HEADER } else { 0 };
        control.copy_from_slice(&[high, low, has, 0]);
        let (length, rest) = rest.split_at_mut(size_of::<u16>());
        length.copy_from_slice(&segment_len.to_be_bytes());
        header.emit(rest);
        CONTROL_LEN + length.len() + header.message.header_len()
    }
}

#[cfg(test)]
mod tests {
    use super::super::segment::Tagged;
    use super::*;

    fn emitted(terminate: Terminate) -> Vec<u8> {
        let mut bytes = [0; Terminate::MAX_LEN];
        let len = terminate.emit(&mut bytes);
        bytes[..len].to_vec()
    }

    #[test]
    fn a_quoted_header_goes_both_ways() {
        let header = Header { message: Message::Write(Tagged { stag: 1, offset: 2 }), last: true };
        let culprit = Some(Culprit { header, segment_len: 20 });
        let terminate = Terminate { cause: Cause::SINK_BOUNDS, culprit };
        let bytes = b"\x11\x01\xc0\0\0\x14\xc1\x40\0\0\0\x01\0\0\0\0\0\0\0\x02";
        assert_eq!(emitted(terminate), bytes);
        assert_eq!(Terminate::parse(bytes), terminate);
        assert_eq!(Terminate::parse(&bytes[..9]), Cause::SINK_BOUNDS.into());
        assert_eq!(emitted(Terminate { cause: Cause::OPCODE, culprit }), b"\x02\x06\0\0");
    }
}
