//! The subnet administrator's records (InfiniBand volume 1, sections 15.2.5.16 and 15.2.5.17).

use super::layout::{Bits, Bytes, Flag, layout};
use crate::wire::Gid;

/// The selector that says a record's MTU, rate or lifetime is exactly the value given.
pub const EXACTLY: u8 = 2;

layout! {
    /// How one port reaches another.
    PathRecord {
        service_id: u64 = Bits(0, 0, 64),
        dgid: Gid = Bytes(8),
        sgid: Gid = Bytes(24),
        dlid: u16 = Bits(40, 0, 16),
        slid: u16 = Bits(42, 0, 16),
        raw_traffic: bool = Flag(44, 0),
        flow_label: u32 = Bits(44, 4, 20),
        hop_limit: u8 = Bits(47, 0, 8),
        traffic_class: u8 = Bits(48, 0, 8),
        reversible: bool = Flag(49, 0),
        path_count: u8 = Bits(49, 1, 7),
        pkey: u16 = Bits(50, 0, 16),
        service_level: u8 = Bits(53, 4, 4),
        mtu_selector: u8 = Bits(54, 0, 2),
        mtu: u8 = Bits(54, 2, 6),
        rate_selector: u8 = Bits(55, 0, 2),
        rate: u8 = Bits(55, 2, 6),
        lifetime_selector: u8 = Bits(56, 0, 2),
        lifetime: u8 = Bits(56, 2, 6),
        preference: u8 = Bits(57, 0, 8),
    }
}

layout! {
    /// One port's membership of a multicast group.
    MemberRecord {
        mgid: Gid = Bytes(0),
        port_gid: Gid = Bytes(16),
        qkey: u32 = Bits(32, 0, 32),
        mlid: u16 = Bits(36, 0, 16),
        mtu_selector: u8 = Bits(38, 0, 2),
        mtu: u8 = Bits(38, 2, 6),
        traffic_class: u8 = Bits(39, 0, 8),
        pkey: u16 = Bits(40, 0, 16),
        rate_selector: u8 = Bits(42, 0, 2),
        rate: u8 = Bits(42, 2, 6),
        lifetime_selector: u8 = Bits(43, 0, 2),
        lifetime: u8 = Bits(43, 2, 6),
        service_level: u8 = Bits(44, 0, 4),
        flow_label: u32 = Bits(44, 4, 20),
        hop_limit: u8 = Bits(47, 0, 8),
        scope: u8 = Bits(48, 0, 4),
        join_state: u8 = Bits(48, 4, 4),
    }
}

impl PathRecord {
    pub const SIZE: usize = 64;

    pub fn parse(bytes: &[u8; Self::SIZE]) -> Self {
        Self::read(bytes)
    }

    pub fn emit(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        self.write(&mut bytes);
        bytes
    }
}

impl MemberRecord {
    pub const SIZE: usize = 52;
    pub const FULL_MEMBER: u8 = 1;
    pub const SEND_ONLY_FULL_MEMBER: u8 = 8;

    pub fn parse(bytes: &[u8; Self::SIZE]) -> Self {
        Self::read(bytes)
    }

    pub fn emit(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        self.write(&mut bytes);
        bytes
    }
}
