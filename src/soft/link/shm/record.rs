//! What the records in a ring mean. Any change here needs a new [`VERSION`].

#![forbid(unsafe_code)]

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::proto::work::{Ending, Extra, Failure, Piece, Remote};
use crate::soft::port::{Path, PortId, Ports};
use crate::soft::verbs::Datagram;
use crate::wire::Gid;
use crate::wire::roce::entropy::LABEL_MASK;

/// The version of the ring's layout and records. Processes share rings only if theirs are equal.
pub const VERSION: u32 = 1;

pub const INLINE_LEN: usize = 16;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    /// The ring's own.
    pub stamp: u32,
    /// One of [`kind`].
    pub kind: u8,
    /// Of [`flag`].
    pub flags: u8,
    /// How often the requester has gone back; a refusal repeats it, so stale ones can be told.
    pub attempt: u16,
    pub to_qpn: u32,
    pub from_qpn: u32,
    /// Counts a connection's messages, from its first PSN, in 24 bits.
    pub sequence: u32,
    /// The length of this record's payload.
    pub len: u32,
    /// The length of the whole message.
    pub total: u32,
    /// Immediate data, a key to invalidate, or the detail of a refusal.
    pub extra: u32,
    pub addr: u64,
    /// A remote key, or a Q_Key.
    pub key: u32,
    /// If not zero, the payload only describes a loan of this many bytes.
    pub lent: u32,
    pub inline: [u8; INLINE_LEN],
}

pub mod kind {
    pub const SEND: u8 = 1;
    pub const WRITE: u8 = 2;
    pub const READ: u8 = 3;
    /// The payload is the value to compare, then the one to store.
    pub const COMPARE_SWAP: u8 = 4;
    /// The payload is the value to add.
    pub const FETCH_ADD: u8 = 5;

    /// Everything up to `sequence` is done.
    pub const ACK: u8 = 16;
    /// Part of the answer to a READ or an atomic. Everything before `sequence` is done.
    pub const RESPONSE: u8 = 17;
    /// No receive is posted; `extra` is the responder's RNR timer.
    pub const NO_RECEIVE: u8 = 18;
    /// No QP expects this message. Hardware would say nothing, and the requester would time out.
    pub const UNEXPECTED: u8 = 19;
    /// The responder has failed the connection; `extra` says how.
    pub const FAILED: u8 = 20;
    /// The message's loan could not be copied.
    pub const UNBORROWED: u8 = 21;

    /// The payload is an `Envelope` and then the datagram's. QP 1 takes the CM's.
    pub const DATAGRAM: u8 = 32;
    /// A packet from the network that reached the wrong process.
    pub const PACKET: u8 = 33;
}

pub mod flag {
    pub const FIRST: u8 = 1;
    pub const LAST: u8 = 1 << 1;
    pub const IMMEDIATE: u8 = 1 << 2;
    pub const INVALIDATE: u8 = 1 << 3;
    pub const SOLICITED: u8 = 1 << 4;
    /// From a UC QP, which wants no answer.
    pub const UNRELIABLE: u8 = 1 << 5;
    /// A READ that may be answered with loans.
    pub const BORROWS: u8 = 1 << 6;
    /// The requester has many messages on their way, so its rate matters more than this one's delay.
    pub const STREAMING: u8 = 1 << 7;
}

/// The failures that a responder reports, by their number in `extra`.
pub const FAILURES: [Failure; 3] =
    [Failure::RemoteInvalidRequest, Failure::RemoteAccess, Failure::RemoteOperation];

