//! Sending a connected QP's requests through a ring, and acting on the answers.
//!
//! A ring loses nothing, so there is no timer while all goes well. A responder that cannot take a
//! message says so and discards what follows; the requester pauses and goes back to it.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::loan;
use super::medium::{BULK_LEN, MAX_PAYLOAD};
use super::outlet::Outlet;
use super::record::{FAILURES, Record, flag, kind};
use crate::proto::timing::{RNR_RETRY_FOREVER, ack_timeout, rnr_delay};
use crate::proto::work::{Atomic, Failure, Op, Queues, Request};
use crate::soft::verbs::{ActiveQp, MASK_24, QpKind};
use crate::sys::copy;

/// Trying again sooner than hardware would costs little and shows only in the time taken.
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// With this many messages unanswered, the QP is streaming.
const STREAM: usize = 16;

#[derive(Default)]
pub struct Requester {
    /// How many requests have been completed.
    completed: u32,
    /// How many outstanding requests are wholly in the ring, and how much of the next.
    written: usize,
    offset: u32,
    /// The bytes of the requests that are wholly in the ring.
    written_bytes: u64,
    loans: Loans,
    /// How much of the oldest request's response has come.
    answered: u32,
    attempt: u16,
    /// Nothing is written until [`Self::resume`].
    paused: bool,
    stall: Option<Stall>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Loans {
    #[default]
    Allowed,
    /// A READ that borrows may be outstanding. Only READs go after it, since they can be repeated.
    Borrowing,
    /// That READ's loan failed, and responses to the old attempt are still coming.
    Rereading,
    Failed,
}

/// The oldest request keeps being turned away.
#[derive(Clone, Copy)]
struct Stall {
    failure: Failure,
    /// When hardware would have run out of retries.
    give_up: Option<Instant>,
    pause: Duration,
}

impl Requester {
    /// Writes what the QP has to send, up to `budget` records. False if it has more.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        qp: &mut ActiveQp<'_>,
        outlet: &mut Outlet,
        mut budget: u32,
    ) -> bool {
        while !self.paused {
            if self.written >= qp.outstanding() && !qp.start_next() {
                break;
            }
            let Some(request) = qp.request(self.written) else { break };
            if self.loans == Loans::Borrowing && !matches!(request.op, Op::Read(_)) {
                if self.written > 0 {
                    break;
                }
                self.loans = Loans::Allowed;
            }
            let (mut record, operands) = self.next_record(qp, &request);
            if budget == 0 || !outlet.has_room(record.len as usize) {
                return false;
            }
            budget -= 1;
            if request.len - self.offset >= loan::SMALLEST && self.may_lend(outlet, &record) {
                if record.kind == kind::READ {
                    (self.loans, record.flags) = (Loans::Borrowing, record.flags | flag::BORROWS);
                } else if self.lend(qp, outlet) {
                    continue;
                }
            }
            let last = request.op.has_response() || self.offset + record.len == request.len;
            if last {
                record.end_with(request.ending);
            }
            let filled = outlet.ring.write(
                record,
                #[inline(always)]
                |payload| {
                    if request.op.has_response() {
                        copy::slice(&operands.as_bytes()[..payload.len()], payload);
                        return Ok(());
                    }
                    qp.gather(self.written, self.offset, payload)
                },
            );
            if filled.is_err() {
                (self.written, self.written_bytes, self.offset) = (0, 0, 0);
                break;
            }
            if !last {
                self.offset += record.len;
                outlet.announce_at_once();
                continue;
            }
            (self.written, self.offset) = (self.written + 1, 0);
            self.written_bytes += u64::from(request.len);
            if record.has(flag::UNRELIABLE) {
                self.complete(qp);
            }
        }
        true
    }

    #[inline(always)]
    fn may_lend(&self, outlet: &Outlet, record: &Record) -> bool {
        let failed = matches!(self.loans, Loans::Rereading | Loans::Failed);
        !failed && outlet.partner.is_some() && !record.has(flag::UNRELIABLE)
    }

