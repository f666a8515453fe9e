//! The arguments and results of [`super::Backend`].

use std::os::fd::RawFd;

use super::Address;
use super::cma::rdma_port_space::*;
use super::verbs::{ibv_ah_attr, ibv_sa_path_rec};
use crate::wire::Gid;

/// A back end's name for an id, with the channel that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id {
    pub channel: RawFd,
    pub handle: u64,
}

/// A back end's name for one multicast join.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership(pub u64);

/// `enum rdma_port_space`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u16)]
pub enum PortSpace {
    Ipoib = RDMA_PS_IPOIB as u16,
    Tcp = RDMA_PS_TCP as u16,
    Udp = RDMA_PS_UDP as u16,
    Ib = RDMA_PS_IB as u16,
}

impl PortSpace {
    pub fn from_raw(raw: u32) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|&space| space as u32 == raw)
    }
}

/// `enum rdma_cm_event_type`.
pub mod event {
    use crate::backend::cma::rdma_cm_event_type::*;

    pub const ADDR_RESOLVED: u32 = RDMA_CM_EVENT_ADDR_RESOLVED as u32;
    pub const ADDR_ERROR: u32 = RDMA_CM_EVENT_ADDR_ERROR as u32;
    pub const ROUTE_RESOLVED: u32 = RDMA_CM_EVENT_ROUTE_RESOLVED as u32;
    pub const ROUTE_ERROR: u32 = RDMA_CM_EVENT_ROUTE_ERROR as u32;
    pub const CONNECT_REQUEST: u32 = RDMA_CM_EVENT_CONNECT_REQUEST as u32;
    pub const CONNECT_RESPONSE: u32 = RDMA_CM_EVENT_CONNECT_RESPONSE as u32;
    pub const CONNECT_ERROR: u32 = RDMA_CM_EVENT_CONNECT_ERROR as u32;
    pub const UNREACHABLE: u32 = RDMA_CM_EVENT_UNREACHABLE as u32;
    pub const REJECTED: u32 = RDMA_CM_EVENT_REJECTED as u32;
    pub const ESTABLISHED: u32 = RDMA_CM_EVENT_ESTABLISHED as u32;
    pub const DISCONNECTED: u32 = RDMA_CM_EVENT_DISCONNECTED as u32;
    pub const DEVICE_REMOVAL: u32 = RDMA_CM_EVENT_DEVICE_REMOVAL as u32;
    pub const MULTICAST_JOIN: u32 = RDMA_CM_EVENT_MULTICAST_JOIN as u32;
    pub const MULTICAST_ERROR: u32 = RDMA_CM_EVENT_MULTICAST_ERROR as u32;
    pub const ADDR_CHANGE: u32 = RDMA_CM_EVENT_ADDR_CHANGE as u32;
    pub const TIMEWAIT_EXIT: u32 = RDMA_CM_EVENT_TIMEWAIT_EXIT as u32;
    pub const ADDRINFO_RESOLVED: u32 = RDMA_CM_EVENT_ADDRINFO_RESOLVED as u32;
    pub const ADDRINFO_ERROR: u32 = RDMA_CM_EVENT_ADDRINFO_ERROR as u32;
    pub const USER: u32 = RDMA_CM_EVENT_USER as u32;
    pub const INTERNAL: u32 = RDMA_CM_EVENT_INTERNAL as u32;
}

/// Enhanced connection establishment: a vendor's options. Vendor zero means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    pub vendor_id: u32,
    pub options: u32,
}

/// What one end tells the other while connecting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConnParam {
    pub private_data: Vec<u8>,
    pub qp_num: u32,
    pub qkey: u32,
    pub srq: bool,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
}

/// How to reach a datagram QP or a multicast group.
#[derive(Clone, Debug, Default)]
pub struct UdParam {
    pub private_data: Vec<u8>,
    pub ah_attr: ibv_ah_attr,
    pub qp_num: u32,
    pub qkey: u32,
}

#[derive(Clone, Debug, Default)]
pub enum Param {
    #[default]
    None,
    Conn(ConnParam),
    Ud(UdParam),
    /// The value that the program gave to its own event.
    Arg(u64),
}

#[derive(Clone, Debug, Default)]
pub struct Event {
    /// Whose it is: the id's, the membership's, or for a connect request the listener's.
    pub uid: u64,
    /// The id's handle; for a connect request, the new id's, which is on the listener's channel.
    pub handle: u64,
    /// One of [`event`].
    pub kind: u32,
    pub status: i32,
    pub param: Param,
    pub ece: Ece,
}

/// The port that an id is bound to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attachment {
    /// The node GUID, in network byte order, as `ibv_get_device_guid` gives it.
    pub guid: u64,
    /// As `ibv_get_device_index` gives it, where the back end knows it.
    pub device_index: Option<u32>,
    pub port_num: u8,
}

#[derive(Clone, Debug, Default)]
pub struct Route {
    pub source: Option<Address>,
    pub destination: Option<Address>,
    pub attachment: Option<Attachment>,
    pub sgid: Gid,
    pub dgid: Gid,
    /// In host byte order.
    pub pkey: u16,
    pub paths: Vec<ibv_sa_path_rec>,
}

bitflags::bitflags! {
    /// The parts of a [`Route`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Parts: u8 {
        /// Both addresses, the attachment and the pkey.
        const ADDRESSES = 1;
        const GIDS = 2;
        const PATHS = 4;
    }
}

/// A service that is registered with the subnet administrator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service<'a> {
    Id(u64),
    Name(&'a [u8]),
}