impl Record {
    #[inline]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub fn remote(&self) -> Remote {
        Remote { key: self.key, addr: self.addr }
    }

    /// Where its payload belongs, if it is part of a SEND or a WRITE.
    #[inline]
    pub fn piece(&self) -> Option<Piece> {
        Some(match (self.kind, self.has(flag::FIRST)) {
            (kind::SEND, true) => Piece::SendFirst,
            (kind::SEND, false) => Piece::SendNext,
            (kind::WRITE, true) => Piece::WriteFirst { to: self.remote(), len: self.total },
            (kind::WRITE, false) => Piece::WriteNext,
            _ => return None,
        })
    }

    #[inline]
    pub fn ending(&self) -> Option<Ending> {
        let extra = match () {
            () if self.has(flag::IMMEDIATE) => Extra::Immediate(self.extra),
            () if self.has(flag::INVALIDATE) => Extra::Invalidate(self.extra),
            () => Extra::None,
        };
        self.has(flag::LAST).then_some(Ending { extra, solicited: self.has(flag::SOLICITED) })
    }

    #[inline]
    pub fn end_with(&mut self, ending: Ending) {
        let (flag, extra) = match ending.extra {
            Extra::None => (0, 0),
            Extra::Immediate(data) => (flag::IMMEDIATE, data),
            Extra::Invalidate(key) => (flag::INVALIDATE, key),
        };
        self.flags |= flag::LAST | flag | if ending.solicited { flag::SOLICITED } else { 0 };
        self.extra = extra;
    }
}

/// What a datagram's network headers would say.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Envelope {
    source: Gid,
    destination: Gid,
    interface: u32,
    flow_label: u32,
    /// Both are zero on RoCE.
    source_lid: u16,
    destination_lid: u16,
    global: u8,
    traffic_class: u8,
    hop_limit: u8,
    service_level: u8,
}

impl Envelope {
    /// The record and envelope of a datagram with `len` bytes of payload.
    pub fn wrap(datagram: &Datagram, len: usize, ports: &Ports) -> (Record, Self) {
        let path = &datagram.path;
        let mut record = Record {
            kind: kind::DATAGRAM,
            to_qpn: datagram.destination_qpn,
            from_qpn: datagram.source_qpn,
            key: datagram.qkey,
            len: (size_of::<Self>() + len) as u32,
            ..Record::default()
        };
        record.end_with(datagram.ending);
        let envelope = Self {
            source: path.source,
            destination: path.destination,
            interface: path.interface,
            flow_label: path.flow_label,
            source_lid: ports[path.port].lid,
            destination_lid: path.lid,
            global: path.global.into(),
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            service_level: path.service_level,
        };
        (record, envelope)
    }

    /// The datagram as it arrives at each port that it is addressed to.
    pub fn arrivals(&self, record: &Record, ports: &Ports) -> impl Iterator<Item = Datagram> {
        let infiniband = self.source_lid != 0;
        let multicast = self.global != 0 && self.destination.is_multicast();
        let unicast = match () {
            () if multicast => None,
            () if infiniband => ports.port_of_lid(self.destination_lid),
            () => ports.roce_port_of(self.destination, self.interface),
        };
        let listening = ports.ports().filter(move |port| {
            multicast
                && port.active
                && (port.lid != 0) == infiniband
                && (infiniband || port.covers(self.interface))
        });
        let ending = record.ending().unwrap_or_default();
        unicast.into_iter().chain(listening).map(move |port| Datagram {
            path: self.way_back(port.id, ports),
            source_qpn: record.from_qpn,
            destination_qpn: record.to_qpn,
            qkey: record.key,
            ending,
        })
    }

    fn way_back(&self, port: PortId, ports: &Ports) -> Path {
        let holder = ports
            .host
            .interface_of(self.destination.ip(), self.interface)
            .filter(|_| self.source_lid == 0);
        let own_gid = || ports[port].gids.get(0).map_or(Gid::ZERO, |entry| entry.gid);
        Path {
            port,
            source: if self.destination == Gid::ZERO { own_gid() } else { self.destination },
            destination: self.source,
            lid: self.source_lid,
            global: self.global != 0,
            interface: holder.map_or(self.interface, |interface| interface.index),
            flow_label: self.flow_label & LABEL_MASK,
            traffic_class: self.traffic_class,
            hop_limit: self.hop_limit,
            service_level: self.service_level & 0xf,
        }
    }
}