    /// Writes a large request's next record as a loan, and says so.
    ///
    /// Only what would not fit in the ring is lent, so that a peer loses nothing that it would
    /// otherwise have got from a process that ends without waiting for its completions.
    #[inline(never)]
    fn lend(&mut self, qp: &ActiveQp<'_>, outlet: &mut Outlet) -> bool {
        // Made again here, so that the caller's can stay in registers.
        let Some(request) = qp.request(self.written) else { return false };
        let (record, _) = self.next_record(qp, &request);
        let most = (record.total - self.offset - loan::TAIL).min(loan::LARGEST);
        if self.written_bytes + u64::from(self.offset) >= BULK_LEN
            && outlet.loans.should_lend(&outlet.ring)
            && let Some(lent) = qp.lend_payload(self.written, self.offset, most)
            && lent.len >= loan::SMALLEST - loan::TAIL
        {
            outlet.loans.lend(&mut outlet.ring, record, lent);
            self.offset += lent.len;
            return true;
        }
        false
    }

    #[inline(always)]
    fn next_record(&self, qp: &ActiveQp<'_>, request: &Request) -> (Record, [u64; 2]) {
        let attributes = qp.attributes();
        let piece = (request.len - self.offset).min(MAX_PAYLOAD as u32);
        let (kind, remote, len, operands) = match request.op {
            Op::Send => (kind::SEND, Default::default(), piece, [0; 2]),
            Op::Write(to) => (kind::WRITE, to, piece, [0; 2]),
            Op::Read(from) => (kind::READ, from, 0, [0; 2]),
            Op::Atomic(at, Atomic::CompareSwap { compare, swap }) => {
                (kind::COMPARE_SWAP, at, 16, [compare, swap])
            }
            Op::Atomic(at, Atomic::FetchAdd(add)) => (kind::FETCH_ADD, at, 16, [add, 0]),
        };
        let flag_if = |condition, flag| if condition { flag } else { 0 };
        let record = Record {
            kind,
            flags: flag_if(self.offset == 0, flag::FIRST)
                | flag_if(attributes.kind == QpKind::Uc, flag::UNRELIABLE)
                | flag_if(self.written >= STREAM, flag::STREAMING),
            attempt: self.attempt,
            to_qpn: attributes.attr.dest_qp_num,
            from_qpn: attributes.qpn,
            sequence: self.oldest(qp).wrapping_add(self.written as u32) & MASK_24,
            len,
            total: request.len,
            key: remote.key,
            addr: remote.addr,
            ..Record::default()
        };
        (record, operands)
    }

    /// Acts on an answer. Returns when to call [`Self::resume`], if the requester has paused.
    #[inline]
    pub fn handle_answer(
        &mut self,
        qp: &mut ActiveQp<'_>,
        record: &Record,
        payload: &[u8],
        lender: &mut Option<i32>,
    ) -> Option<Instant> {
        let index = (record.sequence.wrapping_sub(self.oldest(qp)) & MASK_24) as usize;
        let in_flight =
            index < self.written + usize::from(self.offset > 0) && index < qp.outstanding();
        match record.kind {
            kind::ACK if index < self.written => _ = self.acknowledge(qp, index + 1),
            kind::RESPONSE if self.loans == Loans::Rereading && record.attempt != self.attempt => {}
            kind::RESPONSE if index < self.written && self.acknowledge(qp, index) => {
                if record.lent > 0 {
                    self.borrow(qp, record, lender)
                } else {
                    self.store(qp, record, payload)
                }
            }
            kind::UNBORROWED
                if in_flight && record.attempt == self.attempt && self.acknowledge(qp, index) =>
            {
                self.loans = Loans::Failed;
                self.go_back();
            }
            // This holds whatever the attempt, since the responder has stopped for good.
            kind::FAILED if index < qp.outstanding() => {
                // A READ that the responder did not live to answer takes the blame.
                while self.completed_before(qp, record) {}
                qp.fail(
                    FAILURES.get(record.extra as usize).copied().unwrap_or(Failure::BadResponse),
                );
            }
            kind::NO_RECEIVE
                if in_flight && record.attempt == self.attempt && self.acknowledge(qp, index) =>
            {
                let retries = qp.attributes().attr.rnr_retry;
                let patience = (retries != RNR_RETRY_FOREVER)
                    .then(|| rnr_delay(record.extra as u8) * retries.into());
                return self.retry_later(qp, Failure::RnrRetryExceeded, patience);
            }
            kind::UNEXPECTED if in_flight && record.attempt == self.attempt => {
                return self.handle_silence(qp);
            }
            _ => {}
        }
        None
    }

