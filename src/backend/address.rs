//! The socket addresses that an id can have.

use std::fmt;
use std::net::{SocketAddr, SocketAddrV6};
use std::{ptr, slice};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use smallvec::SmallVec;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::cma::{RDMA_IB_IP_PORT_MASK, RDMA_IB_IP_PS_MASK};
use super::ib::{ib_addr, sockaddr_ib};
use crate::wire::Gid;

pub const AF_IB: u16 = 27;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// `AF_INET` or `AF_INET6`. The flow information is as it lies in `sin6_flowinfo`: big-endian.
    Ip(SocketAddr),
    Ib(IbAddress),
}

/// `struct sockaddr_ib`, with its numbers in host byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IbAddress {
    pub pkey: u16,
    pub flow_info: u32,
    pub gid: Gid,
    pub service_id: u64,
    pub service_id_mask: u64,
    pub scope_id: u64,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Ib(address) => write!(f, "GID {} service {:#x}", address.gid, address.service_id),
        }
    }
}

impl Address {
    pub fn family(&self) -> u16 {
        match self {
            Self::Ip(SocketAddr::V4(_)) => libc::AF_INET as u16,
            Self::Ip(SocketAddr::V6(_)) => libc::AF_INET6 as u16,
            Self::Ib(_) => AF_IB,
        }
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib(address) => (address.service_id & address.service_id_mask) as u16,
        }
    }

    /// The size of a family's `sockaddr`, if an id can have one.
    fn size_of_family(family: u16) -> Option<usize> {
        match i32::from(family) {
            libc::AF_INET => Some(size_of::<sockaddr_in>()),
            libc::AF_INET6 => Some(size_of::<sockaddr_in6>()),
            _ => (family == AF_IB).then_some(size_of::<sockaddr_ib>()),
        }
    }

    /// Reads the `sockaddr` that `bytes` begin with.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (family, rest) = bytes.split_first_chunk()?;
        let (port, rest) = rest.split_first_chunk()?;
        let (family, port) = (u16::from_ne_bytes(*family), u16::from_be_bytes(*port));
        bytes.get(..Self::size_of_family(family)?)?;
        let (word, rest) = rest.split_first_chunk::<4>()?;
        Some(match i32::from(family) {
            libc::AF_INET => Self::Ip((*word, port).into()),
            libc::AF_INET6 => {
                let (ip, rest) = rest.split_first_chunk::<16>()?;
                let (flow, scope) = (*word, *rest.first_chunk()?);
                let [flow, scope] = [flow, scope].map(u32::from_ne_bytes);
                Self::Ip(SocketAddrV6::new((*ip).into(), port, flow, scope).into())
            }
            _ => Self::Ib(sockaddr_ib::read_from_prefix(bytes).ok()?.0.into()),
        })
    }

    /// The bytes of its `sockaddr`.
    pub fn to_bytes(&self) -> SmallVec<[u8; size_of::<sockaddr_ib>()]> {
        let (mut bytes, mut len) = ([0; size_of::<sockaddr_ib>()], 0);
        let (family, port) = (self.family().to_ne_bytes(), self.port().to_be_bytes());
        let mut put = |field: &[u8]| {
            bytes[len..][..field.len()].copy_from_slice(field);
            len += field.len();
        };
        match self {
            Self::Ip(SocketAddr::V4(v4)) => {
                put([family, port].as_flattened());
                put(&v4.ip().octets());
                put(&[0; 8]);
            }
            Self::Ip(SocketAddr::V6(v6)) => {
                put([family, port].as_flattened());
                put(&v6.flowinfo().to_ne_bytes());
                put(&v6.ip().octets());
                put(&v6.scope_id().to_ne_bytes());
            }
            Self::Ib(ib) => put(sockaddr_ib::from(*ib).as_bytes()),
        }
        SmallVec::from_buf_and_len(bytes, len)
    }

    /// Reads a program's address. `None` for NULL, and for a family that no id can have.
    ///
    /// # Safety
    /// `address` is NULL or points to a whole `sockaddr` of the family that it names.
    pub unsafe fn read(address: *const sockaddr) -> Option<Self> {
        if address.is_null() {
            return None;
        }
        // SAFETY: every `sockaddr` begins with its family, which gives its size.
        Self::parse(unsafe {
            let size = Self::size_of_family(address.cast::<u16>().read_unaligned())?;
            slice::from_raw_parts(address.cast(), size)
        })
    }

    pub fn load(storage: &sockaddr_storage) -> Option<Self> {
        // SAFETY: the storage is large enough for every family.
        unsafe { Self::read(ptr::from_ref(storage).cast()) }
    }

    pub fn store(&self, storage: &mut sockaddr_storage) {
        let bytes = self.to_bytes();
        // SAFETY: the storage is large enough for every family, and holds only integers.
        unsafe { ptr::from_mut(storage).cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
    }
}

