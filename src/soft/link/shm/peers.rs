//! Meeting the other processes of the namespace, and seeing them go.
//!
//! Each direction has a ring and a socket of its own. The writer makes the ring, connects to the
//! reader's node and sends it with a greeting, and can write at once. The reader connects back, and
//! believes the greeting's node only if the same process is at the far end of both sockets.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::inlet::{Budget, Inlet};
use super::medium::Medium;
use super::outlet::Outlet;
use super::record::VERSION;
use super::ring::Reader;
use super::{Shm, Timer};
use crate::soft::directory::{Directory, Key, Node, Table};
use crate::soft::link::{Base, LinkEvent};
use crate::soft::reactor::{EventFlags, Owner, Token};
use crate::sys::{Errno, Fd, Result, is_shortage, unix};

const MAGIC: [u8; 8] = *b"wirecm\0\0";
/// Connections that have not greeted. The oldest makes way.
const MAX_STRANGERS: usize = 64;
/// How soon to look again at connections that could not be taken for want of descriptors.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);

/// The first message. Its first twelve bytes are the same in every version.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 8],
    version: u32,
    node: u32,
}

pub struct Peer {
    pub node: Node,
    pub outlet: Outlet,
    pub inlet: Option<Inlet>,
    /// The last request of a QP that nobody here expects, which needs telling only once.
    pub turned_away: Option<(u32, u16)>,
    udp_only: bool,
}

/// Which socket is ready, as a token's value.
#[derive(Clone, Copy)]
enum Source {
    /// The listener, or a stranger.
    Door,
    Inlet(Node),
    Outlet(Node),
}

impl Source {
    fn token(self) -> Token {
        let value = match self {
            Self::Door => 0,
            Self::Inlet(node) => 1 << Node::BITS | node.number(),
            Self::Outlet(node) => 2 << Node::BITS | node.number(),
        };
        Token::new(Owner::Shm, value.into())
    }

    fn from_value(value: u64) -> Self {
        match value >> Node::BITS {
            0 => Self::Door,
            1 => Self::Inlet(Node::new(value as u32)),
            _ => Self::Outlet(Node::new(value as u32)),
        }
    }
}

/// Where the processes whose rings are like ours list themselves.
fn version_key(node: Node) -> Key {
    Key(Table::RingVersion, u64::from(VERSION) << Node::BITS | u64::from(node.number()))
}

/// Fails unless a process can share rings with this one. Another release's may not.
fn check_version(directory: &Directory, node: Node) -> Result<()> {
    if directory.find(version_key(node)).is_some() {
        return Ok(());
    }
    // A process that is ending may leave the directory before its door closes.
    let all = directory.find_in(Key(Table::RingVersion, 0), 1 << Key::PUBLISHED_BITS);
    let present = all.iter().any(|&(_, listed)| listed == node);
    Err(if present { Errno::PROTONOSUPPORT } else { Errno::CONNREFUSED })
}

fn udp_only_key(node: Node) -> Key {
    Key(Table::UdpOnly, node.number().into())
}

impl Shm {
    pub(super) fn open_door(&mut self, base: &mut Base) -> Result<()> {
        if !base.settings.shm {
            base.directory.publish(udp_only_key(base.directory.node()))?;
        }
        base.directory.publish(version_key(base.directory.node()))?;
        rustix::net::listen(&self.door, libc::SOMAXCONN)?;
        base.reactor.watch(&self.door, Source::Door.token(), EventFlags::IN | EventFlags::ET)
    }

    /// Whether a process has asked that its RoCE traffic stay out of shared memory.
    #[inline]
    pub fn is_declined_by(&self, directory: &Directory, node: Node) -> bool {
        match self.places.get(&node) {
            Some(&place) => self.peers[place].udp_only,
            None => directory.find(udp_only_key(node)).is_some(),
        }
    }