    /// Nobody takes the QP's requests. Returns when to call [`Self::resume`].
    pub fn handle_silence(&mut self, qp: &mut ActiveQp<'_>) -> Option<Instant> {
        if qp.attributes().kind == QpKind::Uc {
            self.offset = 0;
            while qp.outstanding() > 0 || qp.issue().is_some() {
                qp.complete();
            }
        }
        if self.paused || (qp.outstanding() == 0 && qp.issue().is_none()) {
            return None;
        }
        let attr = &qp.attributes().attr;
        let patience =
            ack_timeout(attr.timeout).map(|timeout| timeout * (u32::from(attr.retry_cnt) + 1));
        self.retry_later(qp, Failure::RetryExceeded, patience)
    }

    pub fn resume(&mut self) {
        self.paused = false;
    }

    /// Begins a new attempt, from the oldest request.
    #[cold]
    fn go_back(&mut self) {
        (self.written, self.written_bytes, self.offset, self.answered) = (0, 0, 0, 0);
        self.attempt = self.attempt.wrapping_add(1);
    }

    /// Goes back after a pause, or fails once the oldest request has been turned away for longer
    /// than `patience`. Returns the end of the pause.
    #[cold]
    fn retry_later(
        &mut self,
        qp: &mut ActiveQp<'_>,
        failure: Failure,
        patience: Option<Duration>,
    ) -> Option<Instant> {
        let now = Instant::now();
        let fresh =
            Stall { failure, give_up: patience.map(|patience| now + patience), pause: FIRST_PAUSE };
        let stall = self.stall.filter(|stall| stall.failure == failure).unwrap_or(fresh);
        if stall.give_up.is_some_and(|give_up| now >= give_up) {
            qp.fail(failure);
            return None;
        }
        self.stall = Some(Stall { pause: (stall.pause * 2).min(LONGEST_PAUSE), ..stall });
        self.paused = true;
        self.go_back();
        Some(stall.give_up.map_or(now + stall.pause, |give_up| give_up.min(now + stall.pause)))
    }

    /// Completes `count` requests. False if one of them should have had a response.
    #[inline]
    fn acknowledge(&mut self, qp: &mut ActiveQp<'_>, count: usize) -> bool {
        for _ in 0..count {
            if qp.request(0).is_none_or(|request| request.op.has_response()) {
                qp.fail(Failure::BadResponse);
                return false;
            }
            self.complete(qp);
        }
        true
    }

    /// Completes the oldest request if it precedes the record's and needs no response.
    fn completed_before(&mut self, qp: &mut ActiveQp<'_>, record: &Record) -> bool {
        let done = self.written > 0
            && self.oldest(qp) != record.sequence
            && qp.request(0).is_some_and(|request| !request.op.has_response());
        if done {
            self.complete(qp);
        }
        done
    }

    /// Copies part of the oldest READ's response from the responder, or goes back to that READ.
    fn borrow(&mut self, qp: &mut ActiveQp<'_>, record: &Record, lender: &mut Option<i32>) {
        if self.loans != Loans::Borrowing {
            qp.fail(Failure::BadResponse);
        } else if loan::borrow(lender, record, |data| qp.scatter_borrowed(self.answered, data))
            .is_some()
        {
            self.answered = self.answered.saturating_add(record.lent);
        } else {
            self.loans = Loans::Rereading;
            self.go_back();
        }
    }

    fn store(&mut self, qp: &mut ActiveQp<'_>, record: &Record, payload: &[u8]) {
        if self.loans == Loans::Rereading {
            self.loans = Loans::Failed;
        }
        if qp.scatter(0, self.answered, payload).is_err() {
            return;
        }
        self.answered += record.len;
        if !record.has(flag::LAST) {
            return;
        }
        let answered = std::mem::take(&mut self.answered);
        if qp.request(0).is_some_and(|request| request.len == answered) {
            self.complete(qp);
        } else {
            qp.fail(Failure::BadResponse);
        }
    }

    #[inline(always)]
    fn complete(&mut self, qp: &mut ActiveQp<'_>) {
        self.written_bytes -= qp.request(0).map_or(0, |request| u64::from(request.len));
        qp.complete();
        (self.completed, self.written, self.stall) =
            (self.completed.wrapping_add(1), self.written - 1, None);
    }

    #[inline]
    fn oldest(&self, qp: &ActiveQp<'_>) -> u32 {
        qp.attributes().attr.sq_psn.wrapping_add(self.completed) & MASK_24
    }
}
