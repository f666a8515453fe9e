//! This process's place among those that share UDP port 4791.
//!
//! The kernel numbers the group's sockets from 0, and when one closes the last takes its number.
//! No call reveals a socket's number, so a member sends a probe to each number and sees which comes
//! back. It publishes that in the directory, from which any member can build the steering program.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use super::flow::Flow;
use super::outbox::Outbox;
use super::steering::{PROBE_QPN, Tables};
use crate::soft::directory::{Directory, Key, Node, Table};
use crate::soft::link::Base;
use crate::soft::link::owner::Service;
use crate::soft::port::Path;
use crate::soft::reactor::{EventFlags, Owner, Token};
use crate::sys::Result;
use crate::sys::udp::Socket;
use crate::wire::roce::{Aeth, Body, Header, MASK_24, PORT};

/// The token value of the shared socket.
pub const SHARED_SOCKET: u64 = 0;

/// Every member is listed here from before it binds.
const MEMBERS: Key = Key(Table::UdpMember, 0);
/// The row of index 0. The others follow.
const FIRST_INDEX: Key = Key(Table::UdpMember, 1);
const MOST_MEMBERS: u64 = 1 << Node::BITS;

/// The pauses between rounds of probes, last first. A dying process closes its socket a little
/// before or after its fellows hear of it.
const PAUSES: [Duration; 4] = [ms(1000), ms(100), ms(10), ms(1)];
/// Processes that are dying still have a socket, but are no longer listed.
const UNLISTED: u32 = 8;
/// The least time between two programs that are built only because a packet went astray.
const STRAY_PAUSE: Duration = ms(100);

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub struct Group {
    pub socket: Socket,
    index: Option<u32>,
    /// The other members, when last looked up.
    fellows: Vec<Node>,
    /// What the last program that this process built says.
    tables: Tables,
    /// Marks the probes of a round until one has come back.
    round: Option<u32>,
    rounds_left: usize,
    probe_at: Option<Instant>,
    steer_at: Option<Instant>,
    steered: Instant,
}

impl Group {
    pub fn join(base: &mut Base, now: Instant) -> Result<Self> {
        base.directory.publish(MEMBERS)?;
        let token = Token::new(Owner::Udp, SHARED_SOCKET);
        let socket = Socket::receiver(PORT)
            .and_then(|socket| base.reactor.watch(&socket, token, EventFlags::IN).map(|()| socket))
            .inspect_err(|_| base.directory.withdraw(MEMBERS))?;
        let mut group = Self {
            socket,
            index: None,
            fellows: Vec::new(),
            tables: Tables::default(),
            round: None,
            rounds_left: 0,
            probe_at: None,
            steer_at: None,
            steered: now,
        };
        group.look_up_fellows(&base.directory);
        if group.fellows.is_empty() {
            group.set_index(&mut base.directory, 0);
        } else {
            group.start_probing(now);
        }
        Ok(group)
    }

    pub fn fellows(&self) -> &[Node] {
        &self.fellows
    }

    pub fn look_up_fellows(&mut self, directory: &Directory) {
        self.fellows = directory.find_all(MEMBERS).into_vec();
        self.fellows.retain(|&node| node != directory.node());
    }

    pub fn has_member(&mut self, directory: &Directory, node: Node) -> bool {
        if !self.fellows.contains(&node) {
            self.look_up_fellows(directory);
        }
        self.fellows.contains(&node)
    }

    /// Has the program rebuilt, because this process has a new listener or share of the QP numbers.
    pub fn on_new_claim(&mut self, directory: &Directory, now: Instant) {
        // Whoever joins later will read the directory.
        let later_rows = Key(Table::UdpMember, FIRST_INDEX.1 + 1);
        if self.index != Some(0) || !directory.find_in(later_rows, MOST_MEMBERS).is_empty() {
            self.steer_at = Some(now);
        }
    }

    pub fn on_stray(&mut self) {
        self.steer_at.get_or_insert(self.steered + STRAY_PAUSE);
    }

    /// A process has ended, and may have been a member.
    pub fn on_death(&mut self, now: Instant) {
        // An index only ever falls.
        if self.index != Some(0) {
            self.start_probing(now);
        }
    }

