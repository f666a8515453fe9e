//! Events that wait for the program, counted by a descriptor.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};

use crate::sys::{Counter, Result};

/// The descriptor counts the queue. A reader takes one from the count, with no lock held, and then
/// pops; it finds nothing if the event was withdrawn in between, and waits again.
pub struct EventQueue<T> {
    counter: Counter,
    events: VecDeque<T>,
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self> {
        Counter::new().map(Self::on)
    }

    pub fn on(counter: Counter) -> Self {
        Self { counter, events: VecDeque::new() }
    }

    pub fn fd(&self) -> RawFd {
        self.counter.as_raw_fd()
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// Whether a reader would have to wait now.
    pub fn would_block(&self) -> bool {
        self.is_empty() && self.counter.blocks()
    }

    pub fn push(&mut self, event: T) {
        self.events.push_back(event);
        self.counter.add();
    }

    /// Takes the oldest event, for a caller who has read the descriptor.
    pub fn pop(&mut self) -> Option<T> {
        self.events.pop_front()
    }

    /// Takes out the events that `unwanted` picks, with their share of the count.
    pub fn withdraw(&mut self, mut unwanted: impl FnMut(&T) -> bool) -> VecDeque<T> {
        if !self.events.iter().any(&mut unwanted) {
            return VecDeque::new();
        }
        let withdrawn;
        (withdrawn, self.events) = self.events.drain(..).partition::<VecDeque<T>, _>(unwanted);
        for _ in &withdrawn {
            self.counter.try_take();
        }
        withdrawn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_follows_the_queue() {
        let mut queue = EventQueue::new().unwrap();
        (1..=4).for_each(|number| queue.push(number));
        assert_eq!(queue.withdraw(|number| number % 2 == 0), [2, 4]);
        let left = std::iter::from_fn(|| queue.counter.try_take().then(|| queue.pop()));
        assert_eq!(left.collect::<Vec<_>>(), [Some(1), Some(3)]);
    }
}
