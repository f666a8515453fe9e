//! Control messages, as bytes.

#![forbid(unsafe_code)]

use libc::c_int;

const WORD: usize = size_of::<usize>();
/// A length, a level and a type.
const HEADER_LEN: usize = size_of::<libc::cmsghdr>();

/// Room for all the control messages of one datagram.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Control {
    pub bytes: [u8; Self::CAPACITY],
    pub len: usize,
}

impl Control {
    pub const CAPACITY: usize = 192;
    pub const EMPTY: Self = Self { bytes: [0; Self::CAPACITY], len: 0 };

    pub fn push(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let len = HEADER_LEN + data.len();
        let message = &mut self.bytes[self.len..self.len + len];
        message[..WORD].copy_from_slice(&len.to_ne_bytes());
        message[WORD..WORD + 4].copy_from_slice(&level.to_ne_bytes());
        message[WORD + 4..HEADER_LEN].copy_from_slice(&kind.to_ne_bytes());
        message[HEADER_LEN..].copy_from_slice(data);
        self.len += len.next_multiple_of(WORD);
    }

    /// The level, type and data of each message.
    pub fn messages(&self) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = &self.bytes[..self.len];
        std::iter::from_fn(move || {
            let len = usize::from_ne_bytes(*rest.first_chunk()?);
            let data = rest.get(HEADER_LEN..len)?;
            let (level, kind) = (integer(&rest[WORD..]), integer(&rest[WORD + 4..]));
            rest = rest.get(len.next_multiple_of(WORD)..).unwrap_or_default();
            Some((level, kind, data))
        })
    }
}

/// The `int` at the start of `data`, or zero if there is no room for one.
pub fn integer(data: &[u8]) -> c_int {
    data.first_chunk().map_or(0, |bytes| c_int::from_ne_bytes(*bytes))
}
