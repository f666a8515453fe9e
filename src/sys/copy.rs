//! Copying payloads, whose cache lines another core has often just had.

use std::ptr;

/// `memcpy` uses a vector loop of its own below about this length.
const LONG: usize = 8192;

/// As `copy_from_slice`.
#[inline(always)]
pub fn slice(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: two slices of that length, of which one is mutable.
    unsafe { payload(from.as_ptr(), to.as_mut_ptr(), from.len()) }
}

/// As [`ptr::copy_nonoverlapping`].
///
/// # Safety
/// As for that.
#[inline(always)]
pub unsafe fn payload(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise. Two words that may overlap cover 8 to 16 bytes.
    unsafe {
        match len {
            8..=16 => {
                ptr::copy_nonoverlapping(from, to, 8);
                ptr::copy_nonoverlapping(from.add(len - 8), to.add(len - 8), 8);
            }
            ..LONG => ptr::copy_nonoverlapping(from, to, len),
            _ => long(from, to, len),
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
use ptr::copy_nonoverlapping as long;

#[cfg(target_arch = "x86_64")]
use x86::long;

/// Before "fast short `rep mov`", the `rep movsb` that `memcpy` uses is slow on such lines.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::ptr;
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    const LINE: usize = 64;
    const AHEAD: usize = 2048;

    pub unsafe fn long(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise, and the processor has been asked for AVX2.
        unsafe {
            if prefers_vectors() {
                by_vectors(from, to, len)
            } else {
                ptr::copy_nonoverlapping(from, to, len)
            }
        }
    }

    /// No once-cell, which a forked child could find half made.
    fn prefers_vectors() -> bool {
        const FAST_SHORT_REP_MOV: u32 = 1 << 4;
        /// One more than the answer, once it is known.
        static KNOWN: AtomicU8 = AtomicU8::new(0);
        if KNOWN.load(Relaxed) == 0 {
            let answer = is_x86_feature_detected!("avx2")
                && __cpuid_count(7, 0).edx & FAST_SHORT_REP_MOV == 0;
            KNOWN.store(1 + u8::from(answer), Relaxed);
        }
        KNOWN.load(Relaxed) == 2
    }

    /// `len` is at least a line.
    #[target_feature(enable = "avx2")]
    unsafe fn by_vectors(from: *const u8, to: *mut u8, len: usize) {
        let head = to.addr().wrapping_neg() % LINE;
        let end = len - (len - head) % LINE;
        // SAFETY: every access lies within `len`, and each store in the loop is aligned. A prefetch
        // accesses no memory.
        unsafe {
            ptr::copy_nonoverlapping(from, to, head);
            for at in (head..end).step_by(LINE) {
                _mm_prefetch::<_MM_HINT_T1>(from.add((at + AHEAD).min(end)).cast());
                let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
                let halves = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
                // Volatile, or the compiler would make a `memcpy` of the loop.
                to.write_volatile(halves[0]);
                to.add(1).write_volatile(halves[1]);
            }
            ptr::copy_nonoverlapping(from.add(end), to.add(end), len - end);
        }
    }

    #[test]
    fn a_vector_copy_is_exact_at_every_alignment() {
        let source: Vec<u8> = (0..1000_u32).map(|index| (index % 251 + 1) as u8).collect();
        let copy = if is_x86_feature_detected!("avx2") { by_vectors } else { long };
        for (offset, len) in
            (0..LINE).flat_map(|offset| [64, 127, 640, 701].map(|len| (offset, len)))
        {
            let mut target = vec![0; 800];
            // SAFETY: both ranges lie within their vectors.
            unsafe { copy(source[3..].as_ptr(), target[offset..].as_mut_ptr(), len) };
            let rest = vec![0; 800 - offset - len];
            assert_eq!(target, [&vec![0; offset], &source[3..][..len], &rest].concat());
        }
    }
}
