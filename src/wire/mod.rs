//! Packet formats. Lengths are checked once, on the way in; nothing here does I/O.

#![forbid(unsafe_code)]

mod gid;
pub mod iwarp;
pub mod mad;
pub mod pcapng;
pub mod roce;
pub mod rsocket;

pub use gid::Gid;