    /// A round's probes leave in rising order, and one for an index past the last goes to any
    /// socket. So only the first that comes back tells the truth.
    pub fn on_probe(&mut self, directory: &mut Directory, header: &Header, now: Instant) {
        let Body::Acknowledge(Aeth { msn, .. }) = header.body else { return };
        if self.round.take_if(|round| *round == msn).is_some() && self.index != Some(header.psn) {
            self.set_index(directory, header.psn);
            self.steer(directory, now);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.probe_at.into_iter().chain(self.steer_at).min()
    }

    /// Says whether it has probed, after which every fellow's end must be heard of.
    pub fn handle_timeout(&mut self, base: &mut Base, outbox: &mut Outbox, now: Instant) -> bool {
        let probing = self.probe_at.take_if(|due| *due <= now).is_some();
        if self.steer_at.is_some_and(|due| due <= now) || probing && self.index.is_none() {
            self.steer(&base.directory, now);
        }
        if probing {
            self.probe(base, outbox);
            if let Some(left) = self.rounds_left.checked_sub(1) {
                (self.rounds_left, self.probe_at) = (left, Some(now + PAUSES[left]));
            }
        }
        probing
    }

    fn start_probing(&mut self, now: Instant) {
        (self.rounds_left, self.probe_at) = (PAUSES.len(), Some(now));
    }

    fn probe(&mut self, base: &mut Base, outbox: &mut Outbox) {
        self.look_up_fellows(&base.directory);
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST).into();
        let flow = Flow::of_datagrams(&Path {
            source: loopback,
            destination: loopback,
            ..Path::default()
        });
        let msn = *self.round.insert(base.random.next_u32() & MASK_24);
        let body = Body::Acknowledge(Aeth { msn, ..Aeth::default() });
        for index in 0..=self.index.unwrap_or(self.fellows.len() as u32 + UNLISTED) {
            let header = Header::new(PROBE_QPN, index, body);
            // Each goes alone, because a train would be steered as a whole.
            outbox.send_probe(&base.reactor, &flow, |buffer| header.emit(0, buffer).0);
        }
    }

    fn set_index(&mut self, directory: &mut Directory, index: u32) {
        let row = |index| Key(Table::UdpMember, FIRST_INDEX.1 + u64::from(index));
        if let Some(old) = self.index.take() {
            directory.withdraw(row(old));
        }
        self.index = directory.publish(row(index)).is_ok().then_some(index);
    }

    /// Members may do this at once, so each looks again afterwards: the last to attach a program
    /// then has seen what all of them had published.
    fn steer(&mut self, directory: &Directory, now: Instant) {
        const MOST_ATTEMPTS: usize = 4;
        (self.steer_at, self.steered) = (None, now);
        for attempt in 0..MOST_ATTEMPTS {
            let tables = read_tables(directory);
            if attempt > 0 && tables == self.tables {
                return;
            }
            if let Err(errno) = self.socket.steer_group(&tables.program()) {
                return log::warn!("packets will be passed between processes, slowly: {errno}");
            }
            self.tables = tables;
        }
    }
}

fn read_tables(directory: &Directory) -> Tables {
    let indexes = directory.find_in(FIRST_INDEX, MOST_MEMBERS);
    let index_of = |(value, owner): (u32, Node)| {
        let (row, _) = indexes.iter().find(|(_, node)| *node == owner)?;
        Some((value, (row - FIRST_INDEX.1) as u32))
    };
    let members = indexes.iter().map(|&(_, node)| (node.number(), node));
    let listeners =
        Service::listeners(directory).map(|(service, node)| (service.id() as u32, node));
    let mut services: Vec<_> = listeners.filter_map(index_of).collect();
    services.dedup();
    // Where processes listen on one port at different addresses, the port alone cannot tell.
    let unshared = services.chunk_by(|a, b| a.0 == b.0).filter(|rows| rows.len() == 1);
    Tables {
        shares: directory.qp_shares().into_iter().filter_map(index_of).collect(),
        nodes: members.filter_map(index_of).collect(),
        services: unshared.flatten().copied().collect(),
    }
}
