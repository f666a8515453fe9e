//! What is written to `/dev/infiniband/rdma_cm`: the layouts of `<rdma/rdma_user_cm.h>`.
//!
//! A kernel reads as much of a command as it knows, so the newest layout suits them all.

#![forbid(unsafe_code)]

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::backend::{self, Address};
use crate::sys::{Errno, Result};

/// Room for a `sockaddr_in6`.
pub type IpRoom = [u8; 28];
/// Room for any `sockaddr`.
pub type AnyRoom = [u8; 128];
pub type DataRoom = [u8; 256];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    CreateId = 0,
    DestroyId = 1,
    BindIp = 2,
    ResolveIp = 3,
    ResolveRoute = 4,
    QueryRoute = 5,
    Connect = 6,
    Listen = 7,
    Accept = 8,
    Reject = 9,
    Disconnect = 10,
    InitQpAttr = 11,
    GetEvent = 12,
    SetOption = 14,
    Notify = 15,
    JoinIp = 16,
    Leave = 17,
    MigrateId = 18,
    Query = 19,
    Bind = 20,
    ResolveAddr = 21,
    Join = 22,
    ResolveService = 23,
    WriteEvent = 24,
}

/// What [`Op::Query`] can ask for.
#[derive(Clone, Copy)]
pub enum Topic {
    Addresses,
    Paths,
    Gids,
    Services,
}

/// Declares structs that cross to or from the kernel as plain bytes.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}
pub(super) use layouts;

layouts! {
    Header { op: u32, command_len: u16, reply_len: u16 }
    /// A command that is an id and one number.
    Plain { id: u32, value: u32 }
    /// The same, with the address of room for a reply.
    Question { reply: u64, id: u32, value: u32 }
    CreateId { uid: u64, reply: u64, space: u16, qp_type: u8, reserved: [u8; 5] }
    BindIp { reply: u64, address: IpRoom, id: u32 }
    Bind { id: u32, len: u16, reserved: u16, address: AnyRoom }
    ResolveIp { from: IpRoom, to: IpRoom, id: u32, timeout_ms: i32 }
    ResolveAddr {
        id: u32, timeout_ms: i32, from_len: u16, to_len: u16, reserved: u32,
        from: AnyRoom, to: AnyRoom,
    }
    Ece { vendor_id: u32, options: u32 }
    ConnParam {
        qp_num: u32, qkey: u32, data: DataRoom, data_len: u8, srq: u8, responder_resources: u8,
        initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8, valid: u8,
    }
    /// Kernels before 5.8 stop short of `ece`.
    Connect { param: ConnParam, id: u32, reserved: u32, ece: Ece }
    Accept { uid: u64, answer: Connect }
    Reject { id: u32, data_len: u8, reason: u8, reserved: [u8; 2], data: DataRoom }
    SetOption { value: u64, id: u32, level: i32, name: i32, len: u32 }
    JoinIp { reply: u64, uid: u64, group: IpRoom, id: u32 }
    Join { reply: u64, uid: u64, id: u32, len: u16, send_only: u16, group: AnyRoom }
    ResolveService {
        id: u32, reserved: u32, service_id: u64, name: [u8; 64], by: u32, padding: u32,
    }
    WriteEvent { id: u32, reserved: u32, kind: u32, status: i32, arg: u64, padding: [u8; 296] }
}

/// `bytes`, with zeros after them.
pub fn padded<const N: usize>(bytes: &[u8]) -> Result<[u8; N]> {
    let mut room = [0; N];
    room.get_mut(..bytes.len()).ok_or(Errno::INVAL)?.copy_from_slice(bytes);
    Ok(room)
}

/// An address in a room of its own, and its length.
pub fn address<const N: usize>(address: Option<&Address>) -> Result<([u8; N], u16)> {
    let bytes = address.map(Address::to_bytes).unwrap_or_default();
    Ok((padded(&bytes)?, bytes.len() as u16))
}

pub fn private_data(data: &[u8]) -> Result<(DataRoom, u8)> {
    Ok((padded(data)?, data.len().try_into().map_err(|_| Errno::INVAL)?))
}

impl Connect {
    pub fn new(id: u32, param: &backend::ConnParam, ece: backend::Ece) -> Result<Self> {
        let (data, data_len) = private_data(&param.private_data)?;
        let param = ConnParam {
            qp_num: param.qp_num,
            qkey: param.qkey,
            data,
            data_len,
            srq: param.srq.into(),
            responder_resources: param.responder_resources,
            initiator_depth: param.initiator_depth,
            flow_control: param.flow_control,
            retry_count: param.retry_count,
            rnr_retry_count: param.rnr_retry_count,
            valid: 1,
        };
        let ece = Ece { vendor_id: ece.vendor_id, options: ece.options };
        Ok(Self { param, id, reserved: 0, ece })
    }
}

impl ResolveService {
    pub fn new(id: u32, service: backend::Service<'_>) -> Result<Self> {
        const BY_ID: u32 = 1;
        const BY_NAME: u32 = 2;
        let blank = Self { id, ..Self::new_zeroed() };
        Ok(match service {
            backend::Service::Id(service_id) => Self { service_id, by: BY_ID, ..blank },
            backend::Service::Name(name) => Self { name: padded(name)?, by: BY_NAME, ..blank },
        })
    }
}
