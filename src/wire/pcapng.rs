//! The blocks of a pcapng file that several processes append to (draft-ietf-opsawg-pcapng).

use std::time::Duration;

const SECTION_HEADER: u32 = 0x0A0D_0D0A;
const INTERFACE_DESCRIPTION: u32 = 1;
const ENHANCED_PACKET: u32 = 6;
const BYTE_ORDER_MAGIC: u32 = 0x1A2B_3C4D;
const OPTION_FLAGS: u16 = 2;
const OPTION_PACKET_ID: u16 = 5;

/// What every block begins with: its type and its length.
pub const HEAD_LEN: usize = 8;
/// What our packet blocks end with: the flags, the id, the end of the options, and the length again.
pub const TAIL_LEN: usize = 8 + 12 + 4 + 4;

/// The file's interfaces, by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// A packet begins with an IPv4 or IPv6 header.
    Ip = 0,
    /// A packet begins with a local route header, to which the file adds an ERF header.
    Infiniband = 1,
}

/// `LINKTYPE_RAW` and `LINKTYPE_ERF`. Wireshark 4.0 does not know `LINKTYPE_INFINIBAND`.
const LINK_TYPES: [u32; 2] = [101, 197];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Received = 1,
    Sent = 2,
}

/// The start of the file. It is the same whoever writes it.
pub fn preamble() -> Vec<u8> {
    let (version, unknown_length) = (1_u32.to_le_bytes(), [0xFF; 8]);
    let section =
        block(SECTION_HEADER, &[&BYTE_ORDER_MAGIC.to_le_bytes(), &version, &unknown_length]);
    let interface = |link: u32| block(INTERFACE_DESCRIPTION, &[&link.to_le_bytes(), &[0; 4]]);
    [section, LINK_TYPES.map(interface).concat()].concat()
}

/// `id` is the same wherever this packet is seen. `time` counts from 1970.
pub fn packet(
    medium: Medium,
    direction: Direction,
    id: u64,
    time: Duration,
    bytes: &[u8],
) -> Vec<u8> {
    let bytes = match medium {
        Medium::Ip => bytes,
        Medium::Infiniband => &erf_record(time, bytes),
    };
    let (micros, len) = (time.as_micros() as u64, bytes.len() as u32);
    let fields =
        [medium as u32, (micros >> 32) as u32, micros as u32, len, len].map(u32::to_le_bytes);
    let option = |code: u16, value: &[u8]| {
        [&code.to_le_bytes()[..], &(value.len() as u16).to_le_bytes(), value].concat()
    };
    let flags = option(OPTION_FLAGS, &(direction as u32).to_le_bytes());
    let id = option(OPTION_PACKET_ID, &id.to_le_bytes());
    block(ENHANCED_PACKET, &[fields.as_flattened(), bytes, &flags, &id, &[0; 4]])
}

/// An InfiniBand packet in the Extensible Record Format.
fn erf_record(time: Duration, bytes: &[u8]) -> Vec<u8> {
    const HEADER_LEN: u16 = 16;
    const INFINIBAND: u8 = 21;
    const VARYING_LENGTH: u8 = 1 << 2;
    let fixed_point = ((time.as_nanos() << 32) / 1_000_000_000) as u64;
    let (len, lost) = (bytes.len() as u16, 0);
    let lengths = [HEADER_LEN + len, lost, len].map(u16::to_be_bytes);
    [&fixed_point.to_le_bytes()[..], &[INFINIBAND, VARYING_LENGTH], lengths.as_flattened(), bytes]
        .concat()
}

/// The length of the block that begins so, if it may be one of our packets.
pub fn packet_len(head: [u8; HEAD_LEN]) -> Option<usize> {
    let [a, b, c, d, len @ ..] = head;
    let len = u32::from_le_bytes(len) as usize;
    ([a, b, c, d] == ENHANCED_PACKET.to_le_bytes() && len >= HEAD_LEN + TAIL_LEN).then_some(len)
}

/// The id of the packet whose block ends so, if its sender wrote it.
pub fn id_if_sent(tail: [u8; TAIL_LEN]) -> Option<u64> {
    let id = u64::from_le_bytes(*tail[12..].first_chunk()?);
    (tail[4] == Direction::Sent as u8).then_some(id)
}

fn block(kind: u32, parts: &[&[u8]]) -> Vec<u8> {
    let len = HEAD_LEN + parts.iter().map(|part| part.len().next_multiple_of(4)).sum::<usize>() + 4;
    let mut bytes = Vec::with_capacity(len);
    let len = (len as u32).to_le_bytes();
    for part in [&kind.to_le_bytes()[..], &len].iter().chain(parts).chain([&&len[..]]) {
        bytes.extend_from_slice(part);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packets_length_and_id_can_be_read_back() {
        for (direction, id) in [(Direction::Sent, Some(77)), (Direction::Received, None)] {
            let bytes = packet(Medium::Ip, direction, 77, Duration::ZERO, b"abcde");
            assert_eq!(bytes[28..36], *b"abcde\0\0\0");
            assert_eq!(packet_len(*bytes.first_chunk().unwrap()), Some(bytes.len()));
            assert_eq!(id_if_sent(*bytes.last_chunk().unwrap()), id);
        }
        assert_eq!(packet_len(*preamble().first_chunk().unwrap()), None);
    }
}
