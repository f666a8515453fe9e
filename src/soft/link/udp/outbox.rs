//! The one way out: packets are written into a batch, which is sealed and sent as a whole.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::flow::Flow;
use super::senders::Senders;
use crate::soft::capture::{self, Direction};
use crate::soft::fault::PacketFaults;
use crate::soft::reactor::Reactor;
use crate::sys::udp::{MAX_SEGMENTED_LEN, MAX_SEGMENTS, MAX_TRAINS, Route, Socket, Train};
use crate::sys::{Errno, Result};
use crate::wire::roce::ip::Envelope;
use crate::wire::roce::{MAX_PACKET_LEN, icrc};

/// Small enough to stay in the processor's cache between being written, sealed and sent.
const BATCH_LEN: usize = 2 * MAX_SEGMENTED_LEN;
/// The most packets that wait for a socket with no room. More are dropped, as a NIC's queue would.
const MOST_WAITING: usize = 1024;

/// Datagrams of one flow, end to end, each with room for its ICRC.
#[derive(Default)]
struct Batch {
    flow: Flow,
    bytes: Vec<u8>,
    /// Where each datagram ends.
    ends: Vec<usize>,
    /// How many have been sent or lost.
    done: usize,
    /// Whether the capture has them, or is to do without them.
    recorded: bool,
}

/// A packet without its ICRC, on its way through [`PacketFaults`].
type Loose = (Flow, Vec<u8>);

pub struct Outbox {
    batch: Batch,
    /// Batches that met a full socket, oldest first.
    waiting: VecDeque<Batch>,
    pub senders: Senders,
    /// Whether the kernel and the interfaces have taken trains of several datagrams so far.
    segmenting: bool,
    last_error: Option<Errno>,
    faults: Option<PacketFaults<Loose>>,
}

impl Outbox {
    pub fn new(senders: Senders, faults: Option<PacketFaults<Loose>>) -> Self {
        let batch = Batch { bytes: vec![0; BATCH_LEN], ..Batch::default() };
        Self {
            batch,
            waiting: VecDeque::new(),
            senders,
            segmenting: true,
            last_error: None,
            faults,
        }
    }

