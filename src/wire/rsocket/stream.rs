//! A stream's greeting, its 32-bit messages, and the tables that each end writes into the other.
//!
//! An end's tables lie together: first its targets, which say where its data may go next, and then
//! its mappings. They are in their owner's byte order.

use super::{Error, take};

const VERSION: u8 = 1;
const BIG_ENDIAN: u8 = 1 << 0;
const HAS_MAPPINGS: u8 = 1 << 1;

/// With `AF_IB` the program supplies the CM's addressing header, so a request's greeting follows one.
pub const AF_IB_PREFIX: usize = 36;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    /// Turns a big-endian number into this order, or back.
    pub fn arrange<const N: usize>(self, mut number: [u8; N]) -> [u8; N] {
        if self == Self::Little {
            number.reverse();
        }
        number
    }
}

/// Memory that its owner lets the other end write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub address: u64,
    pub key: u32,
    pub len: u32,
}

impl Region {
    pub const LEN: usize = 16;

    pub fn parse(mut bytes: &[u8], order: ByteOrder) -> Result<Self, Error> {
        Ok(Self {
            address: u64::from_be_bytes(order.arrange(take(&mut bytes)?)),
            key: u32::from_be_bytes(order.arrange(take(&mut bytes)?)),
            len: u32::from_be_bytes(order.arrange(take(&mut bytes)?)),
        })
    }

    pub fn emit(&self, order: ByteOrder) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&order.arrange(self.address.to_be_bytes()));
        bytes[8..12].copy_from_slice(&order.arrange(self.key.to_be_bytes()));
        bytes[12..].copy_from_slice(&order.arrange(self.len.to_be_bytes()));
        bytes
    }

    /// `len` bytes from `offset` on. A peer's address may be anything, so it wraps.
    pub fn part(&self, offset: u64, len: u32) -> Self {
        Self { address: self.address.wrapping_add(offset), key: self.key, len }
    }
}

/// A buffer of the program's, and the offset that `riowrite` knows it by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub offset: u64,
    pub region: Region,
}

impl Mapping {
    pub const LEN: usize = 8 + Region::LEN;

    pub fn parse(mut bytes: &[u8], order: ByteOrder) -> Result<Self, Error> {
        let offset = u64::from_be_bytes(order.arrange(take(&mut bytes)?));
        Ok(Self { offset, region: Region::parse(bytes, order)? })
    }

    pub fn emit(&self, order: ByteOrder) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&order.arrange(self.offset.to_be_bytes()));
        bytes[8..].copy_from_slice(&self.region.emit(order));
        bytes
    }
}

/// The size of a table of mappings, which travels in one byte: up to 128, or a multiple of 256.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MappingCount(u8);

impl MappingCount {
    const LARGEST_EXACT: u8 = 0x80;

    /// The largest that is not more than `count`.
    pub fn at_most(count: u32) -> Self {
        Self(match u8::try_from(count) {
            Ok(exact @ ..=Self::LARGEST_EXACT) => exact,
            _ => Self::LARGEST_EXACT | (count >> 8).min(0x7f) as u8,
        })
    }

    pub fn get(self) -> u16 {
        match self.0 {
            exact @ ..=Self::LARGEST_EXACT => exact.into(),
            scaled => u16::from(scaled - Self::LARGEST_EXACT) << 8,
        }
    }
}

/// The private data of a connect request and of its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub order: ByteOrder,
    /// How many messages the other end may send before it is given more.
    pub credits: u16,
    pub mappings: MappingCount,
    /// The sender's tables. Its length counts the targets, not bytes.
    pub tables: Region,
    /// The other end's first target.
    pub buffer: Region,
}

impl Greeting {
    pub fn parse(mut bytes: &[u8]) -> Result<Self, Error> {
        let [version, flags, high, low, _, _, _, mappings] = take(&mut bytes)?;
        if version != VERSION {
            return Err(Error::Version(version));
        }
        Ok(Self {
            order: if flags & BIG_ENDIAN == 0 { ByteOrder::Little } else { ByteOrder::Big },
            credits: u16::from_be_bytes([high, low]),
            mappings: MappingCount(if flags & HAS_MAPPINGS == 0 { 0 } else { mappings }),
            tables: Region::parse(&take::<{ Region::LEN }>(&mut bytes)?, ByteOrder::Big)?,
            buffer: Region::parse(bytes, ByteOrder::Big)?,
        })
    }

    pub fn emit(&self) -> Vec<u8> {
        let flags = HAS_MAPPINGS | if self.order == ByteOrder::Big { BIG_ENDIAN } else { 0 };
        let [high, low] = self.credits.to_be_bytes();
        let mut bytes = vec![VERSION, flags, high, low, 0, 0, 0, self.mappings.0];
        bytes.extend([self.tables, self.buffer].iter().flat_map(|part| part.emit(ByteOrder::Big)));
        bytes
    }
}

