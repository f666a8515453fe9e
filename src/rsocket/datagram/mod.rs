//! A datagram socket: a UDP socket, and a UD QP on each local address that it uses.
//!
//! The first datagrams between two sockets go over UDP, and tell each of the other's QP. UDP also
//! carries whatever a QP cannot: on iWARP, which has no UD, that is everything.

mod endpoint;
mod peers;
mod udp;

use std::collections::VecDeque;
use std::iter;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use self::endpoint::Endpoint;
use self::peers::{NO_QP, Peers};
use self::udp::{Udp, plain};
use super::buffers::{Gather, Scatter};
use super::config::Sizes;
use super::id::{create_channel, take_event};
use super::options::Options;
use super::service::{self, Source};
use super::socket::Transport;
use super::watch::Ready;
use crate::backend::event;
use crate::cm::Channel;
use crate::sys::{Errno, Result};
use crate::wire::rsocket::datagram::{BUFFER_LEN, LONGEST_HEADER, UdHeader, UdpHeader};

/// How many datagrams are read from UDP before others get a turn.
const UDP_TURN: usize = 256;
/// What a datagram costs of the receive buffer besides its bytes.
const OVERHEAD: usize = 64;

pub struct Datagrams {
    /// By local address. There is none where no device has UD. Dropped before the channel.
    endpoints: Vec<(SocketAddr, Option<Endpoint>)>,
    peers: Peers,
    channel: Arc<Channel>,
    udp: Udp,
    connected: Option<SocketAddr>,
    inbox: VecDeque<(SocketAddr, Vec<u8>)>,
    inbox_bytes: usize,
    arrivals: u64,
    udp_is_full: bool,
    /// What ICMP has said of the connected peer.
    error: Option<Errno>,
}

impl Datagrams {
    pub fn new(ipv6: bool) -> Result<Self> {
        Ok(Self {
            endpoints: Vec::new(),
            peers: Peers::default(),
            channel: create_channel()?,
            udp: Udp::new(ipv6)?,
            connected: None,
            inbox: VecDeque::new(),
            inbox_bytes: 0,
            arrivals: 0,
            udp_is_full: false,
            error: None,
        })
    }

    pub fn udp(&self) -> &Udp {
        &self.udp
    }

    /// Whether it has left the state in which its sizes can be chosen.
    pub fn has_begun(&self) -> bool {
        !self.endpoints.is_empty()
    }

    pub fn bind(&mut self, address: SocketAddr) -> Result<()> {
        self.udp.bind(address)
    }

    pub fn connect(&mut self, peer: Option<SocketAddr>) -> Result<()> {
        self.udp.connect(peer)?;
        // The kernel puts an address of this host in place of a wildcard.
        self.connected = peer.map(|peer| plain(self.udp.peer_address().unwrap_or(peer)));
        // Either may change the socket's own address. A port that it was given is given up.
        self.peers.clear();
        let port = self.local_address()?.port();
        self.endpoints.retain(|(address, endpoint)| {
            address.port() == port || endpoint.as_ref().is_some_and(|it| !it.is_flushed())
        });
        Ok(())
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        self.udp.local_address()
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        self.connected.map(|peer| self.udp.dressed(peer)).ok_or(Errno::NOTCONN)
    }

    pub fn take_error(&mut self) -> Option<Errno> {
        self.error.take()
    }

    pub fn send(&mut self, data: &Gather, to: Option<SocketAddr>, options: &Options) -> Result<()> {
        let to = to.map(plain).or(self.connected).ok_or(Errno::DESTADDRREQ)?;
        let peer = self.peers.get(to, &self.udp)?;
        let (source, route) = (peer.source, peer.route.clone());
        let len = UdHeader { source }.emit().len() + data.left();
        if len > BUFFER_LEN {
            return Err(Errno::MSGSIZE);
        }
        self.take_error().map_or(Ok(()), Err)?;
        match (self.endpoint(source, options.sizes), route) {
            (Some(endpoint), Some(route)) if len <= route.mtu() => {
                endpoint.send(&route, data.parts())
            }
            (endpoint, _) => {
                let qp_num = endpoint.map_or(NO_QP, |endpoint| endpoint.number());
                let header = UdpHeader { carries_data: true, qp_num, source: source.ip() }.emit();
                let sent = self.udp.send(to, iter::once(&header[..]).chain(data.parts()));
                if sent == Err(Errno::AGAIN) {
                    self.set_udp_full(true)?;
                }
                sent
            }
        }
    }

    /// Returns the datagram's source and its whole length.
    pub fn receive(&mut self, into: &mut Scatter, peek: bool) -> Result<(SocketAddr, usize)> {
        let Some((source, bytes)) = self.inbox.front() else {
            return Err(self.take_error().unwrap_or(Errno::AGAIN));
        };
        let (source, len) = (self.udp.dressed(*source), bytes.len());
        into.put(bytes);
        if !peek {
            self.inbox.pop_front();
            self.inbox_bytes -= len + OVERHEAD;
        }
        Ok((source, len))
    }

