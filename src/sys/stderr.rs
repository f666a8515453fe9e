//! The library's lines on standard error.

use std::fmt::Arguments;

use log::{LevelFilter, Log, Metadata, Record};

use super::fork;

/// Writes one line in one system call, without stdio's lock, which a forked child may find held.
pub fn say(message: Arguments<'_>) {
    let line = format!("wirecm: {message}\n");
    // There is nowhere else to report that standard error is broken.
    let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
}

/// Sends the `log` macros' output to standard error.
pub fn start_logging(level: LevelFilter) {
    // It is already set in a forked child.
    let _ = fork::uninterrupted(|| log::set_logger(&Logger));
    log::set_max_level(level);
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let level = record.level().as_str().to_ascii_lowercase();
        say(format_args!("[{}] {level}: {}", std::process::id(), record.args()));
    }

    fn flush(&self) {}
}
