//! The link between the processes of one host: two rings for each pair, whatever their QPs.
//!
//! While both ends poll, a message costs no system call and no allocation. A process that sleeps
//! says so in the ring, and is woken through a socket.

mod connection;
mod gauge;
mod inlet;
mod loan;
mod medium;
mod outlet;
mod peers;
pub mod record;
mod requester;
mod responder;
mod ring;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::SecondaryMap;
use zerocopy::{FromBytes, IntoBytes};

use self::connection::{Arrival, Connection};
use self::inlet::{Budget, Inlet};
use self::medium::MAX_PAYLOAD;
pub use self::outlet::Bells;
use self::peers::Peer;
use self::record::{Envelope, Record, kind};
use self::ring::Corrupt;
use super::{Base, LinkEvent};
use crate::soft::capture::{self, Direction};
use crate::soft::directory::{Directory, Node, QP_INDEX_BITS};
use crate::soft::reactor::Timers;
use crate::soft::verbs::{Datagram, QpKey};
use crate::sys::{Fd, Result};
use crate::wire::mad;

/// How long datagrams wait for a process that reads nothing, before they are dropped.
const DATAGRAM_PATIENCE: Duration = Duration::from_millis(250);
/// Packets for the UDP link that it has not collected are dropped beyond this many.
const MAX_FORWARDED: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Timer {
    Door,
    Retry(QpKey),
    /// Datagram QPs have waited long enough, unless the node has taken more than this many records.
    Patience(Node, u64),
}

pub struct Shm {
    door: Fd,
    strangers: Vec<Fd>,
    peers: Vec<Peer>,
    places: FxHashMap<Node, usize>,
    /// The owners of the shares of QP numbers, among the peers.
    owners: FxHashMap<u32, Node>,
    incompatible: Option<Node>,
    connections: SecondaryMap<QpKey, Connection>,
    timers: Timers<Timer>,
    /// There is work that no peer will ring for, until [`Shm::poll`] or [`Shm::sleep`] has seen it.
    unsettled: bool,
    /// For whoever frees the engine's lock to ring.
    pub bells: Bells,
    events: VecDeque<LinkEvent>,
    /// Datagram QPs that may go on.
    released: Vec<QpKey>,
    forwarded: VecDeque<Vec<u8>>,
}

impl Shm {
    /// `door` is the socket that holds this process's node.
    pub fn new(base: &mut Base, door: Fd) -> Result<Self> {
        let mut shm = Self {
            door,
            strangers: Vec::new(),
            peers: Vec::new(),
            places: FxHashMap::default(),
            owners: FxHashMap::default(),
            incompatible: None,
            connections: SecondaryMap::new(),
            timers: Timers::default(),
            unsettled: false,
            bells: Bells::default(),
            events: VecDeque::new(),
            released: Vec::new(),
            forwarded: VecDeque::new(),
        };
        shm.open_door(base).map(|()| shm)
    }

    /// Reads and writes a batch in every ring. Returns whether there was anything to do.
    #[inline]
    pub fn poll(&mut self, base: &mut Base) -> bool {
        self.unsettled = false;
        let (mut worked, mut place) = (false, 0);
        while let Some(peer) = self.peers.get_mut(place) {
            if peer.inlet.as_mut().is_some_and(Inlet::has_news) {
                worked = true;
                if self.receive(base, place, Budget::TURN).is_err() {
                    let node = self.peers[place].node;
                    log::error!("{node} has corrupted its shared memory; its connections end");
                    self.forget(base, node);
                    continue;
                }
            }
            if self.peers[place].outlet.is_blocked() {
                worked |= self.unblock(base, place);
            }
            self.peers[place].outlet.announce(&mut self.bells);
            place += 1;
        }
        worked
    }

    /// Asks the peers for a wake-up. What they wrote earlier needs one more [`Self::poll`], and
    /// if that finds work, this must be called again.
    pub fn sleep(&mut self) {
        for peer in &mut self.peers {
            if let Some(inlet) = &mut peer.inlet {
                inlet.rest = None;
                inlet.ring.sleep();
            }
            if peer.outlet.is_blocked() {
                peer.outlet.ring.sleep();
            }
        }
    }

    /// Spares the peers the wake-ups, because some thread polls.
    pub fn stay_awake(&mut self) {
        self.peers.iter().flat_map(|peer| &peer.inlet).for_each(|inlet| inlet.ring.stay_awake());
    }

    /// Whether something has been left undone for which no wake-up has been asked.
    #[inline]
    pub fn is_unsettled(&self) -> bool {
        self.unsettled
    }

    pub fn handle_timeout(&mut self, base: &mut Base, now: Instant) {
        while let Some(timer) = self.timers.pop_due(&mut base.reactor, now) {
            match timer {
                Timer::Door => self.answer_door(base),
                Timer::Retry(key) => self.retry(base, key),
                Timer::Patience(node, taken) => {
                    let Some(&place) = self.places.get(&node) else { continue };
                    let outlet = &mut self.peers[place].outlet;
                    outlet.stalled_at = Some(taken);
                    self.released.append(&mut outlet.held);
                }
            }
        }
    }

