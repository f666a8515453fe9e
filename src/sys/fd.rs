//! Descriptors that the program never sees.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use super::Result;
use super::fork::{Epoch, internal_descriptors};

/// An internal descriptor. A forked child closes it at once, so that it keeps no port or peer of
/// its parent's alive; dropping one is not a cancellation point.
#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    epoch: Epoch,
}

impl Fd {
    /// Takes what `open` returns. It must set close-on-exec, must not block, and must not drop an `Fd`.
    pub fn open<F: Into<OwnedFd>>(open: impl FnOnce() -> Result<F>) -> Result<Self> {
        let mut descriptors = internal_descriptors();
        let raw = open()?.into().into_raw_fd();
        descriptors.insert(raw);
        Ok(Self { raw, epoch: Epoch::current() })
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until dropped; a child uses no state of an earlier epoch.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl AsRawFd for Fd {
    fn as_raw_fd(&self) -> RawFd {
        self.raw
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            let mut descriptors = internal_descriptors();
            descriptors.remove(&self.raw);
            // SAFETY: this is its only owner.
            unsafe { rustix::io::close(self.raw) };
        }
    }
}
