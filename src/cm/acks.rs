//! Counting an id's acknowledged events, and waiting for the rest.

#![forbid(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::event_name;
use crate::sys::lock::Mutex;
use crate::sys::{Bell, wait};

/// A wait longer than this is most likely a thread waiting for itself.
const PATIENCE: Duration = Duration::from_secs(2);
/// How often to look when there is no descriptor to spare for being woken.
const RECHECK: Duration = Duration::from_millis(10);

/// An event that has been handed out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    pub kind: u32,
    /// The membership's uid, for a multicast event.
    pub group: Option<u64>,
}

#[derive(Default)]
pub struct Acks(Mutex<Ledger>);

#[derive(Default)]
struct Ledger {
    held: SmallVec<[Ticket; 2]>,
    total: u32,
    /// One entry for each acknowledged event of a membership that still exists.
    of_groups: Vec<u64>,
    waiters: Vec<Weak<Bell>>,
}

impl Ledger {
    fn has(&self, reported: u32, group: Option<u64>) -> bool {
        let count = match group {
            Some(group) => self.of_groups.iter().filter(|&&uid| uid == group).count() as u32,
            None => self.total,
        };
        // Both counts wrap on a listener that lives long enough.
        count.wrapping_sub(reported) as i32 >= 0
    }
}

impl Acks {
    pub fn hand_out(&self, ticket: Ticket) {
        self.0.lock().held.push(ticket);
    }

    pub fn acknowledge(&self, ticket: Ticket) {
        let mut ledger = self.0.lock();
        if let Some(at) = ledger.held.iter().position(|&held| held == ticket) {
            ledger.held.remove(at);
        }
        ledger.total = ledger.total.wrapping_add(1);
        ledger.of_groups.extend(ticket.group);
        for waiter in ledger.waiters.drain(..).filter_map(|waiter| waiter.upgrade()) {
            waiter.ring();
        }
    }

    pub fn forget_group(&self, group: u64) {
        self.0.lock().of_groups.retain(|&uid| uid != group);
    }

    /// Waits until `reported` events, of the whole id or of one membership, are acknowledged.
    pub async fn wait_for(&self, reported: u32, group: Option<u64>, call: &str) {
        if self.0.lock().has(reported, group) {
            return;
        }
        let mut warn_at = Some(Instant::now() + PATIENCE);
        loop {
            let bell = Bell::new().ok().map(Arc::new);
            {
                let mut ledger = self.0.lock();
                if ledger.has(reported, group) {
                    return;
                }
                ledger.waiters.retain(|waiter| waiter.strong_count() > 0);
                ledger.waiters.extend(bell.as_ref().map(Arc::downgrade));
            }
            if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                log::warn!("{call} is waiting for rdma_ack_cm_event of {}", self.held(group));
            }
            let (fd, timeout) = match &bell {
                Some(bell) => (bell.as_raw_fd(), warn_at.map(|at| at - Instant::now())),
                None => (-1, Some(RECHECK)),
            };
            let mut fds = [libc::pollfd { fd, events: libc::POLLIN, revents: 0 }];
            // A signal does not end this wait.
            let _ = wait::poll(&mut fds, timeout).await;
        }
    }

    fn held(&self, group: Option<u64>) -> String {
        let ledger = self.0.lock();
        let held = ledger.held.iter().filter(|ticket| group.is_none() || ticket.group == group);
        held.map(|ticket| event_name(ticket.kind).to_string_lossy()).collect::<Vec<_>>().join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::event;
    use crate::sys::boundary::blocking;

    const OWN: Ticket = Ticket { kind: event::ESTABLISHED, group: None };
    const JOIN: Ticket = Ticket { kind: event::MULTICAST_JOIN, group: Some(7) };

    #[test]
    fn a_membership_waits_only_for_its_own_events() {
        let acks = Acks::default();
        acks.hand_out(OWN);
        acks.hand_out(JOIN);
        assert_eq!(acks.held(None), "RDMA_CM_EVENT_ESTABLISHED, RDMA_CM_EVENT_MULTICAST_JOIN");
        assert_eq!(acks.held(Some(7)), "RDMA_CM_EVENT_MULTICAST_JOIN");
        acks.acknowledge(JOIN);
        assert!(acks.0.lock().has(1, Some(7)));
        assert!(!acks.0.lock().has(2, None));
    }

    #[test]
    fn an_acknowledgement_wakes_the_waiter() {
        let acks = Acks::default();
        acks.hand_out(OWN);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while acks.0.lock().waiters.is_empty() {
                    std::thread::yield_now();
                }
                acks.acknowledge(OWN);
            });
            let wait = async {
                acks.wait_for(1, None, "the test").await;
                Ok(acks.0.lock().total)
            };
            assert_eq!(blocking(wait), Ok(1));
        });
    }
}
