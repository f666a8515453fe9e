//! The subnet administrator of the built-in InfiniBand fabric.
//!
//! Its answers follow from the question and the ports alone, so each process can hold a copy of it
//! and all agree.

use std::net::IpAddr;

use super::{PACKET_LIFETIME, default_gid, pkey_index};
use crate::backend::{Address, PortCaps, PortSpace};
use crate::soft::link::owner::digest;
use crate::soft::port::{MULTICAST_LIDS, Port, Ports};
use crate::sys::random::Random;
use crate::sys::{Errno, Result};
use crate::wire::Gid;
use crate::wire::mad::{EXACTLY, MemberRecord, PathRecord};

/// The Q_Key of the IPoIB broadcast group (RFC 4391, section 4.1).
pub const BROADCAST_QKEY: u32 = 0x0b1b;

/// `IBV_RATE_100_GBPS`.
const RATE: u8 = 16;
const LINK_LOCAL_SCOPE: u8 = 2;
/// The signature of an MGID that the administrator chose (InfiniBand volume 1, section 15.2.5.17.2).
const ASSIGNED: [u8; 2] = [0xa0, 0x1b];

/// Completes a query that names two GIDs and a P_Key. Like Linux, it gives `EINVAL` for no path.
pub fn path(ports: &Ports, query: PathRecord) -> Result<PathRecord> {
    let from = member(ports, query.sgid, query.pkey)?;
    let to = member(ports, query.dgid, query.pkey)?;
    Ok(PathRecord {
        slid: from.lid,
        dlid: to.lid,
        reversible: true,
        mtu_selector: EXACTLY,
        mtu: from.mtu.min(to.mtu) as u8,
        rate_selector: EXACTLY,
        rate: RATE,
        lifetime_selector: EXACTLY,
        lifetime: PACKET_LIFETIME,
        ..query
    })
}

/// Joins a group, making it if need be. A zero MGID asks for a new group.
pub fn join(ports: &Ports, random: &mut Random, wanted: MemberRecord) -> Result<MemberRecord> {
    let port = member(ports, wanted.port_gid, wanted.pkey)?;
    let mgid = match wanted.mgid {
        Gid::ZERO => {
            let group = u64::from(random.next_u32()) << 32 | u64::from(random.next_u32());
            group_gid(ASSIGNED, wanted.pkey, group.into())
        }
        mgid if mgid.0[0] == 0xff => mgid,
        _ => return Err(Errno::INVAL),
    };
    Ok(MemberRecord {
        mgid,
        mlid: MULTICAST_LIDS.start + (digest(mgid) % MULTICAST_LIDS.len() as u64) as u16,
        mtu_selector: EXACTLY,
        mtu: port.mtu as u8,
        rate_selector: EXACTLY,
        rate: RATE,
        lifetime_selector: EXACTLY,
        lifetime: PACKET_LIFETIME,
        scope: mgid.0[1] & 0xf,
        ..wanted
    })
}

/// The MGID of a group address (RFC 4391, section 4). `RDMA_PS_UDP` keeps apart from IPoIB's groups.
pub fn mgid(group: &Address, space: PortSpace, pkey: u16) -> Gid {
    let mapped = |version, group| {
        group_gid([version, if space == PortSpace::Udp { 0x01 } else { 0x1b }], pkey, group)
    };
    match group {
        Address::Ib(address) => address.gid,
        Address::Ip(address) => match address.ip() {
            ip if ip.is_unspecified() => Gid::ZERO,
            IpAddr::V4(v4) => mapped(0x40, u128::from(v4.to_bits() & 0x0fff_ffff)),
            IpAddr::V6(v6) if v6.is_multicast() && v6.octets()[2..4] == ASSIGNED => {
                Gid(v6.octets())
            }
            IpAddr::V6(v6) => mapped(0x60, v6.to_bits()),
        },
    }
}

/// A transient link-local MGID that ends in the low 80 bits of `group`.
fn group_gid(signature: [u8; 2], pkey: u16, group: u128) -> Gid {
    let mut gid = group.to_be_bytes();
    gid[..2].copy_from_slice(&[0xff, 0x10 | LINK_LOCAL_SCOPE]);
    gid[2..4].copy_from_slice(&signature);
    gid[4..6].copy_from_slice(&pkey.to_be_bytes());
    Gid(gid)
}

/// The active port of the subnet that has a GID and is in a partition.
fn member(ports: &Ports, gid: Gid, pkey: u16) -> Result<&Port> {
    let mut subnet =
        ports.ports().filter(|port| port.caps.contains(PortCaps::IB_SA) && port.active);
    subnet
        .find(|port| default_gid(port) == gid && pkey_index(port, pkey).is_some())
        .ok_or(Errno::INVAL)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::soft::reactor::Reactor;

    fn subnet() -> (Ports, [Gid; 2]) {
        let mut ports = Ports::new(&Reactor::new().unwrap(), &[]).unwrap();
        ports.add_device([(PortCaps::INFINIBAND, None), (PortCaps::INFINIBAND, None)]);
        let gids = [0, 1].map(|index| default_gid(&ports.devices()[0].ports[index]));
        (ports, gids)
    }

    #[test]
    fn a_path_needs_both_ports_in_the_partition() {
        let (ports, [sgid, dgid]) = subnet();
        let query = PathRecord { sgid, dgid, pkey: 0xffff, ..PathRecord::default() };
        assert_eq!(path(&ports, query).map(|path| (path.slid, path.dlid)), Ok((2, 3)));
        assert_eq!(path(&ports, PathRecord { pkey: 0x8001, ..query }), Err(Errno::INVAL));
        assert_eq!(path(&ports, PathRecord { dgid: Gid::new(1, 1), ..query }), Err(Errno::INVAL));
    }

    #[test]
    fn a_new_group_can_be_joined_by_its_ipv6_form() {
        let (ports, [first, second]) = subnet();
        let join = |port_gid, mgid| {
            let wanted = MemberRecord { mgid, port_gid, pkey: 0xffff, ..MemberRecord::default() };
            join(&ports, &mut Random::default(), wanted).unwrap()
        };
        let made = join(first, Gid::ZERO);
        let address = Address::Ip((made.mgid.ip(), 0).into());
        let joined = join(second, mgid(&address, PortSpace::Udp, 0xffff));
        assert_eq!((joined.mgid, joined.mlid), (made.mgid, made.mlid));
        assert!((0xc000..0xffff).contains(&made.mlid));
    }

    #[test]
    fn ip_groups_map_as_in_ipoib() {
        let map = |ip: &str, space| mgid(&Address::Ip(ip.parse().unwrap()), space, 0xffff);
        assert_eq!(map("224.0.0.2:0", PortSpace::Ipoib).to_string(), "ff12:401b:ffff::2");
        assert_eq!(map("239.1.2.3:0", PortSpace::Udp).to_string(), "ff12:4001:ffff::f01:203");
        assert_eq!(map("[ff02::2]:0", PortSpace::Ipoib).to_string(), "ff12:601b:ffff::2");
    }
}
