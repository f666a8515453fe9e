//! The libibverbs ABI, under its C names: values, attribute structs, objects and operation tables.

#![allow(non_camel_case_types)]

mod attributes;
mod constants;
pub mod marshal;
mod objects;
mod operations;
mod work;

pub use attributes::*;
pub use constants::*;
pub use objects::*;
pub use operations::*;
pub use work::*;

pub type ibv_qp_type = u32;

/// The bytes in a packet's payload at one of `IBV_MTU_*`.
pub fn mtu_bytes(mtu: u32) -> u32 {
    128 << mtu.min(IBV_MTU_4096)
}

/// Gives each struct the all-zero value that C code starts from.
macro_rules! zeroed_default {
    ($($name:ty),* $(,)?) => {$(
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: it holds only integers, raw pointers and optional functions.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}
pub(super) use zeroed_default;
