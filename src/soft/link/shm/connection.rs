//! Connected QPs whose peers are on this host.

#![forbid(unsafe_code)]

use super::inlet::Visit;
use super::outlet::Outlet;
use super::record::{Record, flag, kind};
use super::requester::Requester;
use super::responder::Responder;
use super::ring::Corrupt;
use super::{Shm, Timer};
use crate::soft::directory::Node;
use crate::soft::link::Base;
use crate::soft::port::{Path, Ports};
use crate::soft::reactor::Timers;
use crate::soft::verbs::{ActiveQp, Carrier, QpKey, QpKind};

/// How many records a QP may write before the others have a turn.
const TURN: u32 = 64;

pub struct Connection {
    qpn: u32,
    peer_qpn: u32,
    /// The process that has the peer, once it has been reached.
    node: Option<Node>,
    /// Where that process last was among the peers.
    place: usize,
    requester: Requester,
    responder: Responder,
    /// The attempt of the peer's latest request.
    peer_attempt: u16,
    /// It is in its outlet's `waiting`.
    waiting: bool,
}

impl Connection {
    /// False if there is more to write.
    #[inline(always)]
    fn transmit(&mut self, qp: &mut ActiveQp<'_>, outlet: &mut Outlet) -> bool {
        self.responder.transmit(qp, outlet, TURN) & self.requester.transmit(qp, outlet, TURN)
    }

    #[inline]
    fn wait_in(&mut self, key: QpKey, outlet: &mut Outlet) {
        if !std::mem::replace(&mut self.waiting, true) {
            outlet.waiting.push_back(key);
        }
    }
}

/// Whether both ports are up, and on InfiniBand whether any has the LID.
fn is_open(path: &Path, ports: &Ports) -> bool {
    let port = &ports[path.port];
    port.active && (port.lid == 0 || ports.port_of_lid(path.lid).is_some())
}

impl Shm {
    /// Takes a QP that has reached RTR.
    pub fn adopt(&mut self, base: &mut Base, key: QpKey) {
        let Some(mut qp) = base.verbs.queues(key) else { return };
        qp.set_carrier(Carrier::Shm);
        let connection = Connection {
            qpn: qp.attributes().qpn,
            peer_qpn: qp.attributes().attr.dest_qp_num,
            node: None,
            place: 0,
            requester: Requester::default(),
            responder: Responder::default(),
            peer_attempt: 0,
            waiting: false,
        };
        self.connections.insert(key, connection);
        self.find_peer(base, key);
    }

    pub fn on_qp_stopped(&mut self, key: QpKey) {
        let Some(connection) = self.connections.remove(key) else { return };
        self.timers.cancel(Timer::Retry(key));
        if let Some(&place) = connection.node.and_then(|node| self.places.get(&node)) {
            let outlet = &mut self.peers[place].outlet;
            outlet.loans.recall(&outlet.ring, |loan| loan.qpn == connection.qpn);
            connection.responder.finish(
                connection.qpn,
                connection.peer_qpn,
                connection.peer_attempt,
                outlet,
            );
            outlet.announce(&mut self.bells);
        }
    }

    /// Sends what has been posted.
    #[inline]
    pub fn transmit(&mut self, base: &mut Base, key: QpKey) {
        let Some(node) = self
            .connections
            .get(key)
            .and_then(|connection| connection.node)
            .or_else(|| self.find_peer(base, key))
        else {
            return self.meet_silence(base, key);
        };
        let (Some(connection), Some(mut qp)) =
            (self.connections.get_mut(key), base.verbs.queues(key))
        else {
            return;
        };
        if self.peers.get(connection.place).is_none_or(|peer| peer.node != node) {
            connection.place = self.places[&node];
        }
        let outlet = &mut self.peers[connection.place].outlet;
        if connection.waiting || !connection.transmit(&mut qp, outlet) {
            connection.wait_in(key, outlet);
            self.unsettled = true;
        }
        outlet.announce(&mut self.bells);
        self.unsettled |= outlet.socket.is_none();
    }

    /// Gives each QP that waits on an outlet one turn. Returns whether anything was written.
    #[inline]
    pub(super) fn serve_waiting(&mut self, base: &mut Base, place: usize) -> bool {
        let outlet = &mut self.peers[place].outlet;
        let before = outlet.ring.written();
        for _ in 0..outlet.waiting.len() {
            let Some(key) = outlet.waiting.pop_front() else { break };
            let (Some(connection), Some(mut qp)) =
                (self.connections.get_mut(key), base.verbs.queues(key))
            else {
                continue;
            };
            // A QP that was reset and connected anew may have left its key here.
            if connection.node.and_then(|node| self.places.get(&node)) != Some(&place) {
                continue;
            }
            let start = outlet.ring.written();
            connection.waiting = !connection.transmit(&mut qp, outlet);
            if connection.waiting && outlet.ring.written() == start {
                outlet.waiting.push_front(key);
                break;
            }
            outlet.waiting.extend(connection.waiting.then_some(key));
        }
        outlet.ring.written() != before
    }

    pub(super) fn retry(&mut self, base: &mut Base, key: QpKey) {
        if let Some(connection) = self.connections.get_mut(key) {
            connection.requester.resume();
            self.transmit(base, key);
        }
    }

    /// A process has gone. Requests to it fail as they would once a NIC's retries ran out.
    pub(super) fn orphan_connections(&mut self, base: &mut Base, node: Node) {
        let orphans =
            self.connections.iter().filter(|(_, connection)| connection.node == Some(node));
        for key in orphans.map(|(key, _)| key).collect::<Vec<_>>() {
            let connection = &mut self.connections[key];
            (connection.node, connection.waiting, connection.responder) =
                (None, false, Responder::default());
            self.meet_silence(base, key);
        }
    }

