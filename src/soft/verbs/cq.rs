//! Completion queues and their channels.

#![forbid(unsafe_code)]

use std::os::fd::RawFd;

use rustix::time::{ClockId, clock_gettime};

use super::limits::{COMPLETION_VECTORS, MAX_CQ, MAX_CQE};
use super::ring::Ring;
use super::{ChannelKey, ContextKey, Cookie, CqKey, QpKey, STALE, Shared, Subject, Verbs};
use crate::backend::verbs::*;
use crate::soft::event_queue::EventQueue;
use crate::sys::{Errno, Result};

#[derive(Clone, Copy, Debug)]
pub struct CqConfig {
    pub context: ContextKey,
    pub channel: Option<ChannelKey>,
    pub cookie: Cookie,
    pub entries: u32,
    pub vector: u32,
    pub timestamps: bool,
    /// A full CQ drops its oldest entry, and does not fail.
    pub ignore_overrun: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Completion {
    pub wc: ibv_wc,
    /// Nanoseconds of the real-time clock, on a CQ that asked for them.
    pub time: u64,
}

#[derive(Default)]
struct Entry {
    completion: Completion,
    frees: Option<(QpKey, u64)>,
    /// The least arming that reports it.
    needs: Armed,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    #[default]
    No,
    Solicited,
    Any,
}

pub(super) struct Cq {
    pub context: ContextKey,
    pub users: u32,
    pub async_reported: u32,
    config: CqConfig,
    entries: Ring<Entry>,
    armed: Armed,
    /// How many sends the process had posted at the latest poll, if that left it empty.
    drained_at: Option<u64>,
    overrun: bool,
    reported: u32,
}

/// Devices round a CQ up to one less than a power of two, and programs come to rely on the slack.
fn capacity(entries: u32) -> Result<u32> {
    if (1..=MAX_CQE).contains(&entries) {
        Ok((entries + 1).next_power_of_two() - 1)
    } else {
        Err(Errno::INVAL)
    }
}

impl Cq {
    /// What a NIC's driver does for a QP that is reset, and programs count on when they reuse it.
    pub fn discard_completions_of(&mut self, qpn: u32) {
        self.entries.retain(|entry| entry.completion.wc.qp_num != qpn);
    }
}

impl Verbs {
    pub fn create_channel(&mut self, context: ContextKey) -> Result<(ChannelKey, RawFd)> {
        self.shared.live_context(context)?;
        let events = EventQueue::new()?;
        let fd = events.fd();
        Ok((self.shared.channels.insert(events), fd))
    }

    pub fn destroy_channel(&mut self, channel: ChannelKey) -> Result<()> {
        if self.shared.channels.get(channel).ok_or(STALE)?.users > 0 {
            return Err(Errno::BUSY);
        }
        self.shared.channels.remove(channel);
        Ok(())
    }

    pub fn channel_events(&mut self, channel: ChannelKey) -> Result<&mut EventQueue<CqKey>> {
        self.shared.channels.get_mut(channel).ok_or(STALE)
    }

    /// Counts an event that has just left its channel's queue.
    pub fn hand_out_cq_event(&mut self, key: CqKey) -> Cookie {
        let cq = &mut self.shared.cqs[key];
        cq.reported = cq.reported.wrapping_add(1);
        cq.config.cookie
    }

    /// Returns the CQ and how many entries it really holds.
    pub fn create_cq(&mut self, mut config: CqConfig) -> Result<(CqKey, u32)> {
        let shared = &mut self.shared;
        shared.live_context(config.context)?;
        config.entries = capacity(config.entries)?;
        if config.vector >= COMPLETION_VECTORS {
            return Err(Errno::INVAL);
        }
        if shared.cqs.len() == MAX_CQ {
            return Err(Errno::NOMEM);
        }
        if let Some(channel) = config.channel {
            shared.channels.get_mut(channel).ok_or(STALE)?.users += 1;
        }
        let key = shared.cqs.insert(Cq {
            context: config.context,
            users: 0,
            async_reported: 0,
            config,
            entries: Ring::default(),
            armed: Armed::No,
            drained_at: None,
            overrun: false,
            reported: 0,
        });
        Ok((key, config.entries))
    }

    pub fn resize_cq(&mut self, key: CqKey, entries: u32) -> Result<u32> {
        let cq = self.shared.cqs.get_mut(key).ok_or(STALE)?;
        if (entries as usize) < cq.entries.len() {
            return Err(Errno::INVAL);
        }
        cq.config.entries = capacity(entries)?;
        Ok(cq.config.entries)
    }

