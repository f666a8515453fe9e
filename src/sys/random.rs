//! Unpredictable numbers, for keys, sequence numbers and identifiers.

use rustix::rand::{GetRandomFlags, getrandom};

/// Draws from the kernel a block at a time, so that most numbers cost no system call.
#[derive(Default)]
pub struct Random {
    pool: Vec<u32>,
}

impl Random {
    pub fn next_u32(&mut self) -> u32 {
        loop {
            if let Some(number) = self.pool.pop() {
                return number;
            }
            // Up to 256 bytes come whole, and no signal interrupts them.
            let mut block = [0; 256];
            getrandom(&mut block, GetRandomFlags::empty()).expect("getrandom");
            self.pool.extend(block.as_chunks().0.iter().copied().map(u32::from_ne_bytes));
        }
    }

    /// A number in `0..bound`.
    pub fn below(&mut self, bound: u32) -> u32 {
        ((u64::from(self.next_u32()) * u64::from(bound)) >> 32) as u32
    }
}