    /// Whether any of the `poll_` calls below has something.
    #[inline]
    pub fn has_event(&self) -> bool {
        self.events.len() | self.released.len() | self.forwarded.len() != 0
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<LinkEvent> {
        self.events.pop_front()
    }

    /// A datagram QP that [`Self::hold`] held, and that may go on.
    #[inline]
    pub fn poll_released(&mut self) -> Option<QpKey> {
        self.released.pop()
    }

    /// A packet that another process passed on with [`Self::forward`].
    #[inline]
    pub fn poll_forwarded(&mut self) -> Option<Vec<u8>> {
        self.forwarded.pop_front()
    }

    /// The process that has a QP number.
    pub fn owner_of(&mut self, directory: &Directory, qpn: u32) -> Option<Node> {
        self.owners.get(&(qpn >> QP_INDEX_BITS)).copied().or_else(|| {
            let node = directory.owner_of_qpn(qpn)?;
            // Only a peer's end is noticed, so only a peer's shares can be remembered.
            if self.places.contains_key(&node) {
                self.owners.insert(qpn >> QP_INDEX_BITS, node);
            }
            Some(node)
        })
    }

    /// Makes a datagram QP wait, if the way to `node` is congested but moving. Says whether it does.
    pub fn hold(&mut self, base: &mut Base, node: Node, key: QpKey) -> bool {
        let Some(&place) = self.places.get(&node) else { return false };
        let outlet = &mut self.peers[place].outlet;
        let taken = outlet.ring.taken();
        if !outlet.has_backlog() || outlet.stalled_at == Some(taken) {
            return false;
        }
        if !outlet.held.contains(&key) {
            outlet.held.push(key);
        }
        if self.timers.deadline(Timer::Patience(node, taken)).is_none() {
            self.timers.set(
                &mut base.reactor,
                Timer::Patience(node, taken),
                Instant::now() + DATAGRAM_PATIENCE,
            );
        }
        true
    }

    /// Fails if the process cannot be reached.
    pub fn send_datagram(
        &mut self,
        base: &mut Base,
        node: Node,
        datagram: &Datagram,
        payload: &[u8],
    ) -> Result<()> {
        let (record, envelope) = Envelope::wrap(datagram, payload.len(), &base.ports);
        self.send(base, node, record, &[envelope.as_bytes(), payload])
    }

    /// Sends a datagram to every process that this one has had dealings with.
    pub fn broadcast(&mut self, base: &mut Base, datagram: &Datagram, payload: &[u8]) {
        for node in self.peers.iter().map(|peer| peer.node).collect::<Vec<_>>() {
            let _ = self.send_datagram(base, node, datagram, payload);
        }
    }

    /// Passes bytes to the UDP link of another process. They may be dropped.
    pub fn forward(&mut self, base: &mut Base, node: Node, parts: &[&[u8]]) {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        if len <= MAX_PAYLOAD {
            let _ = self.send(
                base,
                node,
                Record { kind: kind::PACKET, len: len as u32, ..Record::default() },
                parts,
            );
        }
    }

    fn send(&mut self, base: &mut Base, node: Node, record: Record, parts: &[&[u8]]) -> Result<()> {
        let place = self.reach(base, node)?;
        let outlet = &mut self.peers[place].outlet;
        outlet.send(record, parts);
        outlet.announce(&mut self.bells);
        self.unsettled |= outlet.socket.is_none() || outlet.is_blocked();
        Ok(())
    }

    /// A region has gone or changed.
    pub fn on_key_revoked(&mut self, key: u32) {
        for Peer { outlet, .. } in &mut self.peers {
            outlet.loans.recall(&outlet.ring, |loan| loan.key == key);
        }
    }

    #[inline(never)]
    fn unblock(&mut self, base: &mut Base, place: usize) -> bool {
        let outlet = &mut self.peers[place].outlet;
        let flushed = outlet.has_backlog() && outlet.flush();
        if flushed && !outlet.has_backlog() {
            self.released.append(&mut outlet.held);
        }
        self.serve_waiting(base, place) | flushed
    }

    #[inline(never)]
    fn receive(&mut self, base: &mut Base, place: usize, budget: Budget) -> Result<(), Corrupt> {
        let Peer { node, outlet, inlet: Some(inlet), turned_away, .. } = &mut self.peers[place]
        else {
            return Ok(());
        };
        let (connections, timers) = (&mut self.connections, &mut self.timers);
        let mut arrival = Arrival { node: *node, outlet, turned_away, connections, timers };
        let mut visit = inlet.visit(budget);
        let mut next = visit.peek();
        while let Some(record) = &next {
            match record.kind {
                kind::SEND..=kind::FETCH_ADD | kind::ACK..=kind::UNBORROWED => {
                    arrival.deliver(base, &mut visit, &mut next)?;
                    continue;
                }
                kind::DATAGRAM => visit.take(record, |payload| {
                    receive_datagram(base, record, payload, &mut self.events)
                })??,
                kind::PACKET => visit.take(record, |payload| {
                    if self.forwarded.len() < MAX_FORWARDED {
                        self.forwarded.push_back(payload.into());
                    }
                })?,
                _ => return Err(Corrupt),
            }
            next = visit.peek();
        }
        Ok(())
    }
}

fn receive_datagram(
    base: &mut Base,
    record: &Record,
    payload: &[u8],
    events: &mut VecDeque<LinkEvent>,
) -> Result<(), Corrupt> {
    let (envelope, payload) = Envelope::read_from_prefix(payload).map_err(|_| Corrupt)?;
    for datagram in envelope.arrivals(record, &base.ports) {
        if datagram.destination_qpn != mad::QPN {
            base.verbs.receive_datagram(&datagram, payload);
        } else if let (mad::QKEY, Ok(message)) = (datagram.qkey, payload.try_into()) {
            capture::mad(
                Direction::Received,
                &base.ports[datagram.path.port],
                &datagram.path,
                payload,
            );
            events.push_back(LinkEvent::Mad(datagram.path, message));
        }
    }
    Ok(())
}
