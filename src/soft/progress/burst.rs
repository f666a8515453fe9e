//! Holding back the later posts of a burst, so that the network takes them in one system call.
//!
//! The program's next call of any other kind sends them. Posts are held only while the program
//! polls, so if it makes no such call the progress thread's next look does.

#![forbid(unsafe_code)]

use crate::soft::verbs::QpKey;

/// This many posts in a row leave at once, since a short burst is usually waited for.
const PROMPT: u32 = 3;
const MOST_POSTS: u32 = 32;
const MOST_BYTES: u64 = 192 << 10;

#[derive(Default)]
pub struct Burst {
    posts: u32,
    held: Option<Held>,
}

struct Held {
    qp: QpKey,
    posts: u32,
    bytes: u64,
}

impl Burst {
    /// Notes a post of `bytes`. Returns the QPs that must send now, in order.
    pub fn add(&mut self, qp: QpKey, bytes: u64) -> [Option<QpKey>; 2] {
        self.posts = self.posts.saturating_add(1);
        let earlier = self.held.take_if(|held| held.qp != qp).map(|held| held.qp);
        let held = self.held.get_or_insert(Held { qp, posts: 0, bytes: 0 });
        (held.posts, held.bytes) = (held.posts + 1, held.bytes + bytes);
        let due = self.posts <= PROMPT || held.posts >= MOST_POSTS || held.bytes >= MOST_BYTES;
        [earlier, self.held.take_if(|_| due).map(|held| held.qp)]
    }

    /// Ends the burst. Returns the QP that must send now.
    #[inline]
    pub fn end(&mut self) -> Option<QpKey> {
        if self.posts == 0 {
            return None;
        }
        self.posts = 0;
        self.held.take().map(|held| held.qp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_later_posts_wait_and_only_for_more_of_their_own_qp() {
        let mut keys = slotmap::SlotMap::<QpKey, ()>::with_key();
        let (one, other, mut burst) = (keys.insert(()), keys.insert(()), Burst::default());
        for _ in 0..PROMPT {
            assert_eq!(burst.add(one, 8), [None, Some(one)]);
        }
        assert_eq!(burst.add(one, 8), [None, None]);
        assert_eq!(burst.add(other, 8), [Some(one), None]);
        assert_eq!(burst.add(other, MOST_BYTES), [None, Some(other)]);
        assert_eq!(burst.add(one, 8), [None, None]);
        assert_eq!(burst.end(), Some(one));
        assert_eq!(burst.add(one, 8), [None, Some(one)]);
    }
}
