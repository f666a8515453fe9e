//! Large payloads that stay where they are, for the reader to copy with `process_vm_readv`.
//!
//! That is one copy in place of two. It is tried only between processes of one user, and if it
//! fails for any reason the connection goes back and sends the bytes through the ring.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromBytes, IntoBytes};

use super::gauge::Trials;
use super::medium::MAX_PAYLOAD;
use super::record::{INLINE_LEN, Record, flag};
use super::ring::Writer;
use crate::soft::verbs::{Borrowed, Lent};
use crate::sys::{Errno, Fd, unix};

/// Less than this is quicker through the ring.
pub const SMALLEST: u32 = 24 * 1024;
/// Bounds the time for which one record occupies the reader.
pub const LARGEST: u32 = 512 * 1024;
/// The end of a message always goes through the ring, to be written last and in order.
pub const TAIL: u32 = INLINE_LEN as u32;

/// The process at the far end of a socket, or without one this process, if it is our own user's.
///
/// Another user could have us read, with our rights, from a process that it may not read itself.
pub fn partner(socket: Option<&Fd>) -> Option<i32> {
    let Some(socket) = socket else { return Some(std::process::id().cast_signed()) };
    let peer = unix::credentials(socket).ok()?;
    (peer.pid != 0 && peer.uid == rustix::process::geteuid().as_raw()).then_some(peer.pid)
}

/// Has `store` copy the loan that a record describes. `None` if the bytes could not be had.
///
/// A `lender` that the kernel protects is forgotten, and not tried again.
pub fn borrow<T>(
    lender: &mut Option<i32>,
    record: &Record,
    store: impl FnOnce(&Borrowed) -> T,
) -> Option<T> {
    let [addr, seal] = <[u64; 2]>::read_from_bytes(&record.inline).unwrap_or_default();
    let pid = lender.filter(|_| addr != 0 && record.lent <= LARGEST && !record.has(flag::LAST))?;
    let borrowed = Borrowed { pid, addr, len: record.lent, seal, outcome: Cell::new(Ok(())) };
    let stored = store(&borrowed);
    let outcome = borrowed.outcome.get().inspect_err(|errno| log::debug!("a loan fails: {errno}"));
    lender.take_if(|_| matches!(outcome, Err(Errno::PERM | Errno::ACCESS | Errno::NOSYS)));
    outcome.ok().map(|()| stored)
}

/// A loan that the reader may not have finished with.
pub struct Loan {
    position: u64,
    pub qpn: u32,
    pub key: u32,
}

#[derive(Default)]
pub struct Ledger {
    loans: VecDeque<Loan>,
    trials: Trials,
}

impl Ledger {
    /// Whether to lend the next piece of a large payload. If not, it is taken to go by the ring.
    pub fn should_lend(&mut self, ring: &Writer) -> bool {
        let lends = (ring.medium().prefers_ring().load(Relaxed) != 0) == self.trials.is_due();
        if !lends {
            self.trials.count(MAX_PAYLOAD as u32);
        }
        lends
    }

    /// Writes `record` with a loan for its payload. There must be room for [`INLINE_LEN`] bytes.
    pub fn lend(&mut self, ring: &mut Writer, record: Record, lent: Lent) {
        while self.loans.pop_front_if(|loan| !ring.still_holds(loan.position)).is_some() {}
        self.loans.push_back(Loan {
            position: ring.written(),
            qpn: record.from_qpn,
            key: lent.key,
        });
        self.trials.count(lent.len);
        // The seal is the record's own copy of the address, so erasing that recalls the loan.
        let terms = [lent.addr, ring.next_payload_address()];
        let record = Record { len: INLINE_LEN as u32, lent: lent.len, ..record };
        let Ok(()) = ring.write(record, |payload| {
            payload.copy_from_slice(terms.as_bytes());
            Ok::<_, Infallible>(())
        });
    }

    /// After this the reader uses nothing from the loans that `ended` picks, even in mid-copy.
    pub fn recall(&mut self, ring: &Writer, ended: impl Fn(&Loan) -> bool) {
        self.loans.retain(|loan| {
            let held = ring.still_holds(loan.position);
            if held && ended(loan) {
                ring.erase_payload(loan.position);
            }
            held && !ended(loan)
        });
    }
}