impl IbAddress {
    /// An address in the default partition. A port space or a port of zero means any.
    pub fn new(gid: Gid, port_space: i32, port: u16) -> Self {
        let covers = |given: bool, mask: u64| if given { mask } else { 0 };
        Self {
            pkey: u16::MAX,
            gid,
            service_id: u64::from(port_space as u32) << 16 | u64::from(port),
            service_id_mask: covers(port_space != 0, RDMA_IB_IP_PS_MASK)
                | covers(port != 0, RDMA_IB_IP_PORT_MASK),
            ..Self::default()
        }
    }
}

impl From<sockaddr_ib> for IbAddress {
    fn from(address: sockaddr_ib) -> Self {
        Self {
            pkey: u16::from_be(address.sib_pkey),
            flow_info: u32::from_be(address.sib_flowinfo),
            gid: transmute!(address.sib_addr),
            service_id: u64::from_be(address.sib_sid),
            service_id_mask: u64::from_be(address.sib_sid_mask),
            scope_id: address.sib_scope_id,
        }
    }
}

impl From<IbAddress> for sockaddr_ib {
    fn from(address: IbAddress) -> Self {
        Self {
            sib_family: AF_IB,
            sib_pkey: address.pkey.to_be(),
            sib_flowinfo: address.flow_info.to_be(),
            sib_addr: ib_addr { ib_u: transmute!(address.gid) },
            sib_sid: address.service_id.to_be(),
            sib_sid_mask: address.service_id_mask.to_be(),
            sib_scope_id: address.scope_id,
        }
    }
}

#[cfg(test)]
mod tests {
    use socket2::SockAddr;

    use super::*;

    #[test]
    fn ip_addresses_have_the_layout_of_libc() {
        let v6 = SocketAddrV6::new("fe80::1".parse().unwrap(), 7471, 0x0102_0304, 9);
        for ip in ["192.0.2.1:7471".parse().unwrap(), SocketAddr::V6(v6)] {
            let theirs = SockAddr::from(ip);
            // SAFETY: it is a whole socket address.
            assert_eq!(unsafe { Address::read(theirs.as_ptr().cast()) }, Some(Address::Ip(ip)));
            let bytes = Address::Ip(ip).to_bytes();
            assert_eq!(bytes.len(), theirs.len() as usize);
            assert_eq!(Address::parse(&bytes), Some(Address::Ip(ip)));
        }
    }

    #[test]
    fn an_infiniband_address_is_big_endian() {
        let ib = IbAddress { pkey: 0x8001, service_id: 0x0106_1d2f, ..IbAddress::default() };
        let bytes = Address::Ib(ib).to_bytes();
        assert_eq!((&bytes[2..4], &bytes[28..32]), (&[0x80, 1][..], &[1, 6, 0x1d, 0x2f][..]));
        assert_eq!(Address::parse(&bytes), Some(Address::Ib(ib)));
    }

    #[test]
    fn other_families_and_short_addresses_are_refused() {
        assert_eq!(Address::parse(&[0; 128]), None);
        let bytes = Address::Ip("[::1]:1".parse().unwrap()).to_bytes();
        assert_eq!(Address::parse(&bytes[..27]), None);
    }
}