    /// Returns how many completion events and how many asynchronous ones were handed out.
    pub fn destroy_cq(&mut self, key: CqKey) -> Result<(u32, u32)> {
        let shared = &mut self.shared;
        if shared.cqs.get(key).ok_or(STALE)?.users > 0 {
            return Err(Errno::BUSY);
        }
        let cq = shared.cqs.remove(key).ok_or(STALE)?;
        if let Some(channel) = cq.config.channel {
            shared.channels[channel].users -= 1;
            shared.channels[channel].withdraw_where(|&event| event == key);
        }
        shared.withdraw(cq.context, Subject::Cq(key, cq.config.cookie));
        Ok((cq.reported, cq.async_reported))
    }

    /// A completion that has slipped in since the program found the CQ empty counts as coming later.
    ///
    /// UCX sleeps without polling again, which ConnectX NICs allow. And here a poll of one CQ fills
    /// the others, so that race would be lost far more often than on any hardware.
    pub fn arm_cq(&mut self, key: CqKey, solicited_only: bool) -> Result<()> {
        let cq = self.shared.cqs.get_mut(key).ok_or(STALE)?;
        cq.armed = cq.armed.max(if solicited_only { Armed::Solicited } else { Armed::Any });
        if cq.drained_at.take() == Some(self.shared.sends_posted)
            && cq.entries.iter().any(|entry| cq.armed >= entry.needs)
        {
            self.shared.notify(key);
        }
        Ok(())
    }

    #[inline]
    pub fn cq_len(&self, key: CqKey) -> Result<usize> {
        Ok(self.shared.cqs.get(key).ok_or(STALE)?.entries.len())
    }

    /// Takes the oldest completion. As on hardware, only this makes room in a send queue.
    #[inline(always)]
    pub fn poll_cq(&mut self, key: CqKey) -> Option<&Completion> {
        let cq = self.shared.cqs.get_mut(key)?;
        cq.drained_at = (cq.entries.len() == 0).then_some(self.shared.sends_posted);
        let entry = cq.entries.pop()?;
        if let Some((qp, count)) = entry.frees
            && let Some(qp) = self.qps.get_mut(qp)
        {
            qp.send.retire(count);
            if qp.send.work.len() == 0 && std::mem::take(&mut qp.send.answering) {
                self.shared.write_due =
                    entry.completion.wc.opcode == IBV_WC_RDMA_WRITE && !qp.incoming.unannounced;
            }
        }
        Some(&entry.completion)
    }
}

impl Shared {
    /// Adds a completion. `frees` names a QP, and how many of its send requests have now finished.
    ///
    /// False if the CQ has overrun, which loses the completion.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        key: CqKey,
        wc: ibv_wc,
        solicited: bool,
        frees: Option<(QpKey, u64)>,
    ) -> bool {
        let cq = &mut self.cqs[key];
        if (cq.entries.len() == cq.config.entries as usize || cq.overrun) && !self.make_room(key) {
            return false;
        }
        let cq = &mut self.cqs[key];
        let time = if cq.config.timestamps { Completion::now() } else { 0 };
        let urgent = solicited || wc.status != IBV_WC_SUCCESS;
        let needs = if urgent { Armed::Solicited } else { Armed::Any };
        *cq.entries.push() = Entry { completion: Completion { wc, time }, frees, needs };
        if cq.armed >= needs {
            self.notify(key);
        }
        true
    }

    fn notify(&mut self, key: CqKey) {
        let cq = &mut self.cqs[key];
        cq.armed = Armed::No;
        if let Some(channel) = cq.config.channel {
            self.channels[channel].push(key);
        }
    }

    #[cold]
    fn make_room(&mut self, key: CqKey) -> bool {
        let cq = &mut self.cqs[key];
        if cq.config.ignore_overrun {
            cq.entries.pop();
            return true;
        }
        if !std::mem::replace(&mut cq.overrun, true) {
            log::warn!("a CQ of {} entries has overrun", cq.config.entries);
            let (context, subject) = (cq.context, Subject::Cq(key, cq.config.cookie));
            self.raise(context, IBV_EVENT_CQ_ERR, subject);
        }
        false
    }
}

impl Completion {
    /// The device's clock.
    pub fn now() -> u64 {
        let now = clock_gettime(ClockId::Realtime);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }
}
