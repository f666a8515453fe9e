//! An event channel: a queue, and the descriptor that counts it.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};

use crate::sys::{Counter, Result};

/// Each item has one token in the counter, or with a reader that has just taken it from there.
///
/// The exception saves both system calls: an item that comes while a thread is watching the queue
/// is left for that thread, with no token.
pub struct Channel<T> {
    counter: Counter,
    queue: BTreeMap<u64, T>,
    next_place: u64,
    watchers: usize,
    /// Items without tokens. Never more than `watchers`.
    silent: usize,
    /// Tokens that readers hold for items that have been withdrawn.
    void: usize,
    /// How many ids are on the channel.
    pub ids: usize,
}

impl<T> Channel<T> {
    pub fn new() -> Result<Self> {
        let (counter, queue) = (Counter::new()?, BTreeMap::new());
        Ok(Self { counter, queue, next_place: 0, watchers: 0, silent: 0, void: 0, ids: 0 })
    }

    pub fn fd(&self) -> RawFd {
        self.counter.as_raw_fd()
    }

    /// Whether the program wants to wait for events.
    pub fn blocks(&self) -> bool {
        self.counter.blocks()
    }

    /// Returns the item's place.
    pub fn push(&mut self, item: T) -> u64 {
        self.next_place += 1;
        self.queue.insert(self.next_place, item);
        if self.silent < self.watchers {
            self.silent += 1;
        } else {
            self.counter.add();
        }
        self.next_place
    }

    pub fn get(&self, place: u64) -> Option<&T> {
        self.queue.get(&place)
    }

    pub fn withdraw(&mut self, place: u64) -> Option<T> {
        let item = self.queue.remove(&place)?;
        if !self.take_token() {
            self.void += 1;
        }
        Some(item)
    }

    /// Takes the oldest item, unless readers are on their way to all that there are.
    pub fn pop(&mut self) -> Option<T> {
        if self.queue.is_empty() || !self.take_token() {
            return None;
        }
        self.queue.pop_first().map(|(_, item)| item)
    }

    /// Takes the oldest item, for a token that was read from the descriptor.
    pub fn redeem(&mut self) -> Option<T> {
        if self.void > 0 {
            self.void -= 1;
            return None;
        }
        self.queue.pop_first().map(|(_, item)| item)
    }

    /// The calling thread will keep calling [`Self::pop`] until [`Self::unwatch`].
    pub fn watch(&mut self) {
        self.watchers += 1;
    }

    pub fn unwatch(&mut self) {
        self.watchers = self.watchers.saturating_sub(1);
        if self.silent > self.watchers {
            self.silent -= 1;
            self.counter.add();
        }
    }

    fn take_token(&mut self) -> bool {
        let silent = self.silent > 0;
        self.silent -= usize::from(silent);
        silent || self.counter.try_take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads every token, as the program's threads might.
    fn read_tokens(channel: &Channel<char>) -> usize {
        std::iter::from_fn(|| channel.counter.try_take().then_some(())).count()
    }

    #[test]
    fn a_withdrawn_item_takes_its_token_along() {
        let mut channel = Channel::new().unwrap();
        let places = ['a', 'b', 'c'].map(|item| channel.push(item));
        assert_eq!(channel.withdraw(places[1]), Some('b'));
        assert_eq!(read_tokens(&channel), 2);
        assert_eq!([channel.redeem(), channel.redeem()], [Some('a'), Some('c')]);
    }

    #[test]
    fn a_token_read_before_the_withdrawal_buys_nothing() {
        let mut channel = Channel::new().unwrap();
        let place = channel.push('a');
        assert_eq!(read_tokens(&channel), 1);
        channel.withdraw(place);
        channel.push('b');
        assert_eq!((channel.redeem(), channel.pop()), (None, Some('b')));
        assert_eq!(read_tokens(&channel), 0);
    }

    #[test]
    fn what_a_watcher_leaves_gets_a_token() {
        let mut channel = Channel::new().unwrap();
        channel.watch();
        channel.push('a');
        assert_eq!((read_tokens(&channel), channel.pop()), (0, Some('a')));
        channel.push('b');
        channel.push('c');
        channel.unwatch();
        assert_eq!(read_tokens(&channel), 2);
    }
}
