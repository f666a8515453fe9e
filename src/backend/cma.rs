//! The types and constants of `<rdma/rdma_cma.h>`, under their C names.
//!
//! C may put any integer in an enum, so fields and arguments have the `*_t` aliases, which the
//! header spells as the enums.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use super::verbs::{
    ibv_ah_attr, ibv_comp_channel, ibv_context, ibv_cq, ibv_gid, ibv_pd, ibv_qp, ibv_qp_type,
    ibv_sa_path_rec, ibv_srq, zeroed_default,
};

pub type rdma_cm_event_type_t = u32;
pub type rdma_port_space_t = u32;
pub type ibv_event_type_t = u32;
pub type be16 = u16;

/// In C an anonymous union of `src_addr`, `src_sin`, `src_sin6` and `src_storage`.
pub type rdma_source = sockaddr_storage;
/// In C an anonymous union of `dst_addr`, `dst_sin`, `dst_sin6` and `dst_storage`.
pub type rdma_destination = sockaddr_storage;

/// The bits of a service id that hold the port space.
pub const RDMA_IB_IP_PS_MASK: u64 = 0xFFFF_FFFF_FFFF_0000_u64;
/// The bits of a service id that hold the port.
pub const RDMA_IB_IP_PORT_MASK: u64 = 0xFFFF_u64;
pub const RDMA_IB_IP_PS_TCP: u64 = 0x0106_0000_u64;
pub const RDMA_IB_IP_PS_UDP: u64 = 0x0111_0000_u64;
pub const RDMA_IB_PS_IB: u64 = 0x013F_0000_u64;

/// The Q_Key of datagram QPs and multicast groups in `RDMA_PS_UDP`.
pub const RDMA_UDP_QKEY: u32 = 0x0123_4567;

/// The address is one to listen on.
pub const RAI_PASSIVE: c_int = 0x01;
/// The node is an address, not a name.
pub const RAI_NUMERICHOST: c_int = 0x02;
/// No route is wanted.
pub const RAI_NOROUTE: c_int = 0x04;
/// Read the node as an address of `ai_family`.
pub const RAI_FAMILY: c_int = 0x08;
/// Ask the subnet administrator for the service.
pub const RAI_SA: c_int = 0x10;
/// Ask the host's resolver, which is the default.
pub const RAI_DNS: c_int = 0x20;

/// The port carries management datagrams.
pub const RDMA_CORE_CAP_IB_MAD: u32 = 0x1;
/// It has a subnet management interface.
pub const RDMA_CORE_CAP_IB_SMI: u32 = 0x2;
/// It connects by the InfiniBand CM.
pub const RDMA_CORE_CAP_IB_CM: u32 = 0x4;
/// It connects by the iWARP CM.
pub const RDMA_CORE_CAP_IW_CM: u32 = 0x8;
/// It gets paths from a subnet administrator.
pub const RDMA_CORE_CAP_IB_SA: u32 = 0x10;
/// Its management datagrams are Omni-Path's.
pub const RDMA_CORE_CAP_OPA_MAD: u32 = 0x20;
/// It takes `AF_IB` addresses.
pub const RDMA_CORE_CAP_AF_IB: u32 = 0x1000;
/// Its address handles are Ethernet ones.
pub const RDMA_CORE_CAP_ETH_AH: u32 = 0x2000;
/// Its address handles are Omni-Path's.
pub const RDMA_CORE_CAP_OPA_AH: u32 = 0x4000;
/// Every packet needs a global route header.
pub const RDMA_CORE_CAP_IB_GRH_REQUIRED: u32 = 0x8000;
/// It speaks InfiniBand.
pub const RDMA_CORE_CAP_PROT_IB: u32 = 0x10_0000;
/// It speaks RoCE v1.
pub const RDMA_CORE_CAP_PROT_ROCE: u32 = 0x20_0000;
/// It speaks iWARP.
pub const RDMA_CORE_CAP_PROT_IWARP: u32 = 0x40_0000;
/// It speaks RoCE v2.
pub const RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP: u32 = 0x80_0000;
/// It carries raw Ethernet packets.
pub const RDMA_CORE_CAP_PROT_RAW_PACKET: u32 = 0x100_0000;
/// It speaks usNIC.
pub const RDMA_CORE_CAP_PROT_USNIC: u32 = 0x200_0000;

