//! `struct ibv_path_data`: a path as the kernel, ibacm and `RDMA_OPTION_IB_PATH` pass it around.

#![forbid(unsafe_code)]

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::verbs::ibv_sa_path_rec;
use crate::wire::Gid;
use crate::wire::mad::{EXACTLY, PathRecord};

/// Flags in the host's byte order, and then the bytes of a [`PathRecord`].
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PackedPath {
    pub flags: u32,
    pub reserved: u32,
    pub service_id: u64,
    /// A question to ibacm has only the two GIDs.
    pub dgid: Gid,
    pub sgid: Gid,
    pub rest: [u8; 24],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Halves {
    flags: u32,
    reserved: u32,
    record: [u8; PathRecord::SIZE],
}

impl PackedPath {
    /// The flags of a primary path that carries MADs and data in both directions.
    pub const PRIMARY: u32 = 0x2b;

    pub fn path(&self) -> PathRecord {
        let Halves { record, .. } = transmute!(*self);
        PathRecord::parse(&record)
    }

    pub fn record(&self) -> ibv_sa_path_rec {
        ibv_sa_path_rec { preference: self.flags as u8, ..Self::unpack(&self.path()) }
    }

    /// A primary path as an id's route shows it, with its flags as its `preference`.
    pub fn unpack(path: &PathRecord) -> ibv_sa_path_rec {
        ibv_sa_path_rec {
            dgid: path.dgid.into(),
            sgid: path.sgid.into(),
            dlid: path.dlid.to_be(),
            slid: path.slid.to_be(),
            raw_traffic: 0,
            flow_label: path.flow_label.to_be(),
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            reversible: path.reversible.into(),
            numb_path: 1,
            pkey: path.pkey.to_be(),
            sl: path.service_level,
            mtu_selector: EXACTLY,
            mtu: path.mtu,
            rate_selector: EXACTLY,
            rate: path.rate,
            packet_life_time_selector: EXACTLY,
            packet_life_time: path.lifetime,
            preference: Self::PRIMARY as u8,
        }
    }
}

impl From<ibv_sa_path_rec> for PackedPath {
    fn from(record: ibv_sa_path_rec) -> Self {
        let path = PathRecord {
            dgid: record.dgid.into(),
            sgid: record.sgid.into(),
            dlid: u16::from_be(record.dlid),
            slid: u16::from_be(record.slid),
            flow_label: u32::from_be(record.flow_label),
            hop_limit: record.hop_limit,
            traffic_class: record.traffic_class,
            reversible: record.reversible != 0,
            path_count: 1,
            pkey: u16::from_be(record.pkey),
            service_level: record.sl,
            mtu_selector: EXACTLY,
            mtu: record.mtu,
            rate_selector: EXACTLY,
            rate: record.rate,
            lifetime_selector: EXACTLY,
            lifetime: record.packet_life_time,
            ..PathRecord::default()
        };
        transmute!(Halves { flags: record.preference.into(), reserved: 0, record: path.emit() })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_path_keeps_its_bytes_on_the_way_to_the_program_and_back() {
        let mut rest = [0; 24];
        rest[..17].copy_from_slice(&[
            0, 2, 0, 3, 0x0a, 0xbc, 0xde, 64, 0x48, 0x81, 0x80, 1, 0, 5, 0x83, 0x90, 0x92,
        ]);
        let (flags, dgid, sgid) = (PackedPath::PRIMARY, Gid::new(1, 2), Gid::new(1, 3));
        let packed = PackedPath { flags, dgid, sgid, rest, ..FromZeros::new_zeroed() };
        let record = packed.record();
        assert_eq!([record.dlid, record.slid, record.pkey].map(u16::from_be), [2, 3, 0x8001]);
        assert_eq!((u32::from_be(record.flow_label), record.hop_limit), (0xa_bcde, 64));
        assert_eq!([record.sl, record.mtu, record.rate, record.packet_life_time], [5, 3, 16, 18]);
        assert_eq!(PackedPath::from(record).as_bytes(), packed.as_bytes());
    }
}
