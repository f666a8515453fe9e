//! Turns a fuzzer's bytes into choices. Once they have run out every choice is the first.

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Up to `len` bytes.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap_or_default()
    }

    pub fn u8(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn bool(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn below(&mut self, bound: u8) -> u8 {
        self.u8() % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.u8()) % choices.len()]
    }

    /// Mostly `likely`, so that sequences get far; else a neighbour, or any number at all.
    pub fn near(&mut self, likely: u32) -> u32 {
        match self.below(32) {
            ..28 => likely,
            28 => likely.wrapping_add(self.u8().into()),
            29 => likely.wrapping_sub(self.below(8).into()),
            30 => u32::MAX - u32::from(self.u8()),
            _ => u32::from_le_bytes([(); 4].map(|()| self.u8())),
        }
    }

    /// The same for an address, which may be one that wraps.
    pub fn address(&mut self, likely: u32) -> u64 {
        self.near(likely) as i32 as u64
    }

    /// Now and then changes a few of the bytes.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        while !bytes.is_empty() && self.below(8) == 7 {
            bytes[usize::from(self.u8()) % bytes.len()] = self.u8();
        }
    }
}
