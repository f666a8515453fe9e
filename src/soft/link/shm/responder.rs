//! Taking a connected QP's requests out of a ring, and answering them in order.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::convert::Infallible;

use zerocopy::FromBytes;

use super::loan;
use super::medium::MAX_PAYLOAD;
use super::outlet::Outlet;
use super::record::{FAILURES, Record, flag, kind};
use crate::proto::work::{Atomic, Queues, Refusal, Remote};
use crate::soft::verbs::limits::MAX_RD_ATOMIC;
use crate::soft::verbs::{ActiveQp, MASK_24, QpKind};

/// No honest requester leaves more answers waiting: an acknowledgement before each READ, and a refusal.
const MAX_ANSWERS: usize = 2 * MAX_RD_ATOMIC as usize + 4;

#[derive(Default)]
pub struct Responder {
    /// How many messages have been accepted.
    accepted: u32,
    /// How many of the latest were READs, which may be asked for again.
    trailing_reads: u32,
    /// The pieces that arrive continue a message that is being placed.
    placing: bool,
    /// The attempt that has been turned away, and needs telling only once.
    refused: Option<u16>,
    answers: VecDeque<Answer>,
}

#[derive(Clone, Copy)]
struct Answer {
    sequence: u32,
    body: Body,
}

#[derive(Clone, Copy)]
enum Body {
    /// A record with no payload.
    Bare {
        kind: u8,
        attempt: u16,
        extra: u32,
    },
    Read {
        from: Remote,
        left: u32,
        attempt: u16,
        lends: bool,
    },
    Atomic(u64),
}

const ACK: Body = Body::Bare { kind: kind::ACK, attempt: 0, extra: 0 };

impl Responder {
    #[inline(always)]
    pub fn handle_request(
        &mut self,
        qp: &mut ActiveQp<'_>,
        record: &Record,
        payload: &[u8],
        lender: &mut Option<i32>,
    ) {
        let reliable = qp.attributes().kind == QpKind::Rc;
        if record.has(flag::FIRST) {
            let expected = qp.attributes().attr.rq_psn.wrapping_add(self.accepted) & MASK_24;
            if reliable && record.sequence != expected && !self.rewind(record, expected) {
                return self.turn_away(record, kind::UNEXPECTED, 0);
            }
            qp.abandon();
            self.refused = None;
        } else if !self.placing {
            return;
        }
        let outcome = if self.answers.len() >= MAX_ANSWERS {
            Err(refuse(qp))
        } else if record.lent == 0 {
            execute(qp, record, payload)
        } else if let Some(outcome) = execute_loan(qp, record, lender) {
            outcome
        } else {
            self.placing = false;
            return self.turn_away(record, kind::UNBORROWED, 0);
        };
        self.placing = outcome.is_ok() && !record.has(flag::LAST);
        match outcome {
            _ if !reliable || self.placing => {}
            Ok(body) => {
                self.accepted = self.accepted.wrapping_add(1);
                self.trailing_reads = if record.kind == kind::READ {
                    self.trailing_reads.saturating_add(1)
                } else {
                    0
                };
                // One acknowledgement covers all before it, and so does any other answer.
                let answer = Answer { sequence: record.sequence, body };
                match self.answers.back_mut() {
                    Some(last @ Answer { body: Body::Bare { kind: kind::ACK, .. }, .. }) => {
                        *last = answer
                    }
                    _ => self.answers.push_back(answer),
                }
            }
            Err(Refusal::NoReceive) => {
                self.turn_away(record, kind::NO_RECEIVE, qp.attributes().attr.min_rnr_timer.into())
            }
            Err(refusal) => self.answers.push_back(failed(record.sequence, refusal)),
        }
    }

    /// Goes back to a READ whose loan failed. Only READs follow one that borrows.
    #[cold]
    fn rewind(&mut self, record: &Record, expected: u32) -> bool {
        let behind = expected.wrapping_sub(record.sequence) & MASK_24;
        let possible =
            record.kind == kind::READ && behind <= self.trailing_reads.min(MAX_RD_ATOMIC.into());
        if possible {
            self.accepted = self.accepted.wrapping_sub(behind);
            self.trailing_reads -= behind;
            self.answers.clear();
        }
        possible
    }

    #[cold]
    fn turn_away(&mut self, record: &Record, kind: u8, extra: u32) {
        if self.refused.replace(record.attempt) != Some(record.attempt)
            && self.answers.len() < MAX_ANSWERS
        {
            let body = Body::Bare { kind, attempt: record.attempt, extra };
            self.answers.push_back(Answer { sequence: record.sequence, body });
        }
    }

    /// Writes the answers that are due, up to `budget` records. False if there are more.
    #[inline(always)]
    pub fn transmit(&mut self, qp: &mut ActiveQp<'_>, outlet: &mut Outlet, budget: u32) -> bool {
        self.answers.is_empty() || self.write_answers(qp, outlet, budget)
    }

