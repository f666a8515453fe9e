//! The built-in devices.

pub mod directory;
pub mod event_queue;
pub mod port;
pub mod reactor;
pub mod verbs;
