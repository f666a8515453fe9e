//! The storage of a work queue or a completion queue.

#![forbid(unsafe_code)]

use std::ops::Deref;

use crate::backend::verbs::ibv_sge;

/// How deep a lightly used queue gets depends on timing, so its first entry makes room for a few.
const FEWEST_SLOTS: usize = 4;

#[inline(always)]
pub(super) fn total_len(sges: &[ibv_sge]) -> u64 {
    let len = |sge: &ibv_sge| u64::from(sge.length);
    if let [sge] = sges { len(sge) } else { sges.iter().map(len).sum() }
}

/// A scatter list that holds the usual single entry in place, and keeps its room for more.
#[derive(Default)]
pub(super) struct ScatterList {
    single: Option<ibv_sge>,
    several: Vec<ibv_sge>,
}

impl ScatterList {
    #[inline(always)]
    pub fn set(&mut self, sges: &[ibv_sge]) {
        self.single = if let [sge] = *sges { Some(sge) } else { None };
        if self.single.is_none() {
            self.several.clear();
            self.several.extend_from_slice(sges);
        }
    }

    /// Becomes what `other` is, which is left with any entries.
    #[inline(always)]
    pub fn take_from(&mut self, other: &mut Self) {
        self.single = other.single;
        if self.single.is_none() {
            std::mem::swap(&mut self.several, &mut other.several);
        }
    }
}

impl Deref for ScatterList {
    type Target = [ibv_sge];

    #[inline(always)]
    fn deref(&self) -> &[ibv_sge] {
        self.single.as_ref().map_or(&self.several, std::slice::from_ref)
    }
}

/// A queue that reuses its slots in place, so the buffers inside them are allocated once. It grows
/// only as deep as it is used, which makes an idle QP small and a new one cheap.
#[derive(Default)]
pub(super) struct Ring<T> {
    /// Empty, or a power of two long.
    slots: Vec<T>,
    head: usize,
    len: usize,
}

impl<T: Default> Ring<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds a slot at the back. It holds whatever was there before.
    #[inline(always)]
    pub fn push(&mut self) -> &mut T {
        if self.len == self.slots.len() {
            self.grow();
        }
        self.len += 1;
        let last = self.position(self.len - 1);
        &mut self.slots[last]
    }

    /// Removes the front slot, which stays readable until the next push.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<&mut T> {
        self.len = self.len.checked_sub(1)?;
        let front = self.head;
        self.head = self.position(1);
        Some(&mut self.slots[front])
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&T> {
        (index < self.len).then(|| &self.slots[self.position(index)])
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).filter_map(|index| self.get(index))
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for index in 0..std::mem::take(&mut self.len) {
            let (from, to) = (self.position(index), self.position(self.len));
            if keep(&self.slots[from]) {
                self.slots.swap(from, to);
                self.len += 1;
            }
        }
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    #[inline(always)]
    fn position(&self, index: usize) -> usize {
        (self.head + index) & (self.slots.len() - 1)
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.rotate_left(self.head);
        self.head = 0;
        let slots = (self.len * 2).max(FEWEST_SLOTS);
        self.slots.reserve_exact(slots - self.len);
        self.slots.resize_with(slots, T::default);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_survives_growth_from_any_position() {
        let (mut ring, mut popped) = (Ring::default(), Vec::new());
        for number in 0..100 {
            *ring.push() = number;
            if number % 3 == 0 {
                popped.extend(ring.pop().copied());
            }
        }
        popped.extend(std::iter::from_fn(|| ring.pop().copied()));
        assert_eq!(popped, Vec::from_iter(0..100));
    }

    #[test]
    fn the_first_entry_makes_room_for_a_send_and_a_receive_each_way() {
        let mut ring = Ring::<u32>::default();
        assert_eq!(ring.slots.capacity(), 0);
        for _ in 0..4 {
            ring.push();
            assert_eq!(ring.slots.len(), 4);
        }
    }

    #[test]
    fn what_is_retained_keeps_its_order_across_the_wrap() {
        let mut ring = Ring::default();
        (0..8).for_each(|number| *ring.push() = number);
        (0..5).for_each(|_| _ = ring.pop());
        (8..12).for_each(|number| *ring.push() = number);
        ring.retain(|number| number % 3 != 0);
        assert!(ring.iter().eq(&[5, 7, 8, 10, 11]));
    }
}
