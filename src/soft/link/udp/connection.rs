//! A connected QP on the network: its protocol state, made from its attributes.

use std::time::Instant;

use super::flow::Flow;
use crate::backend::verbs::mtu_bytes;
use crate::proto::rc::{Allowance, Requester, RequesterConfig, Responder, ResponderConfig};
use crate::proto::segment::Framing;
use crate::proto::{timing, uc};
use crate::soft::verbs::{ActiveQp, Attributes, ECE_SELECTIVE_REPEAT, QpKind};
use crate::wire::roce::{Packet, Service};

/// However many QPs share the receiver's buffer, each may have this many packets on their way.
const SMALLEST_SHARE: usize = 4;

/// The sending half exists once the QP has been ready to send.
#[expect(clippy::large_enum_variant, reason = "nearly every connection is reliable")]
enum Transport {
    Reliable(Responder, Option<Requester>),
    Unreliable(uc::Receiver, Option<uc::Sender>),
}

pub struct Connection {
    pub flow: Flow,
    framing: Framing,
    transport: Transport,
    /// When its timer is set for, which may be earlier than it needs.
    pub alarm: Option<Instant>,
    /// Whether it counts among the QPs that share the window.
    pub counted: bool,
    /// Whether it is listed to transmit after the present batch of arrivals.
    pub listed: bool,
}

fn is_selective(qp: &Attributes) -> bool {
    qp.ece_agreed && qp.ece_options & ECE_SELECTIVE_REPEAT != 0
}

fn flow(qp: &Attributes) -> Flow {
    Flow::of_connection(&qp.path, qp.qpn, qp.attr.dest_qp_num)
}

fn requester_config(framing: Framing, qp: &Attributes) -> RequesterConfig {
    RequesterConfig {
        framing,
        first_psn: qp.attr.sq_psn,
        ack_timeout: timing::ack_timeout(qp.attr.timeout),
        retry_count: qp.attr.retry_cnt,
        rnr_retry: qp.attr.rnr_retry,
        max_rd_atomic: qp.attr.max_rd_atomic,
        selective: is_selective(qp),
    }
}

impl Connection {
    pub fn new(qp: &Attributes, allowance: &Allowance) -> Self {
        let service = if qp.kind == QpKind::Rc { Service::Reliable } else { Service::Unreliable };
        let framing =
            Framing { service, remote_qpn: qp.attr.dest_qp_num, mtu: mtu_bytes(qp.attr.path_mtu) };
        let transport = match service {
            Service::Reliable => {
                let config = ResponderConfig {
                    framing,
                    first_psn: qp.attr.rq_psn,
                    min_rnr_timer: qp.attr.min_rnr_timer,
                    max_dest_rd_atomic: qp.attr.max_dest_rd_atomic,
                    selective: is_selective(qp).then(|| allowance.clone()),
                };
                Transport::Reliable(Responder::new(config), None)
            }
            Service::Unreliable => Transport::Unreliable(uc::Receiver::new(framing), None),
        };
        Self { flow: flow(qp), framing, transport, alarm: None, counted: false, listed: false }
    }

    /// The QP is ready to send: for the first time, or after a drain that may have changed it.
    pub fn on_sending(&mut self, qp: &Attributes) {
        self.flow = flow(qp);
        let config = requester_config(self.framing, qp);
        match &mut self.transport {
            Transport::Reliable(_, Some(requester)) => requester.reconfigure(config),
            Transport::Reliable(_, none) => *none = Some(Requester::new(config)),
            Transport::Unreliable(_, sender) => {
                sender.get_or_insert_with(|| uc::Sender::new(self.framing, qp.attr.sq_psn));
            }
        }
    }

    /// Only the peer's packets are taken, and only at the address that it was given.
    pub fn accepts(&self, from: &Flow, packet: &Packet<'_>) -> bool {
        let (ours, theirs) = (&self.flow.envelope, &from.envelope);
        (theirs.source, theirs.destination) == (ours.destination, ours.source)
            && (self.flow.interface == 0 || self.flow.interface == from.interface)
            && packet.header.body.service() == Some(self.framing.service)
    }

    /// Says whether the response cannot wait for the rest of the batch.
    pub fn handle_packet(&mut self, now: Instant, qp: &mut ActiveQp, packet: &Packet<'_>) -> bool {
        match &mut self.transport {
            Transport::Reliable(_, requester) if packet.header.body.is_response() => {
                if let Some(requester) = requester {
                    requester.handle_packet(now, qp, packet);
                }
            }
            Transport::Reliable(responder, _) => {
                responder.set_min_rnr_timer(qp.attributes().attr.min_rnr_timer);
                responder.handle_packet(qp, packet);
                return responder.has_answers();
            }
            Transport::Unreliable(receiver, _) => receiver.handle_packet(qp, packet),
        }
        false
    }

    /// Writes the next packet, responses first, and returns its length.
    pub fn poll_transmit(
        &mut self,
        now: Instant,
        qp: &mut ActiveQp,
        buffer: &mut [u8],
    ) -> Option<usize> {
        match &mut self.transport {
            Transport::Reliable(responder, requester) => responder
                .poll_transmit(qp, buffer)
                .or_else(|| requester.as_mut()?.poll_transmit(now, qp, buffer)),
            Transport::Unreliable(_, sender) => sender.as_mut()?.poll_transmit(qp, buffer),
        }
    }

    pub fn requester(&mut self) -> Option<&mut Requester> {
        let Transport::Reliable(_, requester) = &mut self.transport else { return None };
        requester.as_mut()
    }

    /// Caps the bytes that it has on their way.
    pub fn limit_window(&mut self, bytes: usize) {
        let packets = (bytes / self.framing.mtu as usize).max(SMALLEST_SHARE);
        if let Some(requester) = self.requester() {
            requester.limit_window(packets as u32);
        }
    }
}
