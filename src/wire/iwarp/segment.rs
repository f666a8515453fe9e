//! The header of a DDP segment (RFC 5041 section 4), with RDMAP's fields in it (RFC 5040 section 4).

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::terminate::Cause;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const VERSION: u8 = 1;

const WRITE: u8 = 0;
const READ_REQUEST: u8 = 1;
const READ_RESPONSE: u8 = 2;
const SEND: u8 = 3;
const SEND_INVALIDATE: u8 = 4;
const SEND_SOLICITED: u8 = 5;
const SEND_SOLICITED_INVALIDATE: u8 = 6;
const TERMINATE: u8 = 7;

const SEND_QUEUE: u32 = 0;
const READ_QUEUE: u32 = 1;
const TERMINATE_QUEUE: u32 = 2;

const CONTROL_LEN: usize = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TaggedFields {
    stag: U32,
    offset: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct UntaggedFields {
    invalidate: U32,
    queue: U32,
    msn: U32,
    offset: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ReadFields {
    sink: TaggedFields,
    len: U32,
    source: TaggedFields,
}

/// A steering tag and a tagged offset: verbs' key and address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tagged {
    pub stag: u32,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendPart {
    /// The message's number, from 1. Sends and reads are counted apart.
    pub msn: u32,
    pub offset: u32,
    pub solicited: bool,
    pub invalidate: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadRequest {
    pub msn: u32,
    pub sink: Tagged,
    pub len: u32,
    pub source: Tagged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    Write(Tagged),
    ReadRequest(ReadRequest),
    ReadResponse(Tagged),
    Send(SendPart),
    Terminate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub message: Message,
    /// Whether this segment ends its message.
    pub last: bool,
}

impl Tagged {
    /// The place `by` bytes further on.
    pub fn advanced(self, by: u32) -> Self {
        Self { offset: self.offset.wrapping_add(by.into()), ..self }
    }
}

impl From<TaggedFields> for Tagged {
    fn from(fields: TaggedFields) -> Self {
        Self { stag: fields.stag.get(), offset: fields.offset.get() }
    }
}

impl From<Tagged> for TaggedFields {
    fn from(place: Tagged) -> Self {
        Self { stag: place.stag.into(), offset: place.offset.into() }
    }
}

impl Message {
    pub const MAX_HEADER_LEN: usize =
        CONTROL_LEN + size_of::<UntaggedFields>() + size_of::<ReadFields>();

    pub fn is_tagged(&self) -> bool {
        matches!(self, Self::Write(_) | Self::ReadResponse(_))
    }

    pub fn header_len(&self) -> usize {
        match self {
            Self::Write(_) | Self::ReadResponse(_) => CONTROL_LEN + size_of::<TaggedFields>(),
            Self::Send(_) | Self::Terminate => CONTROL_LEN + size_of::<UntaggedFields>(),
            Self::ReadRequest(_) => Self::MAX_HEADER_LEN,
        }
    }

    fn opcode(&self) -> u8 {
        match self {
            Self::Write(_) => WRITE,
            Self::ReadRequest(_) => READ_REQUEST,
            Self::ReadResponse(_) => READ_RESPONSE,
            Self::Send(part) => match (part.solicited, part.invalidate) {
                (false, None) => SEND,
                (false, Some(_)) => SEND_INVALIDATE,
                (true, None) => SEND_SOLICITED,
                (true, Some(_)) => SEND_SOLICITED_INVALIDATE,
            },
            Self::Terminate => TERMINATE,
        }
    }
}

impl Header {
    /// Splits a segment into its header and payload, or says what to tell its sender.
    pub fn parse(segment: &[u8]) -> Result<(Self, &[u8]), Cause> {
        let ([ddp, rdmap], rest) = take::<[u8; CONTROL_LEN]>(segment)?;
        let tagged = ddp & TAGGED != 0;
        if ddp & 3 != VERSION {
            return Err(if tagged { Cause::TAGGED_VERSION } else { Cause::UNTAGGED_VERSION });
        }
        if rdmap >> 6 != VERSION {
            return Err(Cause::RDMAP_VERSION);
        }
        let parse = if tagged { parse_tagged } else { parse_untagged };
        let (message, payload) = parse(rdmap & 0xf, rest)?;
        Ok((Self { message, last: ddp & LAST != 0 }, payload))
    }

    /// Writes [`Message::header_len`] bytes.
    pub fn emit(&self, into: &mut [u8]) {
        let tagged = if self.message.is_tagged() { TAGGED } else { 0 };
        let last = if self.last { LAST } else { 0 };
        let rest = put(into, [tagged | last | VERSION, VERSION << 6 | self.message.opcode()]);
        let untagged = |invalidate: u32, queue: u32, msn: u32, offset: u32| UntaggedFields {
            invalidate: invalidate.into(),
            queue: queue.into(),
            msn: msn.into(),
            offset: offset.into(),
        };
        match self.message {
            Message::Write(to) | Message::ReadResponse(to) => put(rest, TaggedFields::from(to)),
            Message::Send(SendPart { msn, offset, invalidate, .. }) => {
                put(rest, untagged(invalidate.unwrap_or(0), SEND_QUEUE, msn, offset))
            }
            Message::ReadRequest(ReadRequest { msn, sink, len, source }) => put(
                put(rest, untagged(0, READ_QUEUE, msn, 0)),
                ReadFields { sink: sink.into(), len: len.into(), source: source.into() },
            ),
            Message::Terminate => put(rest, untagged(0, TERMINATE_QUEUE, 1, 0)),
        };
    }
}

fn parse_tagged(opcode: u8, bytes: &[u8]) -> Result<(Message, &[u8]), Cause> {
    let (fields, payload) = take::<TaggedFields>(bytes)?;
    match opcode {
        WRITE => Ok((Message::Write(fields.into()), payload)),
        READ_RESPONSE => Ok((Message::ReadResponse(fields.into()), payload)),
        _ => Err(Cause::OPCODE),
    }
}

fn parse_untagged(opcode: u8, bytes: &[u8]) -> Result<(Message, &[u8]), Cause> {
    let (fields, payload) = take::<UntaggedFields>(bytes)?;
    let (msn, offset) = (fields.msn.get(), fields.offset.get());
    match (opcode, fields.queue.get()) {
        (SEND..=SEND_SOLICITED_INVALIDATE, SEND_QUEUE) => {
            let solicited = opcode >= SEND_SOLICITED;
            let invalidate = matches!(opcode, SEND_INVALIDATE | SEND_SOLICITED_INVALIDATE)
                .then(|| fields.invalidate.get());
            Ok((Message::Send(SendPart { msn, offset, solicited, invalidate }), payload))
        }
        (READ_REQUEST, READ_QUEUE) if offset != 0 => Err(Cause::OFFSET),
        (READ_REQUEST, READ_QUEUE) => {
            let (ReadFields { sink, len, source }, payload) = take(payload)?;
            let (sink, len, source) = (sink.into(), len.get(), source.into());
            Ok((Message::ReadRequest(ReadRequest { msn, sink, len, source }), payload))
        }
        (TERMINATE, TERMINATE_QUEUE) => Ok((Message::Terminate, payload)),
        (READ_REQUEST | SEND..=TERMINATE, _) => Err(Cause::QUEUE),
        _ => Err(Cause::OPCODE),
    }
}

fn take<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8]), Cause> {
    T::read_from_prefix(bytes).map_err(|_| Cause::BROKEN_STREAM)
}

fn put<T: IntoBytes + Immutable>(into: &mut [u8], value: T) -> &mut [u8] {
    let (field, rest) = into.split_at_mut(size_of::<T>());
    field.copy_from_slice(value.as_bytes());
    rest
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACE: Tagged = Tagged { stag: 0x0102_0304, offset: 0x0506_0708_090a_0b0c };
    const PLACE_BYTES: &[u8] = &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12];

    fn both_ways(message: Message, last: bool, parts: &[&[u8]]) {
        let (header, bytes) = (Header { message, last }, parts.concat());
        let mut emitted = vec![0; message.header_len()];
        header.emit(&mut emitted);
        assert_eq!(emitted, bytes);
        assert_eq!(Header::parse(&[&bytes[..], b"data"].concat()), Ok((header, &b"data"[..])));
        for len in 0..bytes.len() {
            assert_eq!(Header::parse(&bytes[..len]), Err(Cause::BROKEN_STREAM));
        }
    }

    #[test]
    fn tagged_headers() {
        both_ways(Message::Write(PLACE), true, &[b"\xc1\x40", PLACE_BYTES]);
        both_ways(Message::ReadResponse(PLACE), false, &[b"\x81\x42", PLACE_BYTES]);
    }

    #[test]
    fn untagged_headers() {
        let part = SendPart { msn: 2, offset: 3, solicited: true, invalidate: Some(9) };
        both_ways(Message::Send(part), false, &[b"\x01\x46\0\0\0\x09\0\0\0\0\0\0\0\x02\0\0\0\x03"]);
        both_ways(Message::Terminate, true, &[b"\x41\x47\0\0\0\0\0\0\0\x02\0\0\0\x01\0\0\0\0"]);
        both_ways(
            Message::ReadRequest(ReadRequest {
                msn: 7,
                len: 8,
                source: PLACE,
                ..Default::default()
            }),
            true,
            &[b"\x41\x41\0\0\0\0\0\0\0\x01\0\0\0\x07\0\0\0\0", &[0; 15], &[8], PLACE_BYTES],
        );
    }

    #[test]
    fn each_fault_has_its_cause() {
        for (control, cause) in [
            ([0xc2, 0x40], Cause::TAGGED_VERSION),
            ([0x40, 0x43], Cause::UNTAGGED_VERSION),
            ([0x41, 0x83], Cause::RDMAP_VERSION),
            ([0xc1, 0x43], Cause::OPCODE),
            ([0x41, 0x40], Cause::OPCODE),
            ([0x41, 0x48], Cause::OPCODE),
            ([0x41, 0x41], Cause::QUEUE),
        ] {
            assert_eq!(Header::parse(&[&control[..], &[0; 44]].concat()), Err(cause));
        }
    }
}