    /// The place of a node among the peers, connecting to it if need be.
    #[inline]
    pub(super) fn reach(&mut self, base: &mut Base, node: Node) -> Result<usize> {
        match self.places.get(&node) {
            Some(&place) => Ok(place),
            None => self.connect(base, node).inspect_err(|&errno| match errno {
                Errno::PROTONOSUPPORT => self.complain(node),
                _ => log::debug!("cannot reach {node}: {errno}"),
            }),
        }
    }

    /// Links to a process, so that its end is reported as [`LinkEvent::PeerLost`].
    pub fn watch(&mut self, base: &mut Base, node: Node) -> Result<()> {
        if self.places.contains_key(&node) { Ok(()) } else { self.connect(base, node).map(drop) }
    }

    #[cold]
    fn connect(&mut self, base: &mut Base, node: Node) -> Result<usize> {
        let own = base.directory.node();
        if node == own {
            let (medium, memory) = Medium::create()?;
            let inlet = Inlet::new(Reader::new(Medium::attach(&memory)?), None);
            return Ok(self.add(base, node, Outlet::new(medium, None), Some(inlet)));
        }
        let socket = unix::connect(&node.address())?;
        check_version(&base.directory, node)?;
        let (medium, memory) = Medium::create()?;
        let greeting = Greeting { magic: MAGIC, version: VERSION, node: own.number() };
        unix::send_descriptor(&socket, greeting.as_bytes(), &memory)?;
        base.reactor.watch(&socket, Source::Outlet(node).token(), EventFlags::IN)?;
        Ok(self.add(base, node, Outlet::new(medium, Some(socket)), None))
    }

    fn complain(&mut self, node: Node) {
        if self.incompatible.replace(node) != Some(node) {
            log::error!(
                "{node} runs a release of wirecm with other shared-memory rings than version {VERSION}; \
                 use one release, or set WIRECM_SHM=0 for both"
            );
        }
    }

    fn add(&mut self, base: &Base, node: Node, outlet: Outlet, inlet: Option<Inlet>) -> usize {
        let udp_only = self.is_declined_by(&base.directory, node);
        log::debug!("linked to {node} by shared memory");
        self.places.insert(node, self.peers.len());
        self.peers.push(Peer { node, outlet, inlet, turned_away: None, udp_only });
        self.peers.len() - 1
    }

    pub fn handle_ready(&mut self, base: &mut Base, value: u64, flags: EventFlags) {
        let source = Source::from_value(value);
        let (Source::Inlet(node) | Source::Outlet(node)) = source else {
            return self.answer_door(base);
        };
        let Some(peer) = self.places.get(&node).map(|&place| &self.peers[place]) else { return };
        let socket = match source {
            Source::Inlet(_) => peer.inlet.as_ref().and_then(|inlet| inlet.socket.as_ref()),
            _ => peer.outlet.socket.as_deref(),
        };
        if flags.intersects(EventFlags::HUP | EventFlags::ERR) {
            // It may have written, and ended, before its ring was taken in.
            self.answer_door(base);
            self.part(base, node);
        } else if let Some(socket) = socket {
            unix::silence(socket);
        }
    }

    /// Takes new connections, and the greetings of those that were silent so far.
    pub(super) fn answer_door(&mut self, base: &mut Base) {
        let mut short = false;
        for socket in std::mem::take(&mut self.strangers) {
            short |= self.interview(base, socket);
        }
        loop {
            match unix::accept(&self.door) {
                Ok(socket) => short |= self.interview(base, socket),
                Err(Errno::CONNABORTED) => {}
                Err(errno) => break short |= errno != Errno::AGAIN,
            }
        }
        if short {
            self.timers.set(&mut base.reactor, Timer::Door, Instant::now() + SHORTAGE_PAUSE);
        }
    }