/// What an event reports.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum rdma_cm_event_type {
    RDMA_CM_EVENT_ADDR_RESOLVED,
    RDMA_CM_EVENT_ADDR_ERROR,
    RDMA_CM_EVENT_ROUTE_RESOLVED,
    RDMA_CM_EVENT_ROUTE_ERROR,
    RDMA_CM_EVENT_CONNECT_REQUEST,
    RDMA_CM_EVENT_CONNECT_RESPONSE,
    RDMA_CM_EVENT_CONNECT_ERROR,
    RDMA_CM_EVENT_UNREACHABLE,
    RDMA_CM_EVENT_REJECTED,
    RDMA_CM_EVENT_ESTABLISHED,
    RDMA_CM_EVENT_DISCONNECTED,
    RDMA_CM_EVENT_DEVICE_REMOVAL,
    RDMA_CM_EVENT_MULTICAST_JOIN,
    RDMA_CM_EVENT_MULTICAST_ERROR,
    RDMA_CM_EVENT_ADDR_CHANGE,
    RDMA_CM_EVENT_TIMEWAIT_EXIT,
    RDMA_CM_EVENT_ADDRINFO_RESOLVED,
    RDMA_CM_EVENT_ADDRINFO_ERROR,
    RDMA_CM_EVENT_USER,
    RDMA_CM_EVENT_INTERNAL,
}

/// The separate sets of port numbers. TCP is for connections, UDP and IPOIB for datagrams, and IB
/// for either.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum rdma_port_space {
    RDMA_PS_IPOIB = 0x0002,
    RDMA_PS_TCP = 0x0106,
    RDMA_PS_UDP = 0x0111,
    RDMA_PS_IB = 0x013F,
}

/// In `struct rdma_conn_param`: as many as the device and the peer allow.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum rdma_max_responder_resources {
    RDMA_MAX_RESP_RES = 0xFF,
}

/// In `struct rdma_conn_param`: as deep as the device and the peer allow.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum rdma_max_initiator_depth {
    RDMA_MAX_INIT_DEPTH = 0xFF,
}

/// The levels of `rdma_set_option`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum rdma_option_level {
    RDMA_OPTION_ID,
    RDMA_OPTION_IB,
}

/// The options of level `RDMA_OPTION_ID`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum rdma_id_option {
    /// A `uint8_t`: the type of service.
    RDMA_OPTION_ID_TOS,
    /// An `int`: share the port with other ids that do not listen.
    RDMA_OPTION_ID_REUSEADDR,
    /// An `int`: an IPv6 wildcard takes no IPv4 connections.
    RDMA_OPTION_ID_AFONLY,
    /// A `uint8_t`: the QP waits 4.096 microseconds times two to this power for an acknowledgement.
    RDMA_OPTION_ID_ACK_TIMEOUT,
}

/// The options of level `RDMA_OPTION_IB`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum rdma_ib_option {
    /// An array of `struct ibv_path_data`, in place of `rdma_resolve_route`.
    RDMA_OPTION_IB_PATH = 1,
}

/// Which fields of `struct rdma_cm_join_mc_attr_ex` are set.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum rdma_cm_join_mc_attr_mask {
    RDMA_CM_JOIN_MC_ATTR_ADDRESS = 1,
    RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS = 2,
    RDMA_CM_JOIN_MC_ATTR_RESERVED = 4,
}

/// The kinds of membership of a multicast group.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum rdma_cm_mc_join_flags {
    RDMA_MC_JOIN_FLAG_FULLMEMBER,
    RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
    RDMA_MC_JOIN_FLAG_RESERVED,
}

/// Both ends, as the port sees them.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct rdma_ib_addr {
    pub sgid: ibv_gid,
    pub dgid: ibv_gid,
    pub pkey: be16,
}

/// The addresses of the link, by its kind.
#[derive(Clone, Copy)]
#[repr(C)]
pub union rdma_link_addr {
    pub ibaddr: rdma_ib_addr,
}

/// The addresses of both ends.
///
/// cbindgen:field-names=[, , addr]
#[derive(Clone, Copy)]
#[repr(C)]
pub struct rdma_addr {
    pub src_storage: rdma_source,
    pub dst_storage: rdma_destination,
    pub addr: rdma_link_addr,
}

