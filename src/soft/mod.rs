//! The built-in devices.

pub mod directory;
pub mod port;
pub mod reactor;