    /// Admits a connection, keeps it for later, or drops it. Returns whether descriptors were short.
    fn interview(&mut self, base: &mut Base, socket: Fd) -> bool {
        base.reactor.unwatch(&socket, Owner::Shm);
        match self.check(base, &socket) {
            Ok((node, ring)) => self.admit(base, node, ring, socket),
            Err(errno) if errno == Errno::AGAIN || is_shortage(errno) => {
                if self.strangers.len() == MAX_STRANGERS {
                    base.reactor.unwatch(self.strangers.remove(0), Owner::Shm);
                }
                let watched = errno == Errno::AGAIN
                    && base
                        .reactor
                        .watch(&socket, Source::Door.token(), EventFlags::IN | EventFlags::ET)
                        .is_ok();
                self.strangers.push(socket);
                return !watched;
            }
            Err(errno) => log::debug!("a local connection is dropped: {errno}"),
        }
        false
    }

    /// Reads the greeting, maps the ring and connects back. Only success consumes the greeting.
    fn check(&mut self, base: &mut Base, socket: &Fd) -> Result<(Node, Reader)> {
        let mut greeting = Greeting::new_zeroed();
        let len = unix::peek(socket, greeting.as_mut_bytes())?;
        let node = Node::new(greeting.node);
        if greeting.magic == MAGIC && greeting.version != VERSION {
            self.complain(node);
            return Err(Errno::PROTONOSUPPORT);
        }
        if greeting.magic != MAGIC || len != size_of::<Greeting>() || node == base.directory.node()
        {
            return Err(Errno::PROTO);
        }
        let ring = Reader::new(Medium::attach(&unix::peek_descriptor(socket)?)?);
        match self.reach(base, node) {
            Ok(place) => {
                let Peer { outlet: Outlet { socket: Some(back), .. }, inlet: None, .. } =
                    &self.peers[place]
                else {
                    return Err(Errno::ISCONN);
                };
                if unix::credentials(back)?.pid != unix::credentials(socket)?.pid {
                    return Err(Errno::PERM);
                }
            }
            // It has ended already. What it wrote is still delivered; answers go nowhere.
            Err(errno) if unix::has_ended(errno) || errno == Errno::PROTONOSUPPORT => {
                let mut outlet = Outlet::new(Medium::create()?.0, None);
                outlet.partner = None;
                self.add(base, node, outlet, None);
            }
            Err(errno) => return Err(errno),
        }
        unix::silence(socket);
        Ok((node, ring))
    }

    fn admit(&mut self, base: &mut Base, node: Node, ring: Reader, socket: Fd) {
        let peer = &mut self.peers[self.places[&node]];
        let watched = base.reactor.watch(&socket, Source::Inlet(node).token(), EventFlags::IN);
        peer.inlet = Some(Inlet::new(ring, Some(socket)));
        if watched.is_err() || peer.outlet.socket.is_none() {
            self.part(base, node);
        }
    }

    /// Delivers what a process has sent, and then gives it up.
    fn part(&mut self, base: &mut Base, node: Node) {
        if let Some(&place) = self.places.get(&node) {
            // Corruption ends the same way.
            let _ = self.receive(base, place, Budget::ALL);
            self.forget(base, node);
        }
    }

    pub(super) fn forget(&mut self, base: &mut Base, node: Node) {
        let Some(place) = self.places.remove(&node) else { return };
        log::debug!("{node} has gone");
        let peer = self.peers.swap_remove(place);
        if let Some(moved) = self.peers.get(place) {
            self.places.insert(moved.node, place);
        }
        for socket in peer
            .outlet
            .socket
            .as_deref()
            .into_iter()
            .chain(peer.inlet.iter().flat_map(|inlet| &inlet.socket))
        {
            base.reactor.unwatch(socket, Owner::Shm);
        }
        self.owners.retain(|_, owner| *owner != node);
        self.released.extend(peer.outlet.held);
        self.orphan_connections(base, node);
        self.events.push_back(LinkEvent::PeerLost(node));
    }
}
