//! What a datagram socket knows of its peers: their QPs, and the routes to those.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use super::endpoint::any_port;
use super::udp::Udp;
use crate::backend::{Address, PortSpace, event};
use crate::cm::{Channel, Event};
use crate::rsocket::id::{Id, at_once};
use crate::rsocket::route::Route;
use crate::sys::{Errno, Result};

/// Anyone can send a datagram, so all are forgotten when there are this many, and learned again.
const MOST_PEERS: usize = 4096;
const MOST_LOOKUPS: usize = 64;
const LOOKUP_MS: i32 = 2000;

/// In a UDP header, that the sender has no QP. No UD QP of a program's can have this number.
pub const NO_QP: u32 = 0;

pub struct Peer {
    /// Our address, as it sees it.
    pub source: SocketAddr,
    /// Until there is one, its datagrams go over UDP.
    pub route: Option<Arc<Route>>,
    /// Its last datagram came over UDP, so more may be waiting there.
    pub used_udp: bool,
    qp_num: u32,
}

#[derive(Default)]
pub struct Peers {
    known: HashMap<SocketAddr, Peer>,
    lookups: Vec<(Id, SocketAddr)>,
}

impl Peers {
    pub fn get(&mut self, address: SocketAddr, udp: &Udp) -> Result<&mut Peer> {
        if !self.known.contains_key(&address) {
            if self.known.len() == MOST_PEERS {
                self.clear();
            }
            let source = udp.source_for(address)?;
            self.known
                .insert(address, Peer { source, route: None, used_udp: false, qp_num: NO_QP });
        }
        self.known.get_mut(&address).ok_or(Errno::NOENT)
    }

    pub fn find(&mut self, address: SocketAddr) -> Option<&mut Peer> {
        self.known.get_mut(&address)
    }

    pub fn clear(&mut self) {
        self.known.clear();
        self.lookups.clear();
    }

    /// A peer has named its QP. If that is news, a route to it is looked for.
    pub fn learn(&mut self, address: SocketAddr, qp_num: u32, channel: &Arc<Channel>) {
        let Some(peer) = self.known.get_mut(&address).filter(|peer| peer.qp_num != qp_num) else {
            return;
        };
        (peer.route, peer.qp_num) = (None, NO_QP);
        self.lookups.retain(|&(_, other)| other != address);
        if qp_num == NO_QP || self.lookups.len() == MOST_LOOKUPS {
            return;
        }
        peer.qp_num = qp_num;
        let (from, to) = (any_port(peer.source), Address::Ip(address));
        let lookup = Id::create(channel, PortSpace::Udp)
            .and_then(|id| at_once(id.resolve_addr(Some(&from), &to, LOOKUP_MS)).map(|()| id));
        self.lookups
            .extend(lookup.inspect_err(|&errno| no_route(address, errno)).map(|id| (id, address)));
    }

    /// Returns whether it was about a lookup.
    pub fn handle_event(&mut self, event: &Event) -> bool {
        let Some(at) = self.lookups.iter().position(|(id, _)| id.is(event.id())) else {
            return false;
        };
        let (id, address) = self.lookups.swap_remove(at);
        let outcome = event.outcome().and_then(|()| match event.kind() {
            event::ADDR_RESOLVED => {
                at_once(id.resolve_route(LOOKUP_MS)).map(|()| self.lookups.push((id, address)))
            }
            _ => {
                let peer = self.known.get_mut(&address).ok_or(Errno::NOENT)?;
                Route::new(&id, peer.qp_num).map(|route| peer.route = Some(Arc::new(route)))
            }
        });
        outcome.unwrap_or_else(|errno| no_route(address, errno));
        true
    }
}

fn no_route(address: SocketAddr, errno: Errno) {
    log::info!("datagrams to {address} stay on UDP: {errno}");
}
