//! `struct ibv_path_data`: a path as the kernel, ibacm and `RDMA_OPTION_IB_PATH` pass it around.

#![forbid(unsafe_code)]

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::verbs::ibv_sa_path_rec;
use crate::wire::Gid;
use crate::wire::mad::EXACTLY;
use crate::wire::roce::entropy::LABEL_MASK;

/// A subnet administrator's path record, which is big-endian, after flags that are not.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PackedPath {
    pub flags: u32,
    pub reserved: u32,
    pub service_id: u64,
    pub dgid: Gid,
    pub sgid: Gid,
    pub dlid: u16,
    pub slid: u16,
    pub label_and_hops: u32,
    pub traffic_class: u8,
    pub reversible: u8,
    pub pkey: u16,
    pub qos_and_sl: u16,
    pub mtu: u8,
    pub rate: u8,
    pub lifetime: u8,
    pub padding: [u8; 7],
}

impl PackedPath {
    pub fn record(&self) -> ibv_sa_path_rec {
        let label_and_hops = u32::from_be(self.label_and_hops);
        let without_selector = |byte: u8| byte & 0x3f;
        ibv_sa_path_rec {
            dgid: self.dgid.into(),
            sgid: self.sgid.into(),
            dlid: self.dlid,
            slid: self.slid,
            raw_traffic: 0,
            flow_label: (label_and_hops >> 8 & LABEL_MASK).to_be(),
            hop_limit: label_and_hops as u8,
            traffic_class: self.traffic_class,
            reversible: (self.reversible >> 7).into(),
            numb_path: 1,
            pkey: self.pkey,
            sl: u16::from_be(self.qos_and_sl) as u8 & 0xf,
            mtu_selector: EXACTLY,
            mtu: without_selector(self.mtu),
            rate_selector: EXACTLY,
            rate: without_selector(self.rate),
            packet_life_time_selector: EXACTLY,
            packet_life_time: without_selector(self.lifetime),
            // Programs find the path's flags here.
            preference: self.flags as u8,
        }
    }
}

impl From<ibv_sa_path_rec> for PackedPath {
    fn from(record: ibv_sa_path_rec) -> Self {
        let exactly = |value: u8| EXACTLY << 6 | value;
        let label_and_hops = u32::from_be(record.flow_label) << 8 | u32::from(record.hop_limit);
        Self {
            flags: record.preference.into(),
            dgid: record.dgid.into(),
            sgid: record.sgid.into(),
            dlid: record.dlid,
            slid: record.slid,
            label_and_hops: label_and_hops.to_be(),
            traffic_class: record.traffic_class,
            reversible: u8::from(record.reversible != 0) << 7 | 1,
            pkey: record.pkey,
            qos_and_sl: u16::from(record.sl).to_be(),
            mtu: exactly(record.mtu),
            rate: exactly(record.rate),
            lifetime: exactly(record.packet_life_time),
            ..Self::new_zeroed()
        }
    }
}
