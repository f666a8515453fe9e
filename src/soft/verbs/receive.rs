//! Receive queues: a QP's own, and shared ones.

#![forbid(unsafe_code)]

use super::limits::{MAX_QP_WR, MAX_SGE, MAX_SRQ};
use super::ring::{Ring, ScatterList, total_len};
use super::{Cookie, PdKey, STALE, Shared, SrqKey, Subject, Verbs};
use crate::backend::verbs::*;
use crate::sys::{Errno, Result};

/// A posted receive.
#[derive(Default)]
pub(super) struct Receive {
    pub id: u64,
    pub sges: ScatterList,
}

impl Receive {
    pub fn capacity(&self) -> u64 {
        total_len(&self.sges)
    }
}

pub(super) struct ReceiveQueue {
    /// The domain of the keys in its scatter lists.
    pub pd: PdKey,
    pub max_wr: u32,
    pub max_sge: u32,
    posted: Ring<Receive>,
}

impl ReceiveQueue {
    pub fn new(pd: PdKey, max_wr: u32, max_sge: u32) -> Self {
        Self { pd, max_wr, max_sge, posted: Ring::default() }
    }

    #[inline(always)]
    pub fn post(&mut self, id: u64, sges: &[ibv_sge]) -> Result<()> {
        if self.posted.len() >= self.max_wr as usize {
            return Err(Errno::NOMEM);
        }
        if sges.len() > self.max_sge as usize {
            return Err(Errno::INVAL);
        }
        let receive = self.posted.push();
        receive.id = id;
        receive.sges.set(sges);
        Ok(())
    }

    /// Moves the oldest receive into `current`. False if there is none.
    #[inline(always)]
    pub fn take(&mut self, current: &mut Receive) -> bool {
        let Some(oldest) = self.posted.pop() else { return false };
        current.id = oldest.id;
        current.sges.take_from(&mut oldest.sges);
        true
    }

    pub fn clear(&mut self) {
        self.posted.clear();
    }
}

pub(super) struct Srq {
    pub queue: ReceiveQueue,
    pub users: u32,
    pub reported: u32,
    cookie: Cookie,
    /// An event is raised, once, when fewer than this are left.
    limit: u32,
}

impl Srq {
    fn attr(&self) -> ibv_srq_attr {
        ibv_srq_attr {
            max_wr: self.queue.max_wr,
            max_sge: self.queue.max_sge,
            srq_limit: self.limit,
        }
    }
}

impl Verbs {
    /// Returns the SRQ and its real size. As in the kernel, the limit is set only by modifying.
    pub fn create_srq(
        &mut self,
        pd: PdKey,
        attr: ibv_srq_attr,
        cookie: Cookie,
    ) -> Result<(SrqKey, ibv_srq_attr)> {
        if !(1..=MAX_QP_WR).contains(&attr.max_wr) || attr.max_sge > MAX_SGE {
            return Err(Errno::INVAL);
        }
        if self.shared.srqs.len() == MAX_SRQ {
            return Err(Errno::NOMEM);
        }
        self.shared.use_pd(pd)?;
        let queue = ReceiveQueue::new(pd, attr.max_wr, attr.max_sge.max(1));
        let srq = Srq { queue, users: 0, reported: 0, cookie, limit: 0 };
        let attr = srq.attr();
        Ok((self.shared.srqs.insert(srq), attr))
    }

    pub fn modify_srq(&mut self, key: SrqKey, attr: ibv_srq_attr, mask: u32) -> Result<()> {
        let srq = self.shared.srqs.get_mut(key).ok_or(STALE)?;
        let max_wr = if mask & IBV_SRQ_MAX_WR != 0 { attr.max_wr } else { srq.queue.max_wr };
        let limit = if mask & IBV_SRQ_LIMIT != 0 { attr.srq_limit } else { srq.limit };
        let least = limit.max(srq.queue.posted.len() as u32).max(1);
        if mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) != 0 || !(least..=MAX_QP_WR).contains(&max_wr) {
            return Err(Errno::INVAL);
        }
        (srq.queue.max_wr, srq.limit) = (max_wr, limit);
        Ok(())
    }

    pub fn query_srq(&self, key: SrqKey) -> Result<ibv_srq_attr> {
        self.shared.srqs.get(key).map(Srq::attr).ok_or(STALE)
    }

    /// Returns how many of its events were handed out.
    pub fn destroy_srq(&mut self, key: SrqKey) -> Result<u32> {
        let shared = &mut self.shared;
        if shared.srqs.get(key).ok_or(STALE)?.users > 0 {
            return Err(Errno::BUSY);
        }
        let srq = shared.srqs.remove(key).ok_or(STALE)?;
        shared.pds[srq.queue.pd].users -= 1;
        shared.withdraw(shared.pds[srq.queue.pd].context, Subject::Srq(key, srq.cookie));
        Ok(srq.reported)
    }

    #[inline]
    pub fn post_srq_receive(&mut self, key: SrqKey, id: u64, sges: &[ibv_sge]) -> Result<()> {
        self.shared.srqs.get_mut(key).ok_or(STALE)?.queue.post(id, sges)
    }
}

impl Shared {
    pub(super) fn take_from_srq(&mut self, key: SrqKey, current: &mut Receive) -> bool {
        let srq = &mut self.srqs[key];
        let taken = srq.queue.take(current);
        if taken && srq.queue.posted.len() < srq.limit as usize {
            srq.limit = 0;
            let (context, subject) =
                (self.pds[srq.queue.pd].context, Subject::Srq(key, srq.cookie));
            self.raise(context, IBV_EVENT_SRQ_LIMIT_REACHED, subject);
        }
        taken
    }
}
