//! The capture file, which any number of processes append to, each block in one write.
//!
//! A packet between two of them must appear once. Its sender writes it before sending it, and each
//! process follows the file, so the receiver can see that it is there already.

use std::mem;
use std::path::Path;
use std::time::SystemTime;

use rustc_hash::FxHashSet;
use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags};
use rustix::io::{pread, pwrite, write};

use crate::sys::{Errno, Fd, Result};
use crate::wire::pcapng::{self, Direction, Medium};

/// At least this many of the packets last sent are remembered.
const REMEMBERED: usize = 1 << 16;

pub struct File {
    fd: Fd,
    /// Where the first block that has not been read begins.
    followed: u64,
    /// The ids of sent packets: the newer, and the older.
    sent: [FxHashSet<u64>; 2],
    broken: bool,
}

impl File {
    /// Begins a capture, or joins one. Anything else at that path is left alone, and is `EEXIST`.
    pub fn open(path: &Path) -> Result<Self> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let fd = Fd::open(|| fs::open(path, flags, Mode::from_raw_mode(0o666)))?;
        if FileType::from_raw_mode(fs::fstat(&fd)?.st_mode) != FileType::RegularFile {
            return Err(Errno::EXIST);
        }
        // The lock tells `wirecm run` that the file is in use. It holds its own only to empty it.
        fs::flock(&fd, FlockOperation::LockShared)?;
        let preamble = pcapng::preamble();
        let mut found = vec![0; preamble.len()];
        let len = pread(&fd, &mut found[..], 0)?;
        if !preamble.starts_with(&found[..len]) {
            return Err(Errno::EXIST);
        }
        // Processes that start together write the same bytes to the same place.
        if len < preamble.len() && pwrite(&fd, &preamble, 0)? < preamble.len() {
            return Err(Errno::NOSPC);
        }
        fs::fcntl_setfl(&fd, OFlags::APPEND)?;
        let followed = preamble.len() as u64;
        let mut file = Self { fd, followed, sent: Default::default(), broken: false };
        file.follow();
        Ok(file)
    }

    pub fn append(&mut self, medium: Medium, direction: Direction, id: u64, packet: &[u8]) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let block = pcapng::packet(medium, direction, id, time, packet);
        if self.broken {
            return;
        }
        let written = write(&self.fd, &block);
        if written != Ok(block.len()) {
            log::error!("the capture ends here: {}", written.err().unwrap_or(Errno::NOSPC));
            self.broken = true;
        }
    }

    /// Whether the sender of this packet has written it.
    pub fn has_sent(&mut self, id: u64) -> bool {
        self.follow();
        self.sent.iter().any(|ids| ids.contains(&id))
    }

    fn follow(&mut self) {
        while let Some(len) = self.read(self.followed).and_then(pcapng::packet_len)
            && let Some(tail) = self.read(self.followed + (len - pcapng::TAIL_LEN) as u64)
        {
            self.followed += len as u64;
            self.sent[0].extend(pcapng::id_if_sent(tail));
            if self.sent[0].len() == REMEMBERED {
                self.sent[1] = mem::take(&mut self.sent[0]);
            }
        }
    }

    fn read<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (pread(&self.fd, &mut bytes, offset) == Ok(N)).then_some(bytes)
    }
}
