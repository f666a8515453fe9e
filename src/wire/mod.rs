//! Packet formats. Lengths are checked once, on the way in; nothing here does I/O.

#![forbid(unsafe_code)]

mod gid;

pub use gid::Gid;