    /// The QP on a local address, which is made on first use.
    fn endpoint(&mut self, address: SocketAddr, sizes: Sizes) -> Option<&mut Endpoint> {
        if !self.endpoints.iter().any(|&(other, _)| other == address) {
            let made = Endpoint::new(&self.channel, address, sizes).and_then(|mut endpoint| {
                service::watch(endpoint.queue().fd(), Source::Completions, self.fd()?)?;
                Ok(endpoint)
            });
            let made = made
                .inspect_err(|errno| log::info!("datagrams from {address} stay on UDP: {errno}"));
            self.endpoints.push((address, made.ok()));
        }
        self.endpoints.iter_mut().find(|(other, _)| *other == address)?.1.as_mut()
    }

    fn working(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().filter_map(|(_, endpoint)| endpoint.as_ref())
    }

    fn working_mut(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.endpoints.iter_mut().filter_map(|(_, endpoint)| endpoint.as_mut())
    }

    fn set_udp_full(&mut self, full: bool) -> Result<()> {
        service::watch_for_room(self.udp.fd(), self.fd()?, full).map(|()| self.udp_is_full = full)
    }

    fn read_udp(&mut self, sizes: Sizes) {
        let mut buffer = [0; LONGEST_HEADER + BUFFER_LEN];
        for taken in 0..UDP_TURN {
            match self.udp.receive(&mut buffer) {
                Ok((len, from)) => {
                    if let Some(Ok((header, payload))) = buffer.get(..len).map(UdpHeader::parse) {
                        self.on_udp(from, header, sizes);
                        if header.carries_data {
                            self.deliver(from, payload.to_vec(), sizes);
                        }
                    }
                }
                // A report keeps the socket ready, with nothing to receive.
                Err(Errno::AGAIN) if taken == 0 => return self.udp.discard_reports(),
                Err(Errno::AGAIN) => return,
                Err(errno) => self.error = Some(errno),
            }
        }
    }

    fn on_udp(&mut self, from: SocketAddr, header: UdpHeader, sizes: Sizes) {
        let Ok(peer) = self.peers.get(from, &self.udp) else { return };
        peer.used_udp |= header.carries_data;
        let source = peer.source;
        let Some(qp_num) = self.endpoint(source, sizes).map(|endpoint| endpoint.number()) else {
            return;
        };
        self.peers.learn(from, header.qp_num, &self.channel);
        if header.carries_data && header.qp_num != NO_QP {
            let answer = UdpHeader { carries_data: false, qp_num, source: source.ip() }.emit();
            // If it is lost, the peer's next datagram asks again.
            let _ = self.udp.send(from, iter::once(&answer[..]));
        }
    }

    fn deliver(&mut self, from: SocketAddr, bytes: Vec<u8>, sizes: Sizes) {
        let has_room = self.inbox_bytes < sizes.receive_buffer as usize;
        if has_room && self.connected.is_none_or(|peer| peer == from) {
            self.inbox_bytes += bytes.len() + OVERHEAD;
            self.inbox.push_back((from, bytes));
            self.arrivals += 1;
        }
    }

    /// The next datagram makes them anew, or stays on UDP.
    fn forget_endpoints(&mut self) {
        self.endpoints.clear();
        self.peers.clear();
    }
}

impl Transport for Datagrams {
    fn fd(&self) -> Result<RawFd> {
        Ok(self.udp.fd().as_raw_fd())
    }

    fn start(&mut self, _: &Options) -> Result<()> {
        let fd = self.fd()?;
        service::watch(self.channel.fd()?, Source::Events, fd)?;
        service::watch(fd, Source::Udp, fd)
    }

    fn serve(&mut self, source: Source, options: &mut Options) {
        match source {
            Source::Events => {
                while let Some(event) = take_event(&self.channel) {
                    if !self.peers.handle_event(&event) && event.kind() == event::DEVICE_REMOVAL {
                        self.forget_endpoints();
                    }
                }
            }
            Source::Udp => {
                // A sender that still finds no room will ask again.
                if self.udp_is_full {
                    let _ = self.set_udp_full(false);
                }
                self.read_udp(options.sizes);
            }
            Source::Completions | Source::Keepalive | Source::Grace => {
                self.working_mut().for_each(|endpoint| endpoint.queue().take_events());
                self.advance(options);
            }
        }
    }

    fn advance(&mut self, options: &mut Options) {
        let mut arrived = Vec::new();
        for endpoint in self.working_mut() {
            endpoint.advance(|from, bytes| arrived.push((from, bytes.to_vec())));
        }
        for (from, bytes) in arrived {
            // What the peer sent before it knew our QP comes first.
            if self.peers.find(from).is_some_and(|peer| peer.used_udp) {
                self.read_udp(options.sizes);
                self.peers.find(from).into_iter().for_each(|peer| peer.used_udp = false);
            }
            self.deliver(from, bytes, options.sizes);
        }
        if self.working().any(Endpoint::is_broken) {
            self.forget_endpoints();
        }
    }

    fn arm(&mut self, again: bool) -> bool {
        self.working_mut().fold(false, |any, endpoint| endpoint.queue().arm(again) | any)
    }

    fn is_held_up(&self) -> bool {
        false
    }

    fn ready(&self) -> Ready {
        let mut ready = Ready::empty();
        ready.set(Ready::IN, !self.inbox.is_empty());
        ready.set(Ready::OUT, !self.udp_is_full && self.working().all(Endpoint::has_room));
        ready.set(Ready::ERROR, self.error.is_some());
        ready.set(Ready::FLUSHED, self.working().all(Endpoint::is_flushed));
        ready
    }

    fn arrivals(&self) -> u64 {
        self.arrivals
    }
}
