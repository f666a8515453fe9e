//! The built-in devices.
