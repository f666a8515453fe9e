//! Memory regions and windows: which key grants what, and to whom.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::key_table::KeyTable;
use super::limits::MAX_KEYS;
use super::span::Source;
use super::{PdKey, QpEvent, QpKey, STALE, Span, Verbs};
use crate::backend::verbs::*;
use crate::proto::work::{Refusal, Remote};
use crate::sys::{Errno, Result};

const REMOTE_CHANGE: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
const REMOTE: u32 = REMOTE_CHANGE | IBV_ACCESS_REMOTE_READ;

/// A key is a random index, and below it a tag that changes each time a window is bound.
const TAG_BITS: u32 = 8;

/// What a region shows.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub pd: PdKey,
    pub span: Span,
    /// The address that work requests use for the first byte.
    pub iova: u64,
    pub access: u32,
}

impl Registration {
    /// Checks access flags, and says whether they need writable memory.
    pub fn needs_writing(access: u32) -> Result<bool> {
        let known = IBV_ACCESS_LOCAL_WRITE | REMOTE | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED;
        let known = known | IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
        if access & !known != 0
            || (access & REMOTE_CHANGE != 0 && access & IBV_ACCESS_LOCAL_WRITE == 0)
        {
            return Err(Errno::INVAL);
        }
        Ok(access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND) != 0)
    }

    #[inline]
    fn slice(&self, addr: u64, len: u64) -> Option<Span> {
        self.span.slice(addr.checked_sub(self.iova)?, len)
    }
}

/// A request to bind a window.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    /// Any key that the window has had.
    pub window: u32,
    /// Its low byte becomes the window's tag.
    pub new_key: u32,
    pub region: u32,
    pub addr: u64,
    pub len: u64,
    pub access: u32,
}

struct Grant {
    key: u32,
    shows: Registration,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Region {
        windows: u32,
    },
    /// A type 2 window works only through the QP that bound it.
    Window {
        type_2: bool,
        bound: Option<(u32, QpKey)>,
    },
}

#[derive(Default)]
pub(super) struct Memory(KeyTable<Grant>);

impl Verbs {
    /// Registers a region, and returns its key, which is both local and remote.
    pub fn register(&mut self, region: Registration) -> Result<u32> {
        self.add_grant(region, Kind::Region { windows: 0 })
    }

    pub fn registration(&self, key: u32) -> Result<Registration> {
        self.shared.memory.grant(key).map(|grant| grant.shows).ok_or(STALE)
    }

    /// Changes what a region shows. It keeps its key.
    pub fn reregister(&mut self, key: u32, region: Registration) -> Result<()> {
        let shared = &mut self.shared;
        let grant = shared.memory.0.get_mut(key >> TAG_BITS).ok_or(STALE)?;
        if !matches!(grant.kind, Kind::Region { windows: 0 }) {
            return Err(Errno::BUSY);
        }
        let old = grant.shows.pd;
        let context = shared.pds.get(old).ok_or(STALE)?.context;
        shared.pds.get_mut(region.pd).filter(|pd| pd.context == context).ok_or(STALE)?.users += 1;
        shared.pds[old].users -= 1;
        grant.shows = region;
        shared.events.push_back(QpEvent::Revoked(key));
        Ok(())
    }

    pub fn alloc_window(&mut self, pd: PdKey, kind: u32) -> Result<u32> {
        if kind != IBV_MW_TYPE_1 && kind != IBV_MW_TYPE_2 {
            return Err(Errno::INVAL);
        }
        let nothing = Registration { pd, span: Span::default(), iova: 0, access: 0 };
        self.add_grant(nothing, Kind::Window { type_2: kind == IBV_MW_TYPE_2, bound: None })
    }

    /// Frees a region or a window. A region with a window on it is `EBUSY`.
    pub fn free_key(&mut self, key: u32) -> Result<()> {
        let (memory, index) = (&mut self.shared.memory, key >> TAG_BITS);
        if let Kind::Region { windows: 1.. } = memory.0.get(index).ok_or(STALE)?.kind {
            return Err(Errno::BUSY);
        }
        memory.unbind(index);
        if let Some(grant) = memory.0.remove(index) {
            self.shared.pds[grant.shows.pd].users -= 1;
            self.shared.events.push_back(QpEvent::Revoked(key));
        }
        Ok(())
    }

