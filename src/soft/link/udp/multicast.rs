//! The host's memberships of IP multicast groups, on behalf of this process's QPs.
//!
//! Once any socket has joined a group, every socket on port 4791 gets its packets. The kernel lets
//! one socket join only a few groups, so memberships are held by as many idle sockets as it takes.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

use crate::backend::PortCaps;
use crate::soft::port::Ports;
use crate::sys::Result;
use crate::sys::udp::Socket;
use crate::wire::Gid;

#[derive(Default)]
pub struct Memberships {
    /// Each with whether it is for IPv6.
    holders: Vec<(bool, Socket)>,
    /// For a device and a group, each interface with the holder that has joined there.
    groups: FxHashMap<(u8, Gid), Vec<(u32, usize)>>,
}

impl Memberships {
    /// Joins on every interface that the device's RoCE ports take addresses from.
    pub fn join(&mut self, ports: &Ports, device: u8, group: Gid) {
        let covered = |interface| {
            let mut own = ports.ports().filter(|port| port.id.device == device);
            own.any(|port| port.caps.contains(PortCaps::ETH_AH) && port.covers(interface))
        };
        let usable = |interface| {
            ports.host.addresses().iter().any(|address| {
                address.interface == interface && address.ip.is_ipv6() == group.ip().is_ipv6()
            })
        };
        let interfaces = ports.host.interfaces().iter();
        for interface in interfaces.filter(|it| covered(it.index) && usable(it.index)) {
            match self.hold(group.ip(), interface.index) {
                Ok(holder) => {
                    self.groups.entry((device, group)).or_default().push((interface.index, holder));
                }
                Err(errno) => log::warn!("cannot join {group} on {}: {errno}", interface.name),
            }
        }
    }

    pub fn leave(&mut self, device: u8, group: Gid) {
        for (interface, holder) in self.groups.remove(&(device, group)).into_iter().flatten() {
            // It fails only when the interface has gone, and the membership with it.
            let _ = self.holders[holder].1.set_membership(group.ip(), interface, false);
        }
        if self.groups.is_empty() {
            self.holders.clear();
        }
    }

    fn hold(&mut self, group: IpAddr, interface: u32) -> Result<usize> {
        let join = |socket: &Socket| socket.set_membership(group, interface, true);
        let takes =
            |holder: &(bool, Socket)| holder.0 == group.is_ipv6() && join(&holder.1).is_ok();
        if let Some(holder) = self.holders.iter().position(takes) {
            return Ok(holder);
        }
        let socket = Socket::unbound(group.is_ipv6())?;
        join(&socket)?;
        self.holders.push((group.is_ipv6(), socket));
        Ok(self.holders.len() - 1)
    }
}