/// An id's addresses and paths. An iWARP route has no path.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct rdma_route {
    pub addr: rdma_addr,
    pub path_rec: *mut ibv_sa_path_rec,
    pub num_paths: c_int,
}

/// Where events wait.
#[repr(C)]
pub struct rdma_event_channel {
    /// Readable while an event waits. It may be polled, and given `O_NONBLOCK`.
    pub fd: c_int,
}

/// One end of a connection, or a listener: the counterpart of a socket.
#[repr(C)]
pub struct rdma_cm_id {
    /// The device, once an address has chosen one.
    pub verbs: *mut ibv_context,
    pub channel: *mut rdma_event_channel,
    /// The program's own. The id of a request starts with its listener's.
    pub context: *mut c_void,
    pub qp: *mut ibv_qp,
    pub route: rdma_route,
    pub ps: rdma_port_space_t,
    pub port_num: u8,
    /// On a synchronous id, the event that ended the last call. The library acknowledges it.
    pub event: *mut rdma_cm_event,
    pub send_cq_channel: *mut ibv_comp_channel,
    pub send_cq: *mut ibv_cq,
    pub recv_cq_channel: *mut ibv_comp_channel,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
    /// The QP's protection domain; until there is a QP, the device's default one.
    pub pd: *mut ibv_pd,
    pub qp_type: ibv_qp_type,
}

/// What one end tells the other while connecting.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct rdma_conn_param {
    pub private_data: *const c_void,
    pub private_data_len: u8,
    /// How many READs and atomics the peer may have outstanding.
    pub responder_resources: u8,
    /// How many READs and atomics this end may have outstanding.
    pub initiator_depth: u8,
    pub flow_control: u8,
    /// Only the connecting end's counts.
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    /// Whether the QP uses an SRQ. Read only when the id has no QP.
    pub srq: u8,
    /// Read only when the id has no QP.
    pub qp_num: u32,
}

/// How to send to a datagram QP or a multicast group.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct rdma_ud_param {
    /// In a multicast event, the context that was given to the join.
    pub private_data: *const c_void,
    pub private_data_len: u8,
    pub ah_attr: ibv_ah_attr,
    pub qp_num: u32,
    pub qkey: u32,
}

/// What came with an event: `ud` on a datagram id, `arg` in the program's own, and else `conn`.
#[derive(Clone, Copy)]
#[repr(C)]
pub union rdma_event_param {
    pub conn: rdma_conn_param,
    pub ud: rdma_ud_param,
    pub arg: u64,
}

/// An event. It and its private data last until `rdma_ack_cm_event`.
#[repr(C)]
pub struct rdma_cm_event {
    /// For a connect request, a new id that the program now owns.
    pub id: *mut rdma_cm_id,
    /// Set only for a connect request.
    pub listen_id: *mut rdma_cm_id,
    pub event: rdma_cm_event_type_t,
    /// Zero, a negative error number, or a positive code of the transport's.
    pub status: c_int,
    pub param: rdma_event_param,
}

/// A question to `rdma_getaddrinfo`, or one of its answers.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct rdma_addrinfo {
    pub ai_flags: c_int,
    pub ai_family: c_int,
    pub ai_qp_type: c_int,
    pub ai_port_space: c_int,
    pub ai_src_len: socklen_t,
    pub ai_dst_len: socklen_t,
    pub ai_src_addr: *mut sockaddr,
    pub ai_dst_addr: *mut sockaddr,
    pub ai_src_canonname: *mut c_char,
    pub ai_dst_canonname: *mut c_char,
    pub ai_route_len: usize,
    /// A value for `RDMA_OPTION_IB_PATH`.
    pub ai_route: *mut c_void,
    pub ai_connect_len: usize,
    /// Bytes that go in front of the private data of `rdma_connect`.
    pub ai_connect: *mut c_void,
    pub ai_next: *mut rdma_addrinfo,
}

/// How to join a multicast group.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct rdma_cm_join_mc_attr_ex {
    /// Bits of `enum rdma_cm_join_mc_attr_mask`. Both fields must be set.
    pub comp_mask: u32,
    /// One of `enum rdma_cm_mc_join_flags`.
    pub join_flags: u32,
    pub addr: *mut sockaddr,
}

zeroed_default!(rdma_cm_id, rdma_cm_event, rdma_conn_param, rdma_addrinfo);
