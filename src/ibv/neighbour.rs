//! The Ethernet address behind an IP address, as far as the kernel knows it.

use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::sys::{Errno, Fd, Result};

const HEADER: usize = 16;
/// The sizes of `struct ndmsg` and `struct ifinfomsg`.
const NEIGHBOUR: usize = 12;
const LINK: usize = 16;

/// The address of a group, of this host's `interface`, or of a neighbour on that interface.
pub fn mac(interface: u32, ip: IpAddr) -> Result<[u8; 6]> {
    let (family, octets) = match ip {
        IpAddr::V4(ip) => (AddressFamily::INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (AddressFamily::INET6, ip.octets().to_vec()),
    };
    match octets[..] {
        [_, b, c, d] if ip.is_multicast() => return Ok([0x01, 0x00, 0x5e, b & 0x7f, c, d]),
        [.., a, b, c, d] if ip.is_multicast() => return Ok([0x33, 0x33, a, b, c, d]),
        _ => {}
    }
    let mut request = vec![0; 4];
    request.extend(interface.to_ne_bytes());
    if is_local(family, ip, interface)? {
        request.resize(LINK, 0);
        return ask(libc::RTM_GETLINK, &request, LINK, libc::IFLA_ADDRESS);
    }
    request[0] = family.as_raw() as u8;
    request.resize(NEIGHBOUR, 0);
    request.extend((4 + octets.len() as u16).to_ne_bytes());
    request.extend(libc::NDA_DST.to_ne_bytes());
    request.extend(octets);
    ask(libc::RTM_GETNEIGH, &request, NEIGHBOUR, libc::NDA_LLADDR)
}

fn socket(family: AddressFamily) -> Result<Fd> {
    Fd::open(|| rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None))
}

fn is_local(family: AddressFamily, ip: IpAddr, interface: u32) -> Result<bool> {
    let mut address = SocketAddr::new(ip, 0);
    if let SocketAddr::V6(address) = &mut address {
        address.set_scope_id(interface);
    }
    Ok(rustix::net::bind(socket(family)?, &address).is_ok())
}

/// Makes one routing request, and finds an attribute after the answer's `fixed` part.
fn ask(kind: u16, request: &[u8], fixed: usize, attribute: u16) -> Result<[u8; 6]> {
    let mut message = ((HEADER + request.len()) as u32).to_ne_bytes().to_vec();
    message.extend(kind.to_ne_bytes());
    message.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    message.resize(HEADER, 0);
    message.extend(request);
    let netlink = socket(AddressFamily::NETLINK)?;
    rustix::net::send(&netlink, &message, SendFlags::empty())?;
    let mut answer = vec![0; 8192];
    let (length, _) = rustix::net::recv(&netlink, &mut answer[..], RecvFlags::DONTWAIT)?;
    let refused = answer[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes();
    let attributes = answer[..length].get(HEADER + fixed..).filter(|_| !refused);
    attributes.and_then(|attributes| find(attributes, attribute)).ok_or(Errno::HOSTUNREACH)
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<[u8; 6]> {
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) == wanted {
            return value.try_into().ok();
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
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
