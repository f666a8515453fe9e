//! The one way in: checking what arrives, and finding the QP or the process that it is for.

use std::time::Instant;

use super::Udp;
use super::flow::Flow;
use super::group::SHARED_SOCKET;
use super::steering::PROBE_QPN;
use crate::backend::PortCaps;
use crate::proto::work::{Ending, Extra};
use crate::soft::capture::{self, Direction};
use crate::soft::directory::Node;
use crate::soft::link::owner::{self, Owner};
use crate::soft::link::shm::Shm;
use crate::soft::link::{Base, LinkEvent};
use crate::soft::port::{Path, Port, Ports};
use crate::soft::verbs::{Datagram, MULTICAST_QPN, QpKey};
use crate::wire::mad::{self, Mad};
use crate::wire::roce::ip::Envelope;
use crate::wire::roce::{Body, DEFAULT_PKEY, MAX_PACKET_LEN, Packet, icrc};

/// How many batches are taken before the other descriptors, and the program, have a turn.
const BATCHES: usize = 4;
/// A sender waits for its acknowledgements, so they are not held back for longer than this takes.
const BYTES_PER_ACK: usize = 128 << 10;
/// The bit of a P_Key that means full membership, which one of two ends must have, and we do.
const FULL_MEMBER: u16 = 0x8000;

/// A packet whose ICRC was right.
struct Incoming<'a> {
    flow: &'a Flow,
    bytes: &'a [u8],
    /// Another process has passed it on, so it goes no further.
    forwarded: bool,
    now: Instant,
}

impl Incoming<'_> {
    #[inline]
    fn record(&self) {
        capture::roce(Direction::Received, &self.flow.envelope, self.bytes);
    }
}

impl Udp {
    pub fn handle_ready(&mut self, base: &mut Base, shm: &mut Shm, token: u64) {
        if token == SHARED_SOCKET {
            self.receive(base, shm)
        } else {
            self.read_refusals(base, token)
        }
    }

    pub(super) fn receive(&mut self, base: &mut Base, shm: &mut Shm) {
        let Some(mut inbox) = self.inbox.take() else { return };
        for _ in 0..BATCHES {
            let Ok(more) = inbox.fill(&self.group.socket) else { break };
            let (now, mut unanswered) = (Instant::now(), 0);
            for arrival in inbox.arrivals() {
                let flow = Flow::of_arrival(&arrival);
                let mut likely_id = 0;
                for datagram in arrival.datagrams() {
                    let Some((bytes, id)) = icrc::open(&flow.envelope, likely_id, datagram) else {
                        log::debug!("a packet from {} has a wrong ICRC", flow.envelope.source);
                        continue;
                    };
                    likely_id = id.wrapping_add(1);
                    self.take(base, shm, &Incoming { flow: &flow, bytes, forwarded: false, now });
                }
                unanswered += arrival.bytes.len();
                if unanswered >= BYTES_PER_ACK {
                    unanswered = 0;
                    self.serve_listed(base, now);
                }
            }
            self.serve_listed(base, now);
            if !more {
                break;
            }
        }
        self.inbox = Some(inbox);
    }

    /// Takes the packets that other processes have passed on.
    #[inline]
    pub fn receive_forwarded(&mut self, base: &mut Base, shm: &mut Shm) {
        while let Some(record) = shm.poll_forwarded() {
            let Some((flow, bytes)) = Flow::parse(&record) else { continue };
            let now = Instant::now();
            self.take(base, shm, &Incoming { flow: &flow, bytes, forwarded: true, now });
            self.serve_listed(base, now);
        }
    }

    fn serve_listed(&mut self, base: &mut Base, now: Instant) {
        while let Some(key) = self.listed.pop() {
            if let Some(connection) = self.connections.get_mut(key) {
                connection.listed = false;
                self.serve(base, key, now);
            }
        }
    }

    /// Every incoming packet passes through here.
    fn take(&mut self, base: &mut Base, shm: &mut Shm, incoming: &Incoming<'_>) {
        let source = incoming.flow.envelope.source;
        let packet = match Packet::parse(incoming.bytes) {
            Ok(packet) if packet.header.pkey | FULL_MEMBER == DEFAULT_PKEY => packet,
            Ok(_) => return log::debug!("a packet from {source} is of another partition"),
            Err(error) => return log::debug!("a packet from {source} is malformed: {error:?}"),
        };
        let qpn = packet.header.dest_qpn;
        let key = base.verbs.find_qp(qpn);
        // A stray is recorded by its owner, and so is a CM message.
        if key.is_some() || qpn == MULTICAST_QPN {
            incoming.record();
        }
        match (key, packet.header.body) {
            (Some(_), Body::Datagram { .. }) => deliver_datagram(base, incoming.flow, &packet),
            (Some(key), _) => self.take_connected(base, key, incoming, &packet),
            (None, _) if qpn == MULTICAST_QPN => deliver_datagram(base, incoming.flow, &packet),
            (None, Body::Datagram { qkey: mad::QKEY, .. }) if qpn == mad::QPN => {
                self.take_mad(base, shm, incoming, packet.payload);
            }
            (None, _) if incoming.forwarded => {}
            (None, _) if qpn == PROBE_QPN && source.ip().is_loopback() => {
                self.group.on_probe(&mut base.directory, &packet.header, incoming.now);
            }
            (None, _) => {
                if let Some(node) = shm.owner_of(&base.directory, qpn) {
                    self.forward(base, shm, node, incoming);
                }
            }
        }
    }

