//! The built-in devices.

pub mod directory;
pub mod event_queue;
pub mod link;
pub mod port;
pub mod progress;
pub mod reactor;
pub mod verbs;
