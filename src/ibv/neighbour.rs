//! The Ethernet address behind an IP address, as far as the kernel knows it.

#![forbid(unsafe_code)]

use std::net::IpAddr;

use crate::sys::netlink::Netlink;
use crate::sys::{Errno, Result};

/// The address of a group, of this host's `interface`, or of the next hop from there to `ip`.
pub fn mac(interface: u32, ip: IpAddr) -> Result<[u8; 6]> {
    if ip.is_multicast() {
        return Ok(of_group(ip));
    }
    let netlink = Netlink::new()?;
    let found = if netlink.addresses()?.iter().any(|local| local.ip == ip && !local.tentative) {
        netlink.interfaces()?.iter().find(|link| link.index == interface).map(|link| link.mac)
    } else {
        let gateway = netlink.route(None, ip, interface).ok().and_then(|route| route.gateway);
        netlink.neighbour_mac(interface, gateway.unwrap_or(ip)).unwrap_or_default()
    };
    found.ok_or(Errno::HOSTUNREACH)
}

/// RFC 1112, section 6.4, and RFC 2464, section 7.
fn of_group(group: IpAddr) -> [u8; 6] {
    match group {
        IpAddr::V4(group) => {
            let [_, b, c, d] = group.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOOPBACK: u32 = 1;

    #[test]
    fn groups_local_addresses_and_strangers() {
        let of = |ip: &str| mac(LOOPBACK, ip.parse().unwrap());
        assert_eq!(of("239.129.2.3"), Ok([1, 0, 0x5e, 1, 2, 3]));
        assert_eq!(of("ff0e::102:304"), Ok([0x33, 0x33, 1, 2, 3, 4]));
        assert_eq!(of("127.0.0.1"), Ok([0; 6]));
        assert_eq!(of("203.0.113.77"), Err(Errno::HOSTUNREACH));
    }
}
