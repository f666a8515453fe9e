//! The built-in devices.

pub mod backend;
pub mod directory;
pub mod event_queue;
pub mod link;
pub mod manager;
pub mod port;
pub mod progress;
pub mod reactor;
pub mod route;
pub mod verbs;
