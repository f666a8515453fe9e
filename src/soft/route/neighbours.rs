//! Whether the next hop answers ARP or neighbour discovery, without which no address is resolved.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use crate::soft::port::Host;
use crate::sys::netlink::Neighbour;
use crate::sys::{Fd, Result};

/// How long an answer is believed without asking the kernel again.
const FRESH_FOR: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 4096;
const DISCARD_PORT: u16 = 9;

/// The first step from `source` to `destination`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub interface: u32,
    pub address: IpAddr,
    pub source: IpAddr,
    pub destination: IpAddr,
}

#[derive(Default)]
pub struct Neighbours(FxHashMap<(u32, IpAddr), Instant>);

impl Neighbours {
    /// Whether the hop has answered. If not, the kernel is asking it: try again soon.
    pub fn reach(&mut self, host: &Host, hop: &NextHop, now: Instant) -> bool {
        let key = (hop.interface, hop.address);
        if self.0.get(&key).is_some_and(|&until| now < until) {
            return true;
        }
        let answered = match host.neighbour(hop.interface, hop.address) {
            Neighbour::Known => true,
            Neighbour::Asked => false,
            // Where nothing can be sent, connecting will say why.
            Neighbour::Unknown => provoke(hop).is_err(),
        };
        if answered {
            if self.0.len() == MAX_REMEMBERED {
                self.0.clear();
            }
            self.0.insert(key, now + FRESH_FOR);
        }
        answered
    }
}

/// Without privileges, only a packet makes the kernel ask: so this sends an empty one.
fn provoke(hop: &NextHop) -> Result<()> {
    let at = |ip, port| match ip {
        IpAddr::V4(v4) => SocketAddr::from((v4, port)),
        IpAddr::V6(v6) => SocketAddrV6::new(v6, port, 0, hop.interface).into(),
    };
    let family = if hop.source.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = Fd::open(|| net::socket_with(family, SocketType::DGRAM, flags, None))?;
    net::bind(&socket, &at(hop.source, 0))?;
    net::sendto(&socket, &[], SendFlags::empty(), &at(hop.destination, DISCARD_PORT)).map(drop)
}