    #[cold]
    fn meet_silence(&mut self, base: &mut Base, key: QpKey) {
        if let (Some(connection), Some(mut qp)) =
            (self.connections.get_mut(key), base.verbs.queues(key))
            && let Some(deadline) = connection.requester.handle_silence(&mut qp)
        {
            self.timers.set(&mut base.reactor, Timer::Retry(key), deadline);
        }
    }

    #[cold]
    fn find_peer(&mut self, base: &mut Base, key: QpKey) -> Option<Node> {
        let attributes = base
            .verbs
            .attributes(key)
            .filter(|attributes| is_open(&attributes.path, &base.ports))?;
        let node = self.owner_of(&base.directory, attributes.attr.dest_qp_num)?;
        self.reach(base, node).ok()?;
        self.connections.get_mut(key)?.node = Some(node);
        Some(node)
    }
}

/// All that decides whether a record is expected, and by whom: its QPs, and its sort.
#[inline(always)]
fn flow(record: &Record) -> (u32, u32, u8, Option<bool>) {
    let is_request = match record.kind {
        kind::SEND..=kind::FETCH_ADD => Some(true),
        kind::ACK..=kind::UNBORROWED => Some(false),
        _ => None,
    };
    (record.to_qpn, record.from_qpn, record.flags & flag::UNRELIABLE, is_request)
}

/// The parts of [`Shm`] that a record for a connected QP needs, while a ring is being read.
pub(super) struct Arrival<'a> {
    pub node: Node,
    pub outlet: &'a mut Outlet,
    pub turned_away: &'a mut Option<(u32, u16)>,
    pub connections: &'a mut slotmap::SecondaryMap<QpKey, Connection>,
    pub timers: &'a mut Timers<Timer>,
}

impl Arrival<'_> {
    /// Hands `next` to its QP, and the records that follow for as long as they are of the same
    /// flow. Leaves in `next` the first that is not.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        base: &mut Base,
        visit: &mut Visit<'_>,
        next: &mut Option<Record>,
    ) -> Result<(), Corrupt> {
        let Some(record) = next else { return Ok(()) };
        let flow = flow(record);
        let is_request = record.kind < kind::ACK;
        let found = base.verbs.find_qp(record.to_qpn).and_then(|key| {
            let (connection, qp) = (self.connections.get_mut(key)?, base.verbs.queues(key)?);
            if connection.node.is_none()
                && base.directory.owner_of_qpn(connection.peer_qpn) == Some(self.node)
            {
                connection.node = is_open(&qp.attributes().path, &base.ports).then_some(self.node);
            }
            let expected = connection.node == Some(self.node)
                && connection.peer_qpn == record.from_qpn
                && qp.attributes().is_receiving()
                // A requester has no timer, so it must hear even that its port is down.
                && (base.ports[qp.attributes().port].active || !is_request)
                && (qp.attributes().kind == QpKind::Uc) == record.has(flag::UNRELIABLE);
            expected.then_some((key, connection, qp))
        });
        let Some((key, connection, mut qp)) = found else {
            visit.take(record, |_| ())?;
            if is_request && !record.has(flag::UNRELIABLE) {
                self.turn_away(base, record);
            }
            *next = visit.peek();
            return Ok(());
        };
        while let Some(record) = next {
            if self::flow(record) != flow || !qp.attributes().is_receiving() {
                break;
            }
            let (lender, Connection { requester, responder, .. }) =
                (&mut self.outlet.partner, &mut *connection);
            if is_request {
                visit.take(
                    record,
                    #[inline(always)]
                    |payload| responder.handle_request(&mut qp, record, payload, lender),
                )?;
                connection.peer_attempt = record.attempt;
                if record.kind == kind::READ {
                    // Before the next request can change that memory, or fail and take the QP with it.
                    connection.responder.transmit(&mut qp, self.outlet, TURN);
                }
            } else if let Some(until) = visit
                .take(record, |payload| requester.handle_answer(&mut qp, record, payload, lender))?
            {
                self.timers.set(&mut base.reactor, Timer::Retry(key), until);
            }
            *next = visit.peek();
        }
        // While more is coming it waits, so that one acknowledgement can cover all of it.
        if next.is_some() || self.outlet.is_blocked() || !connection.transmit(&mut qp, self.outlet)
        {
            connection.wait_in(key, self.outlet);
        }
        Ok(())
    }

    #[cold]
    fn turn_away(&mut self, base: &mut Base, request: &Record) {
        let refusal = (request.from_qpn, request.attempt);
        if self.turned_away.replace(refusal) == Some(refusal) && !request.has(flag::FIRST) {
            return;
        }
        // A QP that has only just failed still owes answers, which must come first.
        if let Some(connection) =
            base.verbs.find_qp(request.to_qpn).and_then(|key| self.connections.get_mut(key))
            && (connection.node, connection.peer_qpn) == (Some(self.node), request.from_qpn)
            && base
                .verbs
                .find_qp(request.to_qpn)
                .and_then(|key| base.verbs.attributes(key))
                .is_some_and(|qp| !qp.is_receiving())
        {
            let responder = std::mem::take(&mut connection.responder);
            responder.finish(connection.qpn, connection.peer_qpn, request.attempt, self.outlet);
        }
        let (to_qpn, from_qpn) = (request.from_qpn, request.to_qpn);
        self.outlet.send(
            Record { kind: kind::UNEXPECTED, to_qpn, from_qpn, len: 0, flags: 0, ..*request },
            &[],
        );
    }
}
