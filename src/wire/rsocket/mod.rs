//! What rsockets say to each other, as rdma-core's library defines it.

pub mod datagram;
pub mod stream;

/// Why the bytes are not a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Short,
    Tag,
    Version(u8),
    Length(u8),
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Error> {
    let (first, rest) = bytes.split_first_chunk().ok_or(Error::Short)?;
    *bytes = rest;
    Ok(*first)
}