    fn add_grant(&mut self, shows: Registration, kind: Kind) -> Result<u32> {
        let shared = &mut self.shared;
        if shared.memory.0.len() == MAX_KEYS {
            return Err(Errno::NOMEM);
        }
        shared.use_pd(shows.pd)?;
        // No key is all zeros or all ones, which programs take for "none".
        let (tag, limit) = (shared.random.below(1 << TAG_BITS), u32::MAX >> TAG_BITS);
        let grant = |index| Grant { key: index << TAG_BITS | tag, shows, kind };
        Ok(shared.memory.0.insert(&mut shared.random, limit, grant).key)
    }
}

impl Memory {
    /// Checks a whole scatter list for the QP's own use.
    #[inline(always)]
    pub fn check(&self, pd: PdKey, sges: &[ibv_sge], write: bool) -> bool {
        let usable = |sge: &ibv_sge| self.local(pd, sge, write).is_some() || sge.length == 0;
        if let [sge] = sges { usable(sge) } else { sges.iter().all(usable) }
    }

    /// Copies out of a scatter list, from `offset` bytes into it. False if a key does not allow it.
    #[inline(always)]
    pub fn gather(&self, pd: PdKey, sges: &[ibv_sge], offset: u32, into: &mut [u8]) -> bool {
        self.walk(
            pd,
            sges,
            offset,
            into.len(),
            false,
            #[inline(always)]
            |span, range| span.read(&mut into[range]),
        )
    }

    #[inline(always)]
    pub fn scatter(&self, pd: PdKey, sges: &[ibv_sge], offset: u32, from: impl Source) -> bool {
        self.walk(
            pd,
            sges,
            offset,
            from.len(),
            true,
            #[inline(always)]
            |span, range| from.store(range, span),
        )
    }

    /// The rest of the entry that lies `offset` bytes into a scatter list, and its key.
    pub fn piece_at(&self, pd: PdKey, sges: &[ibv_sge], mut offset: u32) -> Option<(u32, Span)> {
        for sge in sges {
            if offset < sge.length {
                let span = self.local(pd, sge, false)?;
                return Some((sge.lkey, span.slice(offset.into(), (sge.length - offset).into())?));
            }
            offset -= sge.length;
        }
        None
    }

    pub fn is_region(&self, pd: PdKey, key: u32) -> bool {
        self.region(pd, key).is_some()
    }

    /// Checks a peer's access. An empty one touches nothing, so it needs no key.
    #[inline]
    pub fn remote(
        &self,
        pd: PdKey,
        qp: QpKey,
        at: Remote,
        len: u32,
        access: u32,
    ) -> Result<Span, Refusal> {
        if len == 0 {
            return Ok(Span::default());
        }
        let grant =
            self.grant(at.key).filter(|grant| grant.shows.pd == pd).ok_or(Refusal::BadKey)?;
        if let Kind::Window { type_2, bound } = grant.kind
            && bound.is_none_or(|(_, binder)| type_2 && binder != qp)
        {
            return Err(Refusal::BadKey);
        }
        if grant.shows.access & access == 0 {
            return Err(Refusal::Forbidden);
        }
        grant.shows.slice(at.addr, len.into()).ok_or(Refusal::OutOfBounds)
    }

