//! What the kernel writes back, and what it means.
//!
//! An older kernel fills in only the start of a reply, so each begins as the value that means
//! "not known".

#![forbid(unsafe_code)]

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::commands::{AnyRoom, ConnParam, DataRoom, Ece, IpRoom, layouts};
use crate::backend::cma::be16;
use crate::backend::verbs::ibv_sa_path_rec;
use crate::backend::verbs::marshal::{ib_user_path_rec, ib_uverbs_ah_attr};
use crate::backend::{
    self, Address, Attachment, IbAddress, PackedPath, Param, Route, UdParam, event,
};
use crate::wire::Gid;

const NO_INDEX: u32 = u32::MAX;

layouts! {
    Datagram {
        qp_num: u32, qkey: u32, ah: ib_uverbs_ah_attr, data: DataRoom, data_len: u8,
        padding: [u8; 7],
    }
    /// Kernels before 5.8 stop short of `ece`.
    Event {
        uid: u64, id: u32, kind: u32, status: i32, param: [u8; size_of::<Datagram>()],
        reserved: u32, ece: Ece,
    }
    /// Kernels before 5.8 stop short of `device_index`.
    Addresses {
        guid: u64, port_num: u8, reserved: u8, pkey: be16, source_len: u16, destination_len: u16,
        source: AnyRoom, destination: AnyRoom, device_index: u32, padding: u32,
    }
    Paths { count: u32, reserved: u32, paths: [PackedPath; 6] }
    /// All that a kernel without `AF_IB` tells of an id.
    IpRoute {
        guid: u64, paths: [ib_user_path_rec; 2], source: IpRoom, destination: IpRoom,
        count: u32, port_num: u8, reserved: [u8; 3], device_index: u32, padding: u32,
    }
    /// A subnet administrator's service record, big-endian.
    ServiceRecord { service_id: u64, gid: Gid, pkey: be16, rest: [u8; 150] }
}

/// A device's GUID may be zero, so it is the port that tells whether there is one.
fn attachment(guid: u64, index: u32, port_num: u8) -> Option<Attachment> {
    let device_index = (index != NO_INDEX).then_some(index);
    (port_num != 0).then_some(Attachment { guid, device_index, port_num })
}

impl Addresses {
    pub fn unknown() -> Self {
        Self { device_index: NO_INDEX, ..Self::new_zeroed() }
    }

    pub fn route(&self) -> Route {
        Route {
            source: Address::parse(&self.source),
            destination: Address::parse(&self.destination),
            attachment: attachment(self.guid, self.device_index, self.port_num),
            pkey: u16::from_be(self.pkey),
            ..Route::default()
        }
    }

    /// The source and destination of a reply to [`super::commands::Topic::Gids`].
    pub fn gids(&self) -> [Gid; 2] {
        [&self.source, &self.destination].map(|room| match Address::parse(room) {
            Some(Address::Ib(address)) => address.gid,
            _ => Gid::ZERO,
        })
    }
}

impl Paths {
    pub fn records(&self) -> Vec<ibv_sa_path_rec> {
        self.paths.iter().take(self.count as usize).map(PackedPath::record).collect()
    }
}

impl IpRoute {
    pub fn unknown() -> Self {
        Self { device_index: NO_INDEX, ..Self::new_zeroed() }
    }

    pub fn route(&self) -> Route {
        // The first path holds these three even while there is no path.
        let ib_user_path_rec { sgid, dgid, pkey, .. } = self.paths[0];
        Route {
            source: Address::parse(&self.source),
            destination: Address::parse(&self.destination),
            attachment: attachment(self.guid, self.device_index, self.port_num),
            sgid: Gid(sgid),
            dgid: Gid(dgid),
            pkey: u16::from_be(pkey),
            paths: self.paths.iter().take(self.count as usize).map(|&path| path.into()).collect(),
        }
    }
}

impl ServiceRecord {
    pub fn address(&self) -> IbAddress {
        IbAddress {
            pkey: u16::from_be(self.pkey),
            gid: self.gid,
            service_id: u64::from_be(self.service_id),
            service_id_mask: u64::MAX,
            ..IbAddress::default()
        }
    }
}

impl Event {
    /// The parameters, which are laid out by the kind of id and not by the kind of event.
    pub fn param(&self, datagram: bool) -> Param {
        if matches!(self.kind, event::USER | event::INTERNAL) {
            Param::Arg(self.param_as())
        } else if datagram {
            let ud: Datagram = self.param_as();
            let private_data = ud.data[..ud.data_len.into()].to_vec();
            let Datagram { qp_num, qkey, .. } = ud;
            Param::Ud(UdParam { private_data, ah_attr: ud.ah.into(), qp_num, qkey })
        } else {
            let conn: ConnParam = self.param_as();
            Param::Conn(backend::ConnParam {
                private_data: conn.data[..conn.data_len.into()].to_vec(),
                qp_num: conn.qp_num,
                qkey: conn.qkey,
                srq: conn.srq != 0,
                responder_resources: conn.responder_resources,
                initiator_depth: conn.initiator_depth,
                flow_control: conn.flow_control,
                retry_count: conn.retry_count,
                rnr_retry_count: conn.rnr_retry_count,
            })
        }
    }

    fn param_as<T: FromBytes>(&self) -> T {
        T::read_from_prefix(&self.param).expect("a member of the union").0
    }
}