/// The immediate data of a WRITE. iWARP has none, so there it follows in a SEND.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// So many bytes have been written to the current target.
    Data(u32),
    /// The count of messages, modulo 2^16, that may be reached. A target may have been written too.
    Credits(u16),
    /// That entry of the mappings has been written.
    Mapping(u16),
    /// The sender will neither send nor read any more.
    Disconnect,
    /// The sender will send no more data.
    Shutdown,
    Unknown(u32),
}

impl Message {
    pub const LEN: usize = 4;

    const KIND_SHIFT: u32 = 29;
    const DATA: u32 = 0b000;
    const CREDITS: u32 = 0b100;
    const MAPPING: u32 = 0b110;
    const CONTROL: u32 = 0b111;
    const DISCONNECT: u32 = 0;
    const SHUTDOWN: u32 = 2;

    pub fn parse(word: u32) -> Self {
        match (word >> Self::KIND_SHIFT, word % (1 << Self::KIND_SHIFT)) {
            (Self::DATA, len) => Self::Data(len),
            (Self::CREDITS, limit) => Self::Credits(limit as u16),
            (Self::MAPPING, index) => Self::Mapping(index as u16),
            (Self::CONTROL, Self::DISCONNECT) => Self::Disconnect,
            (Self::CONTROL, Self::SHUTDOWN) => Self::Shutdown,
            _ => Self::Unknown(word),
        }
    }

    pub fn emit(self) -> u32 {
        let (kind, value) = match self {
            Self::Data(len) => (Self::DATA, len),
            Self::Credits(limit) => (Self::CREDITS, limit.into()),
            Self::Mapping(index) => (Self::MAPPING, index.into()),
            Self::Disconnect => (Self::CONTROL, Self::DISCONNECT),
            Self::Shutdown => (Self::CONTROL, Self::SHUTDOWN),
            Self::Unknown(word) => return word,
        };
        kind << Self::KIND_SHIFT | value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[rustfmt::skip]
    const GREETING: [u8; 40] = [
        1, 2, 0x01, 0x80, 0, 0, 0, 0x82,
        0, 0, 0x7f, 0, 0, 0, 0x10, 0, 0, 0, 0xab, 0xcd, 0, 0, 0, 2,
        0, 0, 0x7f, 0, 0, 0, 0x20, 0, 0, 0, 0x12, 0x34, 0, 1, 0, 0,
    ];

    #[test]
    fn a_greeting_is_big_endian_whoever_sends_it() {
        let greeting = Greeting {
            order: ByteOrder::Little,
            credits: 384,
            mappings: MappingCount::at_most(512),
            tables: Region { address: 0x7f00_0000_1000, key: 0xabcd, len: 2 },
            buffer: Region { address: 0x7f00_0000_2000, key: 0x1234, len: 65536 },
        };
        assert_eq!(greeting.emit(), GREETING);
        assert_eq!(Greeting::parse(&GREETING), Ok(greeting));
    }

    #[test]
    fn other_greetings_are_refused() {
        assert_eq!(Greeting::parse(&GREETING[..39]), Err(Error::Short));
        assert_eq!(Greeting::parse(&[0; 56]), Err(Error::Version(0)));
    }

    #[test]
    fn a_count_of_mappings_is_rounded_down() {
        let counts = [0, 128, 129, 255, 256, 1000, u32::MAX];
        let rounded = counts.map(|count| MappingCount::at_most(count).get());
        assert_eq!(rounded, [0, 128, 128, 128, 256, 768, 32512]);
    }

    #[test]
    fn a_table_entry_is_in_its_owners_order() {
        let mapping = Mapping { offset: 1, region: Region { address: 2, key: 3, len: 4 } };
        for (order, places) in
            [(ByteOrder::Little, [0, 8, 16, 20]), (ByteOrder::Big, [7, 15, 19, 23])]
        {
            let bytes = mapping.emit(order);
            assert_eq!(places.map(|place| bytes[place]), [1, 2, 3, 4]);
            assert_eq!(Mapping::parse(&bytes, order), Ok(mapping));
        }
    }

    #[test]
    fn messages_have_their_kind_in_the_top_three_bits() {
        for (word, message) in [
            (0x0001_0000, Message::Data(65536)),
            (0x8000_0240, Message::Credits(576)),
            (0xc000_0003, Message::Mapping(3)),
            (0xe000_0000, Message::Disconnect),
            (0xe000_0002, Message::Shutdown),
            (0xe000_0001, Message::Unknown(0xe000_0001)),
        ] {
            assert_eq!((Message::parse(word), message.emit()), (message, word));
        }
        // rdma-core's sum can carry into the seventeenth bit.
        assert_eq!(Message::parse(0x8001_0005), Message::Credits(5));
    }
}
