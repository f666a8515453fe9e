//! The program's memory. Every access to it by a built-in device is in this file.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use rustix::mm::{self, Advice, MsyncFlags};

use crate::proto::work::Atomic;
use crate::sys::{Errno, Result, copy, last_errno};

/// Bytes on their way into the program's memory.
pub(super) trait Source: Copy {
    fn len(self) -> usize;

    fn store(self, part: Range<usize>, into: Span);

    /// Stores all of it, as [`Span::write_in_order`] does.
    fn store_in_order(self, into: Span);
}

impl Source for &[u8] {
    #[inline(always)]
    fn len(self) -> usize {
        <[u8]>::len(self)
    }

    #[inline(always)]
    fn store(self, part: Range<usize>, into: Span) {
        into.write(&self[part]);
    }

    #[inline(always)]
    fn store_in_order(self, into: Span) {
        into.write_in_order(self);
    }
}

/// A range of memory that the program has handed to the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    addr: usize,
    len: usize,
    writable: bool,
}

impl Span {
    /// Checks that the range is mapped with the needed rights, and faults it in, as pinning would.
    ///
    /// # Safety
    ///
    /// It must stay so for as long as it is registered, and the program must accept that it is
    /// read, and if `writable` written, at any time. That is the contract of `ibv_reg_mr`.
    pub unsafe fn claim(addr: usize, len: usize, writable: bool) -> Result<Self> {
        let page = rustix::param::page_size();
        let end = addr.checked_add(len).and_then(|end| end.checked_next_multiple_of(page));
        let start = addr - addr % page;
        // As in the kernel, an empty range is refused only if it touches no page.
        let end = end.filter(|&end| end != start).ok_or(Errno::INVAL)?;
        let pages = ptr::with_exposed_provenance_mut(start);
        let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        // SAFETY: these calls change the contents of no memory.
        let checked = unsafe {
            match mm::madvise(pages, end - start, advice) {
                // Before Linux 5.14 only the presence of a mapping can be checked.
                Err(Errno::INVAL) if mm::madvise(pages, 0, advice).is_err() => {
                    mm::msync(pages, end - start, MsyncFlags::ASYNC)
                }
                result => result,
            }
        };
        checked.map(|()| Self { addr, len, writable }).map_err(|_| Errno::FAULT)
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn slice(self, offset: u64, len: u64) -> Option<Self> {
        (offset.checked_add(len)? <= self.len as u64).then(|| Self {
            addr: self.addr + offset as usize,
            len: len as usize,
            ..self
        })
    }

    #[inline(always)]
    pub(super) fn read(self, into: &mut [u8]) {
        assert_eq!(self.len, into.len());
        // SAFETY: `claim` vouches for the source, and `into` is the library's own memory.
        unsafe { copy::payload(self.pointer(0), into.as_mut_ptr(), self.len) }
    }

    #[inline(always)]
    pub(super) fn write(self, from: &[u8]) {
        assert!(self.len == from.len() && (self.writable || self.len == 0));
        // SAFETY: `claim` vouches for the destination, and `from` is the library's own memory.
        unsafe { copy::payload(from.as_ptr(), self.pointer(0), self.len) }
    }

    /// Writes so that a thread that spins on the last byte, or on the last aligned word, sees that
    /// word whole and everything before it.
    #[inline]
    pub(super) fn write_in_order(self, from: &[u8]) {
        assert!(self.len == from.len() && (self.writable || self.len == 0));
        let fits = |&size: &usize| size <= self.len && (self.addr + self.len).is_multiple_of(size);
        let Some(size) = [8, 4, 2, 1].into_iter().find(fits) else { return };
        let (body, tail) = from.split_at(self.len - size);
        Self { len: body.len(), ..self }.write(body);
        let (at, order) = (self.pointer(body.len()), Ordering::Release);
        // SAFETY: `at` is writable for `size` bytes, and aligned to that size.
        unsafe {
            match *tail {
                [a] => AtomicU8::from_ptr(at).store(a, order),
                [a, b] => AtomicU16::from_ptr(at.cast()).store(u16::from_ne_bytes([a, b]), order),
                [a, b, c, d] => {
                    AtomicU32::from_ptr(at.cast()).store(u32::from_ne_bytes([a, b, c, d]), order)
                }
                _ => AtomicU64::from_ptr(at.cast())
                    .store(tail.as_ptr().cast::<u64>().read_unaligned(), order),
            }
        }
    }

    pub(super) fn address(self) -> u64 {
        self.addr as u64
    }

    /// Fills the span from address `from` of another process, and then reads its word at `seal`.
    pub(super) fn pull(self, pid: i32, from: u64, seal: u64) -> Result<u64> {
        assert!(self.writable || self.len == 0);
        let mut word = 0u64;
        let vector = |base: *mut u8, iov_len| libc::iovec { iov_base: base.cast(), iov_len };
        let foreign = |addr: u64, len| vector(ptr::without_provenance_mut(addr as usize), len);
        let local = [vector(self.pointer(0), self.len), vector((&raw mut word).cast(), 8)];
        let remote = [foreign(from, self.len), foreign(seal, 8)];
        // SAFETY: `claim` vouches for the destination, and the kernel checks the source.
        match unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) } {
            -1 => Err(last_errno()),
            copied if copied as usize == self.len + 8 => Ok(word),
            _ => Err(Errno::FAULT),
        }
    }

    /// Returns the former value, or `None` unless the span is one aligned, writable word.
    pub(super) fn apply(self, op: Atomic) -> Option<u64> {
        if self.len != 8 || !self.addr.is_multiple_of(8) || !self.writable {
            return None;
        }
        // SAFETY: just checked.
        let word = unsafe { AtomicU64::from_ptr(self.pointer(0).cast()) };
        Some(match op {
            Atomic::FetchAdd(add) => word.fetch_add(add, Ordering::SeqCst),
            Atomic::CompareSwap { compare, swap } => word
                .compare_exchange(compare, swap, Ordering::SeqCst, Ordering::SeqCst)
                .unwrap_or_else(|seen| seen),
        })
    }

    fn pointer(self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.addr + offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ordered_write_is_exact_at_every_alignment() {
        for (offset, len) in (0..9).flat_map(|offset| (0..20).map(move |len| (offset, len))) {
            let mut memory = [0u8; 32];
            // SAFETY: the array outlives the span.
            let span =
                unsafe { Span::claim(memory.as_mut_ptr().expose_provenance(), 32, true) }.unwrap();
            let data = Vec::from_iter(1..=len as u8);
            span.slice(offset as u64, len as u64).unwrap().write_in_order(&data);
            assert_eq!(
                memory[..],
                [&vec![0; offset][..], &data, &vec![0; 32 - offset - len]].concat()
            );
        }
    }

    #[test]
    fn memory_that_cannot_be_used_is_refused() {
        static CONSTANT: [u8; 4] = [1; 4];
        let constant = CONSTANT.as_ptr().expose_provenance();
        // SAFETY: no span is used.
        let claim =
            |addr, len, writable| unsafe { Span::claim(addr, len, writable) }.map(Span::len);
        assert_eq!(claim(constant, 4, false), Ok(4));
        assert_eq!(claim(constant, 4, true), Err(Errno::FAULT));
        assert_eq!(claim(0, 4, false), Err(Errno::FAULT));
        assert_eq!(claim(constant, usize::MAX, false), Err(Errno::INVAL));
    }

    #[test]
    fn a_slice_that_wraps_is_out_of_bounds() {
        let span = Span { addr: 4096, len: 64, writable: false };
        assert!(span.slice(8, u64::MAX).is_none() && span.slice(64, 1).is_none());
        assert!(span.slice(64, 0).is_some());
    }
}
