//! The administrator's defaults, each a number in a file of its own.

#![forbid(unsafe_code)]

use std::path::Path;
use std::time::Duration;

use crate::sys::fork::PerProcess;
use crate::wire::rsocket::stream::MappingCount;

const FOLDER: &str = "/etc/rdma/rsocket";
const TCP_KEEPALIVE_TIME: &str = "/proc/sys/net/ipv4/tcp_keepalive_time";

pub struct Config {
    pub sizes: Sizes,
    /// How long a call looks for what it wants before it sleeps.
    pub polling_time: Duration,
}

/// What a socket asks for. Its device may have less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    pub receive_buffer: u32,
    pub send_buffer: u32,
    pub send_queue: u16,
    pub receive_queue: u16,
    pub inline: u16,
    pub mappings: MappingCount,
}

impl Sizes {
    const LARGEST_BUFFER: u32 = 1 << 30;

    pub fn receive_buffer(asked: u32) -> u32 {
        asked.clamp(2, Self::LARGEST_BUFFER) & !1
    }

    pub fn send_buffer(asked: u32) -> u32 {
        if asked < 2048 { 4096 } else { asked.min(Self::LARGEST_BUFFER) }
    }

    /// Credits count modulo 2^16.
    pub fn count(asked: u32) -> u16 {
        asked.min(0xfffe) as u16
    }
}

pub fn get() -> &'static Config {
    static CONFIG: PerProcess<Config> = PerProcess::new();
    CONFIG.get_or_init(|| Config::read(|name| number(&Path::new(FOLDER).join(name))))
}

/// The seconds between keep-alives, unless the program chooses.
pub fn keepalive_time() -> u32 {
    number(Path::new(TCP_KEEPALIVE_TIME)).filter(|&seconds| seconds > 0).unwrap_or(7200)
}

fn number(file: &Path) -> Option<u32> {
    let text = std::fs::read_to_string(file).ok()?;
    let number = text.split_whitespace().next().and_then(|word| word.parse().ok());
    if number.is_none() {
        log::warn!("{} is ignored: it does not begin with a number", file.display());
    }
    number
}

impl Config {
    fn read(file: impl Fn(&str) -> Option<u32>) -> Self {
        let value = |name, default| file(name).unwrap_or(default);
        Self {
            sizes: Sizes {
                receive_buffer: Sizes::receive_buffer(value("mem_default", 128 * 1024)),
                send_buffer: Sizes::send_buffer(value("wmem_default", 128 * 1024)),
                send_queue: Sizes::count(value("sqsize_default", 384)),
                receive_queue: Sizes::count(value("rqsize_default", 384)),
                inline: Sizes::count(value("inline_default", 64)),
                mappings: MappingCount::at_most(value("iomap_size", 0)),
            },
            polling_time: Duration::from_micros(value("polling_time", 10).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extreme_values_become_usable_ones() {
        let Sizes { receive_buffer, send_buffer, .. } = Config::read(|_| Some(0)).sizes;
        assert_eq!((receive_buffer, send_buffer), (2, 4096));
        let Sizes { receive_buffer, send_queue, .. } = Config::read(|_| Some(u32::MAX)).sizes;
        assert_eq!((receive_buffer, send_queue), (1 << 30, 0xfffe));
    }
}
