//! QP numbers: choosing one, and finding a QP by it.

#![forbid(unsafe_code)]

use std::cell::Cell;

use rustc_hash::FxHashMap;

use super::{QpKey, Verbs};
use crate::soft::directory::{Directory, QP_INDEX_BITS};
use crate::sys::Result;
use crate::sys::random::Random;

/// This process's shares of the namespace's QP numbers.
#[derive(Default)]
pub(super) struct Numbers {
    in_use: FxHashMap<u32, QpKey>,
    /// The QP that was found last, since packets come in runs.
    recent: Cell<QpKey>,
    shares: Vec<u32>,
    next: usize,
}

impl Numbers {
    /// Numbers go round in turn, with a quarter kept free, so that a late packet finds no new QP.
    pub fn unused(&mut self, directory: &mut Directory, random: &mut Random) -> Result<u32> {
        if self.in_use.len() >= (self.shares.len() << QP_INDEX_BITS) / 4 * 3 {
            self.shares.push(directory.claim_qp_share(random)?);
        }
        loop {
            self.next = (self.next + 1) % (self.shares.len() << QP_INDEX_BITS);
            let index = self.next as u32 % (1 << QP_INDEX_BITS);
            let qpn = self.shares[self.next >> QP_INDEX_BITS] << QP_INDEX_BITS | index;
            if !self.in_use.contains_key(&qpn) {
                return Ok(qpn);
            }
        }
    }

    pub fn assign(&mut self, qpn: u32, key: QpKey) {
        self.in_use.insert(qpn, key);
    }

    pub fn release(&mut self, qpn: u32) {
        self.in_use.remove(&qpn);
    }
}

impl Verbs {
    #[inline(always)]
    pub fn find_qp(&self, qpn: u32) -> Option<QpKey> {
        let recent = self.numbers.recent.get();
        if self.attributes(recent).is_some_and(|attributes| attributes.qpn == qpn) {
            return Some(recent);
        }
        self.numbers.in_use.get(&qpn).copied().inspect(|&key| self.numbers.recent.set(key))
    }
}
