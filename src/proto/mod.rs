//! Protocol state machines. They own no socket and read no clock: the caller brings both.

#![forbid(unsafe_code)]

pub mod ib_cm;
pub mod timing;
pub mod work;