    fn write_answers(
        &mut self,
        qp: &mut ActiveQp<'_>,
        outlet: &mut Outlet,
        mut budget: u32,
    ) -> bool {
        while let Some(answer) = self.answers.front_mut() {
            let mut record = answer.record(qp.attributes().qpn, qp.attributes().attr.dest_qp_num);
            if budget == 0 || !outlet.has_room(record.len as usize) {
                return false;
            }
            budget -= 1;
            match &mut answer.body {
                Body::Bare { .. } => _ = outlet.ring.write(record, |_| Ok::<_, Infallible>(())),
                Body::Atomic(value) => outlet.send(record, &[&value.to_ne_bytes()]),
                Body::Read { from, left, lends: true, .. }
                    if *left >= loan::SMALLEST
                        && outlet.partner.is_some()
                        && outlet.loans.should_lend(&outlet.ring)
                        && let Some(lent) =
                            qp.lend_readable(*from, (*left - loan::TAIL).min(loan::LARGEST)) =>
                {
                    outlet.loans.lend(&mut outlet.ring, Record { flags: 0, ..record }, lent);
                    (from.addr, *left) = (from.addr + u64::from(lent.len), *left - lent.len);
                    continue;
                }
                Body::Read { from, left, .. } => {
                    *left -= record.len;
                    record.flags = if *left == 0 { flag::LAST } else { 0 };
                    if let Err(refusal) =
                        outlet.ring.write(record, |payload| qp.read(*from, payload))
                    {
                        self.answers = [failed(answer.sequence, refusal)].into();
                        continue;
                    }
                    from.addr = from.addr.wrapping_add(record.len.into());
                    if *left > 0 {
                        outlet.announce_at_once();
                        continue;
                    }
                }
            }
            self.answers.pop_front();
        }
        true
    }

    /// The QP has stopped: sends what can be said without it, so that no request is left waiting.
    pub fn finish(self, qpn: u32, peer_qpn: u32, attempt: u16, outlet: &mut Outlet) {
        let mut unanswered = None;
        for answer in self.answers {
            match answer.body {
                Body::Bare { kind: kind::FAILED, .. } => {
                    return outlet.send(answer.record(qpn, peer_qpn), &[]);
                }
                _ if unanswered.is_some() => {}
                Body::Bare { .. } => outlet.send(answer.record(qpn, peer_qpn), &[]),
                Body::Atomic(value) => {
                    outlet.send(answer.record(qpn, peer_qpn), &[&value.to_ne_bytes()])
                }
                Body::Read { .. } => unanswered = Some(answer.sequence),
            }
        }
        if let Some(sequence) = unanswered {
            let body = Body::Bare { kind: kind::UNEXPECTED, attempt, extra: 0 };
            outlet.send(Answer { sequence, body }.record(qpn, peer_qpn), &[]);
        }
    }
}

impl Answer {
    #[inline]
    fn record(&self, from_qpn: u32, to_qpn: u32) -> Record {
        let record = Record {
            to_qpn,
            from_qpn,
            sequence: self.sequence,
            flags: flag::LAST,
            ..Record::default()
        };
        match self.body {
            Body::Bare { kind, attempt, extra } => Record { kind, attempt, extra, ..record },
            Body::Read { left, attempt, .. } => Record {
                kind: kind::RESPONSE,
                attempt,
                len: left.min(MAX_PAYLOAD as u32),
                ..record
            },
            Body::Atomic(_) => Record { kind: kind::RESPONSE, len: 8, ..record },
        }
    }
}

/// Carries out one record. Returns the answer that is due if it ends its message.
#[inline(always)]
fn execute(qp: &mut ActiveQp<'_>, record: &Record, payload: &[u8]) -> Result<Body, Refusal> {
    let (first, at) = (record.has(flag::FIRST), record.remote());
    let whole = first && record.has(flag::LAST) && qp.attributes().kind == QpKind::Rc;
    if let Some(piece) = record.piece() {
        return qp.place(piece, record.ending(), payload).map(|()| ACK);
    }
    match (record.kind, <[u64; 2]>::read_from_bytes(payload)) {
        (kind::READ, _) if whole => qp.check_read(at, record.total).map(|()| Body::Read {
            from: at,
            left: record.total,
            attempt: record.attempt,
            lends: record.has(flag::BORROWS),
        }),
        (kind::COMPARE_SWAP, Ok([compare, swap])) if whole => {
            qp.atomic(at, Atomic::CompareSwap { compare, swap }).map(Body::Atomic)
        }
        (kind::FETCH_ADD, Ok([add, _])) if whole => {
            qp.atomic(at, Atomic::FetchAdd(add)).map(Body::Atomic)
        }
        _ => Err(refuse(qp)),
    }
}

/// The same for a piece that is a loan. `None` if its bytes could not be had.
#[inline(never)]
fn execute_loan(
    qp: &mut ActiveQp<'_>,
    record: &Record,
    lender: &mut Option<i32>,
) -> Option<Result<Body, Refusal>> {
    let Some(piece) = record.piece() else { return Some(Err(refuse(qp))) };
    loan::borrow(lender, record, |data| qp.place_borrowed(piece, data).map(|()| ACK))
}

#[cold]
fn refuse(qp: &mut ActiveQp<'_>) -> Refusal {
    qp.refuse(Refusal::Malformed);
    Refusal::Malformed
}

fn failed(sequence: u32, refusal: Refusal) -> Answer {
    let extra =
        FAILURES.iter().position(|&failure| failure == refusal.failure()).unwrap_or(0) as u32;
    Answer { sequence, body: Body::Bare { kind: kind::FAILED, attempt: 0, extra } }
}
