//! What every MAD starts with (InfiniBand volume 1, section 13.4.2).

use super::layout::{Bits, layout};

layout! {
    Header {
        base_version: u8 = Bits(0, 0, 8),
        class: u8 = Bits(1, 0, 8),
        class_version: u8 = Bits(2, 0, 8),
        method: u8 = Bits(3, 0, 8),
        transaction: u64 = Bits(8, 0, 64),
        attribute: u16 = Bits(16, 0, 16),
        modifier: u32 = Bits(20, 0, 32),
    }
}
