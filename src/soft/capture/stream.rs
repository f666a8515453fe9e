//! The capture of iWARP, whose link sees a stream of bytes and no packets.

use std::hash::Hash;
use std::net::SocketAddr;

use super::frames::{self, ACK, SYN, Segment};
use super::{Direction, FILE, Medium, id_of, is_on, record};
use crate::sys::Result;
use crate::sys::tcp::Socket;

/// So that a segment fits an IP packet.
const MAX_SEGMENT: usize = 65_000;

/// Records a connection's bytes, if there is a capture.
#[derive(Default)]
pub struct Tap(Option<Box<Stream>>);

impl Tap {
    /// As [`Socket::send`]. The bytes are recorded first, so that their receiver finds them there.
    #[inline]
    pub fn send(&mut self, socket: &Socket, bytes: &[u8]) -> Result<usize> {
        if let Some(stream) = self.stream(socket, true) {
            stream.sending(bytes);
        }
        let taken = socket.send(bytes)?;
        // The socket may have become connected only just now.
        if let Some(stream) = self.stream(socket, true) {
            stream.sending(bytes);
            stream.ahead -= taken;
        }
        Ok(taken)
    }

    #[inline]
    pub fn received(&mut self, socket: &Socket, bytes: &[u8]) {
        if !bytes.is_empty()
            && let Some(stream) = self.stream(socket, false)
        {
            stream.received(bytes);
        }
    }

    /// In MPA the initiator speaks first.
    #[inline]
    fn stream(&mut self, socket: &Socket, speaking: bool) -> Option<&mut Stream> {
        if self.0.is_none() && is_on() {
            let (local, peer) = socket.addresses().ok()?;
            self.0 = Some(Box::new(Stream::new(local, peer, speaking)));
        }
        self.0.as_deref_mut()
    }
}

/// One TCP connection's bytes, as segments after a handshake. The kernel's own are not seen.
struct Stream {
    local: SocketAddr,
    peer: SocketAddr,
    /// The next sequence numbers, each counted from a SYN of 0.
    sent: u32,
    received: u32,
    /// How many of the bytes recorded as sent TCP has not taken yet.
    ahead: usize,
    /// Whether the peer writes its own bytes to the file; known once the first have come.
    peer_records: Option<bool>,
}

impl Stream {
    fn new(local: SocketAddr, peer: SocketAddr, initiator: bool) -> Self {
        let (client, server) = if initiator { (local, peer) } else { (peer, local) };
        let direction = if initiator { Direction::Sent } else { Direction::Received };
        let handshake = [
            (client, server, 0, 0, SYN),
            (server, client, 0, 1, SYN | ACK),
            (client, server, 1, 1, ACK),
        ];
        for (from, to, sequence, acknowledged, flags) in handshake {
            let segment = Segment { from, to, sequence, acknowledged, flags, payload: &[] };
            record(Medium::Ip, direction, id_of((ends(from, to), flags)), || frames::tcp(&segment));
        }
        Self { local, peer, sent: 1, received: 1, ahead: 0, peer_records: None }
    }

    /// Bytes that are about to be offered to TCP, perhaps not for the first time.
    fn sending(&mut self, offered: &[u8]) {
        let bytes = offered.get(self.ahead..).unwrap_or_default();
        self.ahead += bytes.len();
        self.segments(Direction::Sent, (self.local, self.sent), (self.peer, self.received), bytes);
        self.sent = self.sent.wrapping_add(bytes.len() as u32);
    }

    fn received(&mut self, bytes: &[u8]) {
        let first = id_of((ends(self.peer, self.local), 1_u32));
        let has_first = || FILE.get().is_some_and(|file| file.lock().has_sent(first));
        if !*self.peer_records.get_or_insert_with(has_first) {
            let (from, to) = ((self.peer, self.received), (self.local, self.sent));
            self.segments(Direction::Received, from, to, bytes);
        }
        self.received = self.received.wrapping_add(bytes.len() as u32);
    }

    fn segments(
        &self,
        direction: Direction,
        from: (SocketAddr, u32),
        to: (SocketAddr, u32),
        bytes: &[u8],
    ) {
        let ((from, mut sequence), (to, acknowledged)) = (from, to);
        for payload in bytes.chunks(MAX_SEGMENT) {
            let segment = Segment { from, to, sequence, acknowledged, flags: ACK, payload };
            let id = id_of((ends(from, to), sequence));
            record(Medium::Ip, direction, id, || frames::tcp(&segment));
            sequence = sequence.wrapping_add(payload.len() as u32);
        }
    }
}

/// Without the scopes, which differ between the two ends.
fn ends(from: SocketAddr, to: SocketAddr) -> impl Hash {
    [from, to].map(|end| (end.ip(), end.port()))
}