    fn take_connected(
        &mut self,
        base: &mut Base,
        key: QpKey,
        incoming: &Incoming<'_>,
        packet: &Packet<'_>,
    ) {
        let Some((connection, mut qp)) = self.connections.get_mut(key).zip(base.verbs.queues(key))
        else {
            return;
        };
        if !qp.attributes().is_receiving() || !connection.accepts(incoming.flow, packet) {
            return;
        }
        if connection.handle_packet(incoming.now, &mut qp, packet) {
            self.serve(base, key, incoming.now);
        } else if !std::mem::replace(&mut connection.listed, true) {
            self.listed.push(key);
        }
    }

    fn take_mad(&mut self, base: &mut Base, shm: &mut Shm, incoming: &Incoming<'_>, bytes: &[u8]) {
        let (Ok(bytes), Ok(Mad { message, .. })) = (bytes.try_into(), Mad::parse(bytes)) else {
            return;
        };
        if !incoming.forwarded {
            match owner::of(&base.directory, &message, incoming.flow.envelope.destination) {
                Owner::Node(node) if self.forward(base, shm, node, incoming) => return,
                Owner::Everyone => {
                    self.group.look_up_fellows(&base.directory);
                    for &fellow in self.group.fellows() {
                        shm.forward(base, fellow, &[&incoming.flow.emit(), incoming.bytes]);
                    }
                }
                // Any process can answer for one that has gone, or has no place on the port.
                Owner::Node(_) | Owner::Nobody => {}
            }
        }
        incoming.record();
        if let Some(path) = ways_back(&base.ports, incoming.flow).next() {
            // The answer starts with a hop limit of its own.
            self.events.push_back(LinkEvent::Mad(Path { hop_limit: 0, ..path }, bytes));
        }
    }

    /// Passes a stray packet on, if `node` is another member. Says whether it is.
    fn forward(
        &mut self,
        base: &mut Base,
        shm: &mut Shm,
        node: Node,
        stray: &Incoming<'_>,
    ) -> bool {
        let member = node != base.directory.node() && self.group.has_member(&base.directory, node);
        if member {
            log::trace!("a stray packet from {} goes to {node}", stray.flow.envelope.source);
            shm.forward(base, node, &[&stray.flow.emit(), stray.bytes]);
            self.group.on_stray();
            self.watch_group(base);
        }
        member
    }

    /// Reports each CM message that ICMP says has found port 4791 closed.
    fn read_refusals(&mut self, base: &Base, token: u64) {
        let Some((source, socket)) = self.outbox.senders.by_token(token) else { return };
        let mut buffer = [0; MAX_PACKET_LEN];
        while let Some((peer, quoted)) = socket.next_refusal(&mut buffer) {
            // A host may quote less than the whole, and then the CM's retries run their course.
            let packet = Packet::parse(&quoted[..quoted.len() & !3]).ok();
            let packet = packet.filter(|packet| packet.header.dest_qpn == mad::QPN);
            let envelope =
                Envelope { source: peer.into(), destination: source, ..Envelope::default() };
            let back = Flow { envelope, interface: 0 };
            if let Some(bytes) = packet.and_then(|packet| packet.payload.first_chunk())
                && let Some(path) = ways_back(&base.ports, &back).next()
            {
                self.events.push_back(LinkEvent::Unreachable(path, *bytes));
            }
        }
    }
}

fn deliver_datagram(base: &mut Base, flow: &Flow, packet: &Packet<'_>) {
    let Body::Datagram { qkey, source_qpn, immediate } = packet.header.body else { return };
    let extra = immediate.map_or(Extra::None, Extra::Immediate);
    let ending = Ending { extra, solicited: packet.header.solicited };
    for path in ways_back(&base.ports, flow) {
        let destination_qpn = packet.header.dest_qpn;
        let datagram = Datagram { path, source_qpn, destination_qpn, qkey, ending };
        base.verbs.receive_datagram(&datagram, packet.payload);
    }
}

/// The way back from each RoCE port that takes the flow's destination, or hears its group.
fn ways_back<'a>(ports: &'a Ports, flow: &'a Flow) -> impl Iterator<Item = Path> + 'a {
    let to = flow.envelope.destination;
    let holder = match to.is_multicast() {
        true => ports.host.interface(flow.interface),
        false => ports.host.interface_of(to.ip(), flow.interface),
    };
    holder.into_iter().flat_map(move |holder| {
        let takes = move |port: &&Port| {
            port.active
                && port.caps.contains(PortCaps::PROT_ROCE_UDP_ENCAP)
                && (holder.loopback || port.covers(holder.index))
        };
        ports.ports().filter(takes).map(move |port| flow.path_back(port.id, holder.index))
    })
}
