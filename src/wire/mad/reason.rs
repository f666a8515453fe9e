//! Why a REJ was sent (InfiniBand volume 1, section 12.6.7.2).

pub const NO_RESOURCES: u16 = 3;
pub const TIMEOUT: u16 = 4;
pub const NO_LISTENER: u16 = 8;
pub const INVALID_TRANSPORT: u16 = 9;
pub const STALE_CONNECTION: u16 = 10;
pub const INVALID_GID: u16 = 12;
pub const INVALID_MTU: u16 = 26;
pub const CONSUMER: u16 = 28;
pub const VENDOR_OPTION: u16 = 35;

/// The reason in words, for logs.
pub fn describe(reason: u16) -> &'static str {
    match reason {
        1 => "no QP available",
        NO_RESOURCES => "no resources",
        TIMEOUT => "the peer stopped waiting",
        5 => "unsupported request",
        6 | 7 => "unknown communication id",
        NO_LISTENER => "no listener",
        INVALID_TRANSPORT => "wrong transport type",
        STALE_CONNECTION => "stale connection",
        INVALID_GID => "wrong GID",
        13..=17 | 32 => "unacceptable primary path",
        18..=23 | 33 => "unacceptable alternate path",
        24 | 25 => "redirected",
        INVALID_MTU => "unacceptable MTU",
        27 => "too few responder resources",
        CONSUMER => "rejected by the program",
        29 => "unacceptable RNR retry count",
        30 => "duplicate communication id",
        31 => "unsupported class version",
        VENDOR_OPTION => "vendor option not supported",
        _ => "unknown reason",
    }
}
