//! MPA's framing (RFC 5044 section 4): a length, one DDP segment, padding and a CRC32c.

/// Where the segment begins.
pub const SEGMENT_AT: usize = 2;
const CRC_LEN: usize = 4;

/// The longest FPDU that a peer can send.
pub const MAX_LEN: usize = len(u16::MAX as usize);

/// The limits that RFC 5044 sets on a sender's longest segment.
pub const MULPDU: std::ops::RangeInclusive<usize> = 128..=64768;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadCrc;

/// The length of the FPDU around a segment.
pub const fn len(segment_len: usize) -> usize {
    (SEGMENT_AT + segment_len).next_multiple_of(4) + CRC_LEN
}

/// The longest segment whose FPDU fits in `room` bytes.
pub const fn segment_room(room: usize) -> usize {
    (room & !3).saturating_sub(SEGMENT_AT + CRC_LEN)
}

/// Finds the segment in the FPDU that `bytes` begins with. `None` asks for more bytes.
pub fn open(bytes: &[u8]) -> Result<Option<&[u8]>, BadCrc> {
    let Some(&length) = bytes.first_chunk() else { return Ok(None) };
    let segment_len = usize::from(u16::from_be_bytes(length));
    let Some((covered, &crc)) = bytes.get(..len(segment_len)).and_then(<[u8]>::split_last_chunk)
    else {
        return Ok(None);
    };
    if checksum(covered) != crc {
        return Err(BadCrc);
    }
    Ok(Some(&covered[SEGMENT_AT..][..segment_len]))
}

/// Frames the segment that lies at [`SEGMENT_AT`] in `buffer`. Returns the FPDU's length.
pub fn seal(buffer: &mut [u8], segment_len: usize) -> usize {
    let len = len(segment_len);
    let (covered, crc) = buffer[..len].split_at_mut(len - CRC_LEN);
    covered[..SEGMENT_AT].copy_from_slice(&(segment_len as u16).to_be_bytes());
    covered[SEGMENT_AT + segment_len..].fill(0);
    crc.copy_from_slice(&checksum(covered));
    len
}

/// Does the one-time choice of the processor's CRC instructions, which the first FPDU otherwise does.
pub fn prepare() {
    std::hint::black_box(checksum(&[]));
}

fn checksum(bytes: &[u8]) -> [u8; CRC_LEN] {
    crc_fast::crc32_iscsi(bytes).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed(segment: &[u8]) -> Vec<u8> {
        let mut buffer = vec![0xee; len(segment.len())];
        buffer[SEGMENT_AT..][..segment.len()].copy_from_slice(segment);
        assert_eq!(seal(&mut buffer, segment.len()), buffer.len());
        buffer
    }

    #[test]
    fn the_checksum_is_iscsis_in_its_byte_order() {
        assert_eq!(checksum(&[0; 32]), [0xaa, 0x36, 0x91, 0x8a]);
    }

    #[test]
    fn padding_is_zero_and_not_counted() {
        let fpdu = sealed(b"abc");
        assert_eq!(fpdu[..8], *b"\x00\x03abc\x00\x00\x00");
        assert_eq!(open(&fpdu), Ok(Some(&b"abc"[..])));
        assert!((0..fpdu.len()).all(|len| open(&fpdu[..len]) == Ok(None)));
    }

    #[test]
    fn any_changed_byte_is_found() {
        for at in SEGMENT_AT..12 {
            let mut fpdu = sealed(b"abc");
            fpdu[at] ^= 1;
            assert_eq!(open(&fpdu), Err(BadCrc));
        }
    }

    #[test]
    fn room_is_used_to_the_full() {
        for room in 8..100 {
            assert!(len(segment_room(room)) <= room && len(segment_room(room) + 1) > room);
        }
    }
}
