//! The verbs objects of the built-in devices.
//!
//! Access checks, receive matching, completions and QP states exist here and nowhere else. A link
//! carries operations between two [`ActiveQp`]s and knows none of those rules.

mod active;
mod context;
mod cq;
mod datagram;
mod key_table;
pub mod limits;
mod loan;
mod memory;
mod modify;
mod numbers;
mod post;
mod qp;
mod receive;
mod requester;
mod responder;
mod ring;
mod span;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slotmap::{SlotMap, new_key_type};

pub use active::ActiveQp;
pub use context::{AsyncEvent, Subject};
pub use cq::{Completion, CqConfig};
pub use datagram::{Datagram, GRH_LEN, MULTICAST_QPN};
pub use loan::{Borrowed, Lent};
pub use memory::{Binding, Registration};
pub use post::{Action, Payload, SendRequest};
pub use qp::{Attributes, Carrier, Counters, QpConfig, QpKind};
pub use span::Span;

use super::event_queue::EventQueue;
use super::port::Path;
use crate::sys::Errno;
use crate::sys::random::Random;
use crate::wire::Gid;
pub use crate::wire::roce::MASK_24;

/// The ECE vendor id of a built-in QP. It is a locally administered OUI, so it is no real vendor's.
pub const ECE_VENDOR_ID: u32 = 0x02_57_43;
/// The ECE option for selective retransmission in place of go-back-N.
pub const ECE_SELECTIVE_REPEAT: u32 = 1;
/// The options that a new RC QP offers.
pub const ECE_OPTIONS: u32 = ECE_SELECTIVE_REPEAT;

new_key_type! {
    pub struct ContextKey;
    pub struct PdKey;
    pub struct AhKey;
    pub struct ChannelKey;
    pub struct CqKey;
    pub struct SrqKey;
    pub struct QpKey;
}

/// What the layer above calls an object, handed back in its events.
pub type Cookie = usize;

/// What the links must hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpEvent {
    /// The QP has reached RTR: a connected one now has a path and a peer.
    Receiving(QpKey),
    /// The QP has reached RTS, perhaps again, and may have requests waiting.
    Sending(QpKey),
    /// The QP has failed, been reset or been destroyed. Its key may be stale.
    Stopped(QpKey, Carrier),
    /// The region with this key has gone or changed.
    Revoked(u32),
    /// The first QP of this process has attached to a group on this device.
    Attached { device: u8, group: Gid },
    /// The last one has left it.
    Detached { device: u8, group: Gid },
}

#[derive(Default)]
pub struct Verbs {
    qps: SlotMap<QpKey, qp::Qp>,
    numbers: numbers::Numbers,
    groups: FxHashMap<(u8, Gid), Vec<QpKey>>,
    ahs: SlotMap<AhKey, (PdKey, Path)>,
    shared: Shared,
}

/// Everything that a QP works on besides itself.
#[derive(Default)]
struct Shared {
    contexts: SlotMap<ContextKey, context::Context>,
    pds: SlotMap<PdKey, context::Pd>,
    memory: memory::Memory,
    channels: SlotMap<ChannelKey, EventQueue<CqKey>>,
    cqs: SlotMap<CqKey, cq::Cq>,
    srqs: SlotMap<SrqKey, receive::Srq>,
    events: VecDeque<QpEvent>,
    random: Random,
    /// Operations carried out that the program takes no part in.
    one_sided: u64,
    write_due: bool,
    sends_posted: u64,
}

/// The error for a handle that names nothing.
const STALE: Errno = Errno::INVAL;

impl Verbs {
    #[inline]
    pub fn poll_event(&mut self) -> Option<QpEvent> {
        self.shared.events.pop_front()
    }

    #[inline]
    pub fn has_event(&self) -> bool {
        !self.shared.events.is_empty()
    }

    /// Whether the completion just polled ends a turn in a dialogue of plain WRITEs. The program
    /// will then watch its memory for the next, and make no call that could bring it in.
    #[inline]
    pub fn take_write_due(&mut self) -> bool {
        std::mem::take(&mut self.shared.write_due)
    }

    /// Counts the pieces of incoming WRITEs, READs and atomics, which need no call by the program.
    pub fn one_sided(&self) -> u64 {
        self.shared.one_sided
    }
}
