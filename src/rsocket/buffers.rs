//! The program's buffers, and how far a transfer has come in them.

#![forbid(unsafe_code)]

use smallvec::SmallVec;

/// What is to be sent.
pub struct Gather<'a> {
    /// Last first.
    parts: SmallVec<[&'a [u8]; 4]>,
    left: usize,
}

/// Where what is received goes.
pub struct Scatter<'a> {
    /// Last first.
    parts: SmallVec<[&'a mut [u8]; 4]>,
    left: usize,
}

impl<'a> FromIterator<&'a [u8]> for Gather<'a> {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(parts: I) -> Self {
        let mut parts: SmallVec<[_; 4]> = parts.into_iter().collect();
        parts.reverse();
        Self { left: parts.iter().map(|part| part.len()).sum(), parts }
    }
}

impl<'a> FromIterator<&'a mut [u8]> for Scatter<'a> {
    fn from_iter<I: IntoIterator<Item = &'a mut [u8]>>(parts: I) -> Self {
        let mut parts: SmallVec<[_; 4]> = parts.into_iter().collect();
        parts.reverse();
        Self { left: parts.iter().map(|part| part.len()).sum(), parts }
    }
}

impl Gather<'_> {
    pub(super) fn left(&self) -> usize {
        self.left
    }

    /// Copies as much as there is room for.
    pub(super) fn take(&mut self, mut to: &mut [u8]) {
        while !to.is_empty()
            && let Some(part) = self.parts.pop()
        {
            let (now, later) = part.split_at(part.len().min(to.len()));
            let (filled, rest) = to.split_at_mut(now.len());
            filled.copy_from_slice(now);
            (to, self.left) = (rest, self.left - now.len());
            self.parts.extend(Some(later).filter(|later| !later.is_empty()));
        }
    }

    /// What is left, which stays so.
    pub(super) fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.parts.iter().rev().copied()
    }
}

impl Scatter<'_> {
    pub(super) fn left(&self) -> usize {
        self.left
    }

    /// Copies as much as there is room for, and says how much that was.
    pub(super) fn put(&mut self, mut bytes: &[u8]) -> usize {
        let before = self.left;
        while !bytes.is_empty()
            && let Some(part) = self.parts.pop()
        {
            let (now, later) = part.split_at_mut(part.len().min(bytes.len()));
            now.copy_from_slice(&bytes[..now.len()]);
            (bytes, self.left) = (&bytes[now.len()..], self.left - now.len());
            self.parts.extend(Some(later).filter(|later| !later.is_empty()));
        }
        before - self.left
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_cross_the_ends_of_parts() {
        let mut from: Gather = [&b"ab"[..], b"", b"cdefg"].into_iter().collect();
        let (mut first, mut second, mut between) = ([0; 1], [0; 4], [0; 3]);
        let mut to: Scatter = [&mut first[..], &mut [], &mut second].into_iter().collect();
        for fits in [3, 2] {
            from.take(&mut between);
            assert_eq!(to.put(&between), fits);
        }
        assert_eq!((from.left(), to.left()), (1, 0));
        drop(to);
        assert_eq!((&first, &second), (b"a", b"bcde"));
    }
}