    /// Adds the packet that `write` makes, if it makes one, and sends the batch when it is full.
    ///
    /// Every outgoing packet passes through here. Call [`Self::flush`] after the last.
    pub fn send(
        &mut self,
        reactor: &Reactor,
        flow: &Flow,
        write: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> bool {
        match self.faults {
            None => self.add(reactor, flow, write),
            Some(_) => self.send_with_faults(reactor, flow, write),
        }
    }

    /// Sends one of the group's own packets at once. Faults spare it, and a capture omits it.
    pub fn send_probe(
        &mut self,
        reactor: &Reactor,
        flow: &Flow,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) {
        self.flush(reactor);
        self.add(reactor, flow, |buffer| Some(write(buffer)));
        self.batch.recorded = true;
        self.flush(reactor);
    }

    #[cold]
    fn send_with_faults(
        &mut self,
        reactor: &Reactor,
        flow: &Flow,
        write: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> bool {
        let mut buffer = [0; MAX_PACKET_LEN];
        let Some((len, faults)) = write(&mut buffer).zip(self.faults.as_mut()) else {
            return false;
        };
        for packet in faults.handle_packet(Instant::now(), (*flow, buffer[..len].to_vec())) {
            self.add_loose(reactor, packet);
        }
        true
    }

    /// When [`Self::send_delayed`] will next have something to send.
    #[inline]
    pub fn next_delayed(&self) -> Option<Instant> {
        self.faults.as_ref()?.poll_timeout()
    }

    /// Adds the packets that a fault has held back until now.
    pub fn send_delayed(&mut self, reactor: &Reactor, now: Instant) {
        while let Some(packet) = self.faults.as_mut().and_then(|faults| faults.poll_delayed(now)) {
            self.add_loose(reactor, packet);
        }
    }

    fn add_loose(&mut self, reactor: &Reactor, (flow, bytes): Loose) {
        self.add(reactor, &flow, |buffer| {
            buffer[..bytes.len()].copy_from_slice(&bytes);
            Some(bytes.len())
        });
    }

    #[inline]
    fn add(
        &mut self,
        reactor: &Reactor,
        flow: &Flow,
        write: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> bool {
        if self.batch.flow != *flow || self.batch.len() + MAX_PACKET_LEN > BATCH_LEN {
            self.flush(reactor);
            self.batch.flow = *flow;
        }
        let start = self.batch.len();
        let Some(len) = write(&mut self.batch.bytes[start..]) else { return false };
        self.batch.ends.push(start + len + icrc::LEN);
        true
    }

    pub fn flush(&mut self, reactor: &Reactor) {
        if self.batch.ends.is_empty() {
            return;
        }
        let mut batch = std::mem::take(&mut self.batch);
        if !self.transmit(reactor, &mut batch) {
            let waiting: usize = self.waiting.iter().map(|batch| batch.ends.len()).sum();
            if waiting < MOST_WAITING {
                let (bytes, ends) = (batch.bytes[..batch.len()].to_vec(), batch.ends.clone());
                self.waiting.push_back(Batch { bytes, ends, ..batch });
            }
        }
        batch.ends.clear();
        self.batch = Batch { done: 0, recorded: false, ..batch };
    }

    /// Whether some socket had no room. Senders with no window of their own should hold back.
    pub fn is_congested(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Tries the waiting batches again.
    pub fn retry(&mut self, reactor: &Reactor) {
        for mut batch in std::mem::take(&mut self.waiting) {
            if !self.transmit(reactor, &mut batch) {
                self.waiting.push_back(batch);
            }
        }
    }

    /// False if the rest of the batch must wait. Any other failure is a loss, as on a wire.
    fn transmit(&mut self, reactor: &Reactor, batch: &mut Batch) -> bool {
        if self.waiting.iter().any(|earlier| earlier.flow == batch.flow) {
            return false;
        }
        let Envelope { source, destination, source_port, .. } = batch.flow.envelope;
        let outcome = self.senders.get(reactor, source, source_port).and_then(|sender| {
            let envelope = Envelope { source_port: sender.port, ..batch.flow.envelope };
            batch.record(&envelope);
            batch.send_somehow(&sender.socket, &envelope, &mut self.segmenting)
        });
        match outcome {
            Err(Errno::AGAIN | Errno::NOBUFS) => return false,
            Err(errno) if self.last_error.replace(errno) != Some(errno) => {
                log::warn!("cannot send RoCE packets from {source} to {destination}: {errno}");
            }
            _ => {}
        }
        true
    }
}

impl Batch {
    fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    fn span(&self, datagrams: Range<usize>) -> Range<usize> {
        let start = datagrams.start.checked_sub(1).map_or(0, |before| self.ends[before]);
        start..self.ends[datagrams.end - 1]
    }

    fn datagram_len(&self, index: usize) -> usize {
        self.span(index..index + 1).len()
    }

    fn record(&mut self, on: &Envelope) {
        if capture::is_on() && !std::mem::replace(&mut self.recorded, true) {
            for index in 0..self.ends.len() {
                let Range { start, end } = self.span(index..index + 1);
                capture::roce(Direction::Sent, on, &self.bytes[start..end - icrc::LEN]);
            }
        }
    }

    /// Sends what is left, doing without whatever the kernel refuses.
    fn send_somehow(
        &mut self,
        socket: &Socket,
        on: &Envelope,
        segmenting: &mut bool,
    ) -> Result<()> {
        let route = self.flow.route();
        let mut outcome = self.send(socket, on, &route, *segmenting);
        if matches!(outcome, Err(errno) if errno != Errno::AGAIN && errno != Errno::NOBUFS) {
            // An ICMP error about an earlier datagram fails one call.
            outcome = self.send(socket, on, &route, *segmenting);
        }
        if *segmenting && matches!(outcome, Err(Errno::IO | Errno::INVAL)) {
            // Old kernels, IPsec and interfaces without checksum offload take no trains.
            outcome = self.send(socket, on, &route, false);
            *segmenting = outcome.is_err();
        }
        if outcome == Err(Errno::INVAL) && !on.is_ipv4() {
            // While any program has an exclusive lease on a flow label, all labels need a lease.
            outcome = self.send(socket, on, &Route { flow_label: 0, ..route }, *segmenting);
        }
        outcome
    }

    fn send(&mut self, socket: &Socket, on: &Envelope, route: &Route, trains: bool) -> Result<()> {
        while self.done < self.ends.len() {
            // The first datagram of each train, and then one past the last.
            let mut cuts = [self.done; MAX_TRAINS + 1];
            let mut count = 0;
            while count < MAX_TRAINS && cuts[count] < self.ends.len() {
                let first = cuts[count];
                count += 1;
                cuts[count] = if trains { self.end_of_train(first) } else { first + 1 };
                for (id, index) in (0..).zip(first..cuts[count]) {
                    let span = self.span(index..index + 1);
                    icrc::seal(on, id, &mut self.bytes[span]);
                }
            }
            let train = |cut: &[usize]| Train {
                bytes: &self.bytes[self.span(cut[0]..cut[1])],
                segment: self.datagram_len(cut[0]),
            };
            self.done = cuts[socket.send(route, cuts[..=count].windows(2).map(train))?];
        }
        Ok(())
    }

    /// A train is a run of datagrams of one length, and perhaps a shorter one at the end.
    fn end_of_train(&self, first: usize) -> usize {
        let segment = self.datagram_len(first);
        let limit = self.ends.len().min(first + MAX_SEGMENTS.min(MAX_SEGMENTED_LEN / segment));
        let odd = (first + 1..limit).find(|&index| self.datagram_len(index) != segment);
        odd.map_or(limit, |odd| odd + usize::from(self.datagram_len(odd) < segment))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trains(lens: &[usize]) -> Vec<usize> {
        let ends = (1..=lens.len()).map(|count| lens[..count].iter().sum()).collect();
        let batch = Batch { ends, ..Batch::default() };
        let next = |&first: &usize| (first < lens.len()).then(|| batch.end_of_train(first));
        std::iter::successors(next(&0), next).collect()
    }

    #[test]
    fn a_train_ends_after_a_shorter_datagram_or_before_a_longer_one() {
        assert_eq!(trains(&[1056, 1040, 1040, 1040, 100, 20, 1056]), [2, 5, 6, 7]);
    }

    #[test]
    fn a_train_keeps_to_the_kernels_limits() {
        assert_eq!(trains(&[4112; 20]), [15, 20]);
        assert_eq!(trains(&[24; 100]), [64, 100]);
    }
}
