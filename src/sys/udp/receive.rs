//! Receiving, in batches and with what the IP header said.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

use libc::{IPPROTO_IP, IPPROTO_IPV6};

use super::control::{Control, integer};
use super::{Socket, checked};
use crate::sys::{Errno, Result};

/// The kernel may join a run of datagrams into one of up to this size.
const SLOT_LEN: usize = 1 << 16;
const SLOTS: usize = 16;
/// While arrivals are long, a batch is kept small enough for the processor's cache.
const SLOTS_IN_CACHE: usize = 4;

type Name = [u8; size_of::<libc::sockaddr_in6>()];

/// A run of datagrams with the same headers: all of `segment` bytes but the last.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    pub bytes: &'a [u8],
    pub segment: usize,
    pub source: SocketAddr,
    pub destination: IpAddr,
    pub interface: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
}

#[derive(Clone, Copy)]
struct Slot {
    len: usize,
    name: Name,
    control: Control,
}

impl Slot {
    const EMPTY: Self = Self { len: 0, name: [0; _], control: Control::EMPTY };

    /// A message header that has the kernel fill in this slot and `data`.
    fn header(&mut self, data: &mut libc::iovec) -> libc::msghdr {
        // SAFETY: all zeros is an empty message.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        header.msg_name = self.name.as_mut_ptr().cast();
        header.msg_namelen = size_of::<Name>() as _;
        (header.msg_iov, header.msg_iovlen) = (data, 1);
        header.msg_control = self.control.bytes.as_mut_ptr().cast();
        header.msg_controllen = Control::CAPACITY as _;
        header
    }

    fn peer(&self) -> SocketAddr {
        let [family, port] = [0, 2].map(|at| [self.name[at], self.name[at + 1]]);
        let ip = match i32::from(u16::from_ne_bytes(family)) {
            libc::AF_INET => address::<4>(&self.name[4..]),
            _ => address::<16>(&self.name[8..]),
        };
        SocketAddr::new(ip, u16::from_be_bytes(port))
    }
}

fn address<const N: usize>(bytes: &[u8]) -> IpAddr
where
    IpAddr: From<[u8; N]>,
{
    IpAddr::from(bytes.first_chunk().copied().unwrap_or([0; N])).to_canonical()
}

fn iovec(bytes: &mut [u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }
}

/// Room for one batch. Pages that no datagram reaches cost no memory.
pub struct Inbox {
    bytes: Box<[u8]>,
    slots: Box<[Slot; SLOTS]>,
    filled: usize,
}

impl Default for Inbox {
    fn default() -> Self {
        let bytes = vec![0; SLOTS * SLOT_LEN].into();
        Self { bytes, slots: Box::new([Slot::EMPTY; SLOTS]), filled: 0 }
    }
}

impl Inbox {
    /// Replaces the batch, and says whether more may be waiting.
    pub fn fill(&mut self, socket: &Socket) -> Result<bool> {
        let long = self.slots[0].len > SLOT_LEN / 4;
        let most = if long { SLOTS_IN_CACHE } else { SLOTS };
        self.filled = 0;
        let mut chunks = self.bytes.chunks_exact_mut(SLOT_LEN);
        let mut data = [(); SLOTS].map(|()| iovec(chunks.next().unwrap_or_default()));
        let mut pairs = self.slots.iter_mut().zip(&mut data);
        let mut messages = [(); SLOTS].map(|()| {
            let (slot, data) = pairs.next().expect("as many slots as messages");
            libc::mmsghdr { msg_hdr: slot.header(data), msg_len: 0 }
        });
        let (fd, list) = (socket.fd.as_raw_fd(), messages.as_mut_ptr());
        // SAFETY: each message points to buffers of the lengths that it gives, and to no timeout.
        let received = || unsafe { libc::syscall(libc::SYS_recvmmsg, fd, list, most, 0, 0_usize) };
        self.filled = match checked(received) {
            Err(Errno::AGAIN) => 0,
            other => other?,
        };
        for (slot, message) in self.slots.iter_mut().zip(&messages).take(self.filled) {
            (slot.len, slot.control.len) =
                (message.msg_len as _, message.msg_hdr.msg_controllen as _);
        }
        Ok(self.filled == most)
    }

    pub fn arrivals(&self) -> impl Iterator<Item = Arrival<'_>> {
        let slots = self.slots[..self.filled].iter().zip(self.bytes.chunks_exact(SLOT_LEN));
        slots.map(|(slot, bytes)| Arrival::new(slot, &bytes[..slot.len]))
    }
}

impl<'a> Arrival<'a> {
    fn new(slot: &Slot, bytes: &'a [u8]) -> Self {
        let mut arrival = Self {
            bytes,
            segment: bytes.len(),
            source: slot.peer(),
            destination: Ipv4Addr::UNSPECIFIED.into(),
            interface: 0,
            traffic_class: 0,
            hop_limit: 0,
            flow_label: 0,
        };
        for (level, kind, data) in slot.control.messages() {
            match (level, kind) {
                (libc::SOL_UDP, libc::UDP_GRO) => arrival.segment = integer(data) as usize,
                (IPPROTO_IP, libc::IP_PKTINFO) if data.len() >= 12 => {
                    arrival.interface = integer(data) as u32;
                    arrival.destination = address::<4>(&data[8..]);
                }
                (IPPROTO_IPV6, libc::IPV6_PKTINFO) if data.len() >= 20 => {
                    arrival.destination = address::<16>(data);
                    arrival.interface = integer(&data[16..]) as u32;
                }
                (IPPROTO_IP, libc::IP_TOS) if !data.is_empty() => arrival.traffic_class = data[0],
                (IPPROTO_IPV6, libc::IPV6_TCLASS) => arrival.traffic_class = integer(data) as u8,
                (IPPROTO_IP, libc::IP_TTL) | (IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => {
                    arrival.hop_limit = integer(data) as u8;
                }
                (IPPROTO_IPV6, libc::IPV6_FLOWINFO) => {
                    arrival.flow_label = u32::from_be(integer(data) as u32) & 0xF_FFFF;
                }
                _ => {}
            }
        }
        arrival
    }

    pub fn datagrams(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.bytes.chunks(self.segment.max(1))
    }
}

impl Socket {
    /// Takes reports from the error queue until one says that a datagram found its port closed.
    /// Returns where that was going, and as much of its start as the report and `buffer` hold.
    pub fn next_refusal<'a>(&self, buffer: &'a mut [u8]) -> Option<(IpAddr, &'a [u8])> {
        loop {
            let (mut slot, mut data) = (Slot::EMPTY, iovec(buffer));
            let mut header = slot.header(&mut data);
            let (fd, flags) = (self.fd.as_raw_fd(), libc::MSG_ERRQUEUE);
            // SAFETY: the header points to buffers of the lengths that it gives.
            let received =
                || unsafe { libc::syscall(libc::SYS_recvmsg, fd, &raw mut header, flags) };
            let Ok(len) = checked(received) else {
                // An error with no room in the queue would keep the socket ready for ever.
                let _ = rustix::net::sockopt::socket_error(self);
                return None;
            };
            slot.control.len = header.msg_controllen as _;
            let refused = slot.control.messages().any(|(level, kind, data)| {
                [(IPPROTO_IP, libc::IP_RECVERR), (IPPROTO_IPV6, libc::IPV6_RECVERR)]
                    .contains(&(level, kind))
                    && integer(data) == libc::ECONNREFUSED
            });
            if refused {
                return Some((slot.peer().ip(), &buffer[..len]));
            }
        }
    }
}
