//! Declares a record once, as a table of bit positions, and derives both directions from it.

use crate::wire::Gid;

/// Where a value of type `T` lies. Positions are constants within a buffer of fixed size.
pub(super) trait Place<T> {
    fn get(&self, bytes: &[u8]) -> T;
    fn put(&self, bytes: &mut [u8], value: &T);
}

/// A big-endian number: its first byte, its first bit counted from the top, and its width in bits.
pub(super) struct Bits(pub usize, pub usize, pub usize);

impl Bits {
    /// The bytes that the field touches, and how many bits of the last come after it.
    #[inline]
    fn span(&self) -> (std::ops::Range<usize>, usize) {
        let Self(byte, bit, width) = *self;
        let len = (bit + width).div_ceil(8);
        (byte..byte + len, len * 8 - bit - width)
    }

    #[inline]
    fn mask(&self) -> u64 {
        u64::MAX >> (64 - self.2)
    }

    #[inline(always)]
    fn read(&self, bytes: &[u8]) -> u64 {
        let (span, after) = self.span();
        bytes[span].iter().fold(0, |all, &byte| all << 8 | u64::from(byte)) >> after & self.mask()
    }

    #[inline(always)]
    fn write(&self, bytes: &mut [u8], value: u64) {
        let (span, after) = self.span();
        let shifted = ((value & self.mask()) << after).to_le_bytes();
        for (byte, bits) in bytes[span].iter_mut().rev().zip(shifted) {
            *byte |= bits;
        }
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Place<$number> for Bits {
            #[inline(always)]
            fn get(&self, bytes: &[u8]) -> $number {
                self.read(bytes) as $number
            }

            #[inline(always)]
            fn put(&self, bytes: &mut [u8], value: &$number) {
                self.write(bytes, u64::from(*value));
            }
        }
    )*};
}
numbers!(u8, u16, u32, u64);

/// One bit: its byte, and its position counted from the top.
pub(super) struct Flag(pub usize, pub usize);

impl Place<bool> for Flag {
    fn get(&self, bytes: &[u8]) -> bool {
        bytes[self.0] & 0x80 >> self.1 != 0
    }

    fn put(&self, bytes: &mut [u8], value: &bool) {
        bytes[self.0] |= u8::from(*value) << (7 - self.1);
    }
}

/// Whole bytes, from this one on.
pub(super) struct Bytes(pub usize);

impl<const N: usize> Place<[u8; N]> for Bytes {
    #[inline]
    fn get(&self, bytes: &[u8]) -> [u8; N] {
        let mut value = [0; N];
        value.copy_from_slice(&bytes[self.0..][..N]);
        value
    }

    #[inline]
    fn put(&self, bytes: &mut [u8], value: &[u8; N]) {
        bytes[self.0..][..N].copy_from_slice(value);
    }
}

impl Place<Gid> for Bytes {
    fn get(&self, bytes: &[u8]) -> Gid {
        Gid(self.get(bytes))
    }

    fn put(&self, bytes: &mut [u8], value: &Gid) {
        self.put(bytes, &value.0);
    }
}

/// A 24-bit number that was fitted into three spare bytes, the most significant first.
pub(super) struct Scattered(pub [usize; 3]);

impl Place<u32> for Scattered {
    fn get(&self, bytes: &[u8]) -> u32 {
        self.0.iter().fold(0, |all, &at| all << 8 | u32::from(bytes[at]))
    }

    fn put(&self, bytes: &mut [u8], value: &u32) {
        for (&at, &byte) in self.0.iter().zip(&value.to_be_bytes()[1..]) {
            bytes[at] = byte;
        }
    }
}

/// Declares a struct with `read` and `write`. `write` needs zeroed bytes; `Default` is all zeros.
macro_rules! layout {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = $place:expr,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $name {
            pub(super) fn read(bytes: &[u8]) -> Self {
                Self { $($field: super::layout::Place::<$type>::get(&$place, bytes),)* }
            }

            pub(super) fn write(&self, bytes: &mut [u8]) {
                $(super::layout::Place::<$type>::put(&$place, bytes, &self.$field);)*
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::read(&[0; super::SIZE])
            }
        }
    };
}
pub(super) use layout;
