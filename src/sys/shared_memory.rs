//! Memory that two processes share, through a sealed memfd.

use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::fork::Epoch;
use super::{Errno, Fd, Result};

/// A mapping that no peer can shrink, so that no access to it can fault. A forked child lacks it.
pub struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
    epoch: Epoch,
}

// SAFETY: it is only an address range; users synchronise what they do with it.
unsafe impl Send for SharedMemory {}

impl SharedMemory {
    /// Makes `len` zero bytes, and the descriptor with which a peer can map them.
    pub fn create(len: usize) -> Result<(Self, Fd)> {
        let fd = Fd::open(|| {
            fs::memfd_create("wirecm", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        })?;
        fs::ftruncate(&fd, len as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&fd, len)?, fd))
    }

    /// Maps what a peer has sent, if it is sealed ordinary memory of the right size.
    pub fn map(fd: impl AsFd, len: usize) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK);
        // Huge pages can run out at the moment of a fault.
        let ordinary = fs::fstatfs(&fd)?.f_type == libc::TMPFS_MAGIC;
        if !sealed || !ordinary || fs::fstat(&fd)?.st_size as u64 != len as u64 {
            return Err(Errno::PROTO);
        }
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, fd, 0) }?;
        let memory = Self {
            start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?,
            len,
            epoch: Epoch::current(),
        };
        // SAFETY: this changes no memory of this process.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(memory)
    }

    /// Aligned to a page.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            // SAFETY: the range is this mapping, and nothing borrowed from it outlives it.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