    /// Binds a window, or with no length unbinds one of type 1. `None` if a rule forbids it.
    pub fn bind(&mut self, pd: PdKey, qp: QpKey, binding: &Binding) -> Option<()> {
        let index = binding.window >> TAG_BITS;
        let window = self.0.get(index).filter(|window| window.shows.pd == pd)?;
        let Kind::Window { type_2, bound } = window.kind else { return None };
        let zero_based = binding.access & IBV_ACCESS_ZERO_BASED != 0;
        if if type_2 { bound.is_some() || binding.len == 0 } else { zero_based } {
            return None;
        }
        let span = if binding.len == 0 { None } else { Some(self.part_to_show(pd, binding)?) };
        self.unbind(index);
        let region = binding.region >> TAG_BITS;
        if let (Some(_), Some(Grant { kind: Kind::Region { windows }, .. })) =
            (span, self.0.get_mut(region))
        {
            *windows += 1;
        }
        let iova = if zero_based { 0 } else { binding.addr };
        *self.0.get_mut(index)? = Grant {
            key: index << TAG_BITS | (binding.new_key % (1 << TAG_BITS)),
            shows: Registration {
                pd,
                span: span.unwrap_or_default(),
                iova,
                access: binding.access & REMOTE,
            },
            kind: Kind::Window { type_2, bound: span.map(|_| (region, qp)) },
        };
        Some(())
    }

    /// Unbinds a type 2 window, the only thing that a program's key can invalidate. A peer may do
    /// so only `through` the QP that bound it.
    pub fn invalidate(&mut self, pd: PdKey, key: u32, through: Option<QpKey>) -> Option<()> {
        let grant = self.grant(key).filter(|grant| grant.shows.pd == pd)?;
        let Kind::Window { type_2: true, bound: Some((_, binder)) } = grant.kind else {
            return None;
        };
        through.is_none_or(|qp| qp == binder).then(|| self.unbind(key >> TAG_BITS))
    }

    /// Forgets every key of the protection domains that `closing` picks.
    pub fn forget(&mut self, closing: impl Fn(PdKey) -> bool) {
        self.0.remove_where(|grant| closing(grant.shows.pd));
    }

    fn part_to_show(&self, pd: PdKey, binding: &Binding) -> Option<Span> {
        let region = self.region(pd, binding.region)?;
        let writes = if binding.access & REMOTE_CHANGE != 0 { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let needed = IBV_ACCESS_MW_BIND | writes;
        region.slice(binding.addr, binding.len).filter(|_| region.access & needed == needed)
    }

    fn unbind(&mut self, index: u32) {
        if let Some(Grant { kind: Kind::Window { bound, .. }, .. }) = self.0.get_mut(index)
            && let Some((region, _)) = bound.take()
            && let Some(Grant { kind: Kind::Region { windows }, .. }) = self.0.get_mut(region)
        {
            *windows -= 1;
        }
    }

    #[inline(always)]
    fn grant(&self, key: u32) -> Option<&Grant> {
        self.0.get(key >> TAG_BITS).filter(|grant| grant.key == key)
    }

    #[inline(always)]
    fn region(&self, pd: PdKey, key: u32) -> Option<&Registration> {
        let grant = self.grant(key)?;
        (matches!(grant.kind, Kind::Region { .. }) && grant.shows.pd == pd).then_some(&grant.shows)
    }

    #[inline(always)]
    fn local(&self, pd: PdKey, sge: &ibv_sge, write: bool) -> Option<Span> {
        let region = self
            .region(pd, sge.lkey)
            .filter(|region| !write || region.access & IBV_ACCESS_LOCAL_WRITE != 0)?;
        region.slice(sge.addr, sge.length.into())
    }

    /// Visits the memory behind `len` bytes of a scatter list, each piece with its place among them.
    #[inline(always)]
    fn walk(
        &self,
        pd: PdKey,
        sges: &[ibv_sge],
        mut skip: u32,
        len: usize,
        write: bool,
        mut visit: impl FnMut(Span, Range<usize>),
    ) -> bool {
        if let ([sge], 1..) = (sges, len) {
            let span =
                self.local(pd, sge, write).and_then(|all| all.slice(skip.into(), len as u64));
            return span.map(|span| visit(span, 0..len)).is_some();
        }
        let mut done = 0;
        for sge in sges {
            if done == len {
                break;
            }
            if skip >= sge.length {
                skip -= sge.length;
                continue;
            }
            let count = (len - done).min((sge.length - skip) as usize);
            let whole = self.local(pd, sge, write);
            let Some(span) = whole.and_then(|span| span.slice(skip.into(), count as u64)) else {
                return false;
            };
            visit(span, done..done + count);
            (done, skip) = (done + count, 0);
        }
        done == len
    }
}
