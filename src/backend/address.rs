//! The socket addresses that an id can have.

use std::net::SocketAddr;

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
}
