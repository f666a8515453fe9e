//! Who may bind which port, among all the processes of a network namespace.
//!
//! A binding holds a row of the directory. One that named its port, or listens, has a *described*
//! row, from which others read its address and flags. One whose port was chosen for it has a
//! *brief* row, which says only that the port is taken: the kernel merges those of consecutive
//! ports, so any number of connections cost it next to nothing.

use std::ops::RangeInclusive;
use std::time::Instant;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::ephemeral::{RUN, Run, Stock};
use crate::backend::{Address, PortSpace};
use crate::soft::directory::{Directory, Key, Table};
use crate::soft::link::owner::{Service, digest};
use crate::soft::route::is_any_gid;
use crate::sys::random::Random;
use crate::sys::{Errno, Result};

/// How often a claim is made again when its rival turns out to have backed off too.
const MAX_RACES: usize = 64;
/// How many of other processes' ports are leapt away from before the search goes port by port.
const MAX_LEAPS: usize = 8;
/// More rows than this under one port are nobody's honest bindings.
const MAX_RIVALS: usize = 1 << 16;

/// What a binding says about itself, in the bits that a described row has for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim(u64);

impl Claim {
    const BITS: u32 = 37;
    const ADDRESS: u64 = 0xffff_ffff;
    const FAMILY: u64 = 3 << 32;
    const ANY_ADDRESS: u64 = 1 << 34;
    const FAMILY_ONLY: u64 = 1 << 35;
    const REUSE: u64 = 1 << 36;

    /// As on Linux, a loopback address counts as the wildcard.
    pub fn new(address: &Address, family_only: bool, reuse: bool) -> Self {
        let (family, gid) = match address {
            Address::Ip(ip) => (if ip.is_ipv4() { 1 } else { 2 }, ip.ip().into()),
            Address::Ib(ib) => (3, ib.gid),
        };
        let place = if is_any(address) { Self::ANY_ADDRESS } else { digest(gid) };
        let flag = |set, bit| if set { bit } else { 0 };
        Self(family << 32 | place | flag(family_only, Self::FAMILY_ONLY) | flag(reuse, Self::REUSE))
    }

    /// Whether both can be on one port.
    fn beside(self, other: Self) -> Result<()> {
        let (both, either, differ) = (self.0 & other.0, self.0 | other.0, self.0 ^ other.0);
        if both & Self::REUSE != 0 || (both & Self::FAMILY_ONLY != 0 && differ & Self::FAMILY != 0)
        {
            Ok(())
        } else if either & Self::ANY_ADDRESS != 0 {
            Err(Errno::ADDRNOTAVAIL)
        } else if differ & (Self::FAMILY | Self::ADDRESS) == 0 {
            Err(Errno::ADDRINUSE)
        } else {
            Ok(())
        }
    }
}

/// Whether an address stands for the whole host rather than for one port.
pub fn is_any(address: &Address) -> bool {
    match address {
        Address::Ip(address) => address.ip().is_unspecified() || address.ip().is_loopback(),
        Address::Ib(address) => is_any_gid(address.gid),
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub service: Service,
    claim: Claim,
    row: Key,
    /// Its row came from the stock, and goes back through it.
    stocked: bool,
}

fn brief_row(service: Service) -> Key {
    Key(Table::Binding, 1 << (Service::BITS + Claim::BITS) | service.index())
}

fn release_run(directory: &mut Directory, (space, ports): Run) {
    directory.release_run(brief_row(Service { space, port: ports.start }), ports.len() as u64);
}

fn described_row(service: Service, claim: Claim) -> Key {
    Key(Table::Binding, service.index() << Claim::BITS | claim.0)
}

/// The claims of the described rows that other processes have on a port.
fn described_by_others(directory: &Directory, service: Service) -> SmallVec<[Claim; 4]> {
    let first = described_row(service, Claim(0)).1;
    let mut unsearched: SmallVec<[_; 4]> = SmallVec::new();
    unsearched.push(first..first + (1 << Claim::BITS));
    let mut claims = SmallVec::new();
    while let Some(range) = unsearched.pop().filter(|_| claims.len() < MAX_RIVALS) {
        let start = Key(Table::Binding, range.start);
        if let Some(run) = directory.other_holds_in(start, range.end - range.start) {
            claims.extend(run.clone().take(MAX_RIVALS).map(|row| Claim(row - first)));
            let around = [range.start..run.start, run.end..range.end];
            unsearched.extend(around.into_iter().filter(|range| !range.is_empty()));
        }
    }
    claims
}

pub fn is_bound_by_other(directory: &Directory, service: Service) -> bool {
    directory.held_by_other(brief_row(service))
        || !described_by_others(directory, service).is_empty()
}

/// This process's bindings.
#[derive(Default)]
pub struct PortSpaces {
    /// For each port, how many bindings make each claim.
    own: FxHashMap<Service, SmallVec<[(Claim, u32); 1]>>,
    last_chosen: Option<u16>,
    /// Ports whose brief rows are held with no binding.
    stock: Stock,
}

impl PortSpaces {
    pub fn bind(
        &mut self,
        directory: &mut Directory,
        service: Service,
        claim: Claim,
    ) -> Result<Binding> {
        self.check_own(service, claim)?;
        let row = described_row(service, claim);
        let check_others = |directory: &Directory| {
            if directory.held_by_other(brief_row(service)) {
                // All that is known of it is that it does not share.
                return claim.beside(Claim(claim.0 & !Claim::REUSE));
            }
            described_by_others(directory, service)
                .iter()
                .try_for_each(|&other| claim.beside(other))
        };
        for _ in 0..MAX_RACES {
            directory.hold(row)?;
            if check_others(directory).is_ok() {
                return Ok(self.record(Binding { service, claim, row, stocked: false }));
            }
            // Rivals may see each other and both let go. The last to do so sees the port free.
            directory.release(row);
            check_others(directory)?;
        }
        Err(Errno::ADDRINUSE)
    }

    /// [`Self::bind_any`] for an id that will connect. Call [`Self::expire_stock`] afterwards.
    pub fn bind_source(
        &mut self,
        (directory, random): (&mut Directory, &mut Random),
        space: PortSpace,
        range: RangeInclusive<u16>,
        claim: Claim,
        now: Instant,
    ) -> Result<Binding> {
        if self.stock.note_choice(&range, now) {
            self.claim_run(directory, space, &range);
        }
        while let Some(service) = self.stock.take() {
            let row = brief_row(service);
            if service.space == space
                && range.contains(&service.port)
                && !self.own.contains_key(&service)
            {
                self.last_chosen = Some(service.port);
                return Ok(self.record(Binding { service, claim, row, stocked: true }));
            }
            directory.release(row);
        }
        self.bind_any((directory, random), space, range, claim)
    }

    /// Gives back the stock if it is time. Otherwise says when to call this again.
    pub fn expire_stock(&mut self, directory: &mut Directory, now: Instant) -> Option<Instant> {
        if self.stock.expiry()? <= now {
            self.stock.empty().for_each(|run| release_run(directory, run));
        }
        self.stock.expiry()
    }

    /// Stocks the ports that follow the last one chosen, if no other process has any of them.
    fn claim_run(
        &mut self,
        directory: &mut Directory,
        space: PortSpace,
        range: &RangeInclusive<u16>,
    ) {
        let last = self.last_chosen.filter(|port| range.contains(port));
        let Some(last) = last.filter(|&port| range.end() - port > RUN) else { return };
        let (first, count) = (Service { space, port: last + 1 }, u64::from(RUN));
        if directory.hold_run(brief_row(first), count).is_err() {
            return;
        }
        self.stock.fill((space, first.port..first.port + RUN));
        let described = described_row(first, Claim(0));
        if directory.other_holds_in(brief_row(first), count).is_some()
            || directory.other_holds_in(described, count << Claim::BITS).is_some()
        {
            self.stock.empty().for_each(|run| release_run(directory, run));
        }
    }

    /// Binds a port of `range` that nobody uses.
    pub fn bind_any(
        &mut self,
        (directory, random): (&mut Directory, &mut Random),
        space: PortSpace,
        range: RangeInclusive<u16>,
        claim: Claim,
    ) -> Result<Binding> {
        let count = range.len();
        let mut anywhere = || range.start() + random.below(count as u32) as u16;
        let after = |port| if port < *range.end() { port + 1 } else { *range.start() };
        let last = self.last_chosen.filter(|port| range.contains(port));
        let mut port = last.unwrap_or_else(&mut anywhere);
        let (mut leaps, mut untried) = (0, count);
        while untried > 0 {
            (port, untried) = (after(port), untried - 1);
            let service = Service { space, port };
            if self.own.contains_key(&service) {
                continue;
            }
            let row = brief_row(service);
            directory.hold(row)?;
            if !directory.held_by_other(row) && described_by_others(directory, service).is_empty() {
                self.last_chosen = Some(port);
                return Ok(self.record(Binding { service, claim, row, stocked: false }));
            }
            directory.release(row);
            // Two processes that took turns along one stretch would leave nothing to merge.
            if leaps < MAX_LEAPS {
                (port, leaps, untried) = (anywhere(), leaps + 1, count);
            }
        }
        Err(Errno::ADDRNOTAVAIL)
    }

    /// Changes a binding's claim, and describes it. On failure the old one stands.
    pub fn rebind(
        &mut self,
        directory: &mut Directory,
        old: Binding,
        claim: Claim,
    ) -> Result<Binding> {
        self.forget(&old);
        let new = self.bind(directory, old.service, claim);
        match new {
            Ok(_) => directory.release(old.row),
            Err(_) => _ = self.record(old),
        }
        new
    }

    /// Notes, for this process alone, that a wildcard binding has settled on an address.
    pub fn narrow(&mut self, old: Binding, claim: Claim) -> Binding {
        if claim == old.claim {
            return old;
        }
        let new = self.record(Binding { claim, ..old });
        self.forget(&old);
        new
    }

    pub fn release(&mut self, directory: &mut Directory, binding: Binding) {
        self.forget(&binding);
        if !binding.stocked {
            directory.release(binding.row);
        } else if let Some(run) = self.stock.spend(binding.service) {
            release_run(directory, run);
        }
    }

    fn check_own(&self, service: Service, claim: Claim) -> Result<()> {
        self.own.get(&service).into_iter().flatten().try_for_each(|&(other, _)| claim.beside(other))
    }

    fn record(&mut self, binding: Binding) -> Binding {
        let claims = self.own.entry(binding.service).or_default();
        match claims.iter_mut().find(|(claim, _)| *claim == binding.claim) {
            Some((_, count)) => *count += 1,
            None => claims.push((binding.claim, 1)),
        }
        binding
    }

    fn forget(&mut self, binding: &Binding) {
        let Some(claims) = self.own.get_mut(&binding.service) else { return };
        claims.retain(|(claim, count)| {
            *count -= u32::from(*claim == binding.claim);
            *count > 0
        });
        if claims.is_empty() {
            self.own.remove(&binding.service);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;
    use crate::sys::Fd;

    struct Process(PortSpaces, Directory, #[expect(dead_code, reason = "it keeps the node")] Fd);

    fn process() -> Process {
        let (directory, socket) = Directory::join(&mut Random::default()).unwrap();
        Process(PortSpaces::default(), directory, socket)
    }

    fn claim(ip: &str, family_only: bool, reuse: bool) -> Claim {
        Claim::new(&Address::Ip(SocketAddr::new(ip.parse().unwrap(), 0)), family_only, reuse)
    }

    impl Process {
        /// Four ports that nothing else uses, because no other process has this one's node.
        fn ports(&self) -> RangeInclusive<u16> {
            let first = 8192 + 4 * self.1.node().number() as u16;
            first..=first + 3
        }

        fn bind(&mut self, port: u16, claim: Claim) -> Result<Binding> {
            self.0.bind(&mut self.1, Service { space: PortSpace::Ipoib, port }, claim)
        }

        fn bind_any(&mut self, ports: RangeInclusive<u16>) -> Result<Binding> {
            let shared = (&mut self.1, &mut Random::default());
            self.0.bind_any(shared, PortSpace::Ipoib, ports, claim("0.0.0.0", true, false))
        }
    }

    #[test]
    fn the_rules_are_the_same_within_a_process_and_between_two() {
        let v4 = |ip| claim(ip, true, false);
        let shared = claim("192.0.2.2", true, true);
        for (first, second, outcome) in [
            (v4("192.0.2.2"), v4("192.0.2.2"), Err(Errno::ADDRINUSE)),
            (v4("192.0.2.2"), v4("192.0.2.3"), Ok(())),
            (v4("192.0.2.2"), v4("0.0.0.0"), Err(Errno::ADDRNOTAVAIL)),
            (v4("0.0.0.0"), claim("::", false, false), Err(Errno::ADDRNOTAVAIL)),
            (v4("0.0.0.0"), claim("::", true, false), Ok(())),
            (shared, shared, Ok(())),
            (shared, v4("192.0.2.2"), Err(Errno::ADDRINUSE)),
        ] {
            let (mut a, mut b) = (process(), process());
            let port = *a.ports().start();
            a.bind(port, first).unwrap();
            assert_eq!(b.bind(port, second).map(|bound| b.0.release(&mut b.1, bound)), outcome);
            assert_eq!(a.bind(port, second).map(drop), outcome);
        }
    }

    #[test]
    fn a_shared_port_becomes_exclusive_only_once_alone() {
        let (mut a, mut b) = (process(), process());
        let port = *a.ports().start();
        let [shared, alone] = [true, false].map(|reuse| claim("192.0.2.2", true, reuse));
        let (ours, theirs) = (a.bind(port, shared).unwrap(), b.bind(port, shared).unwrap());
        assert_eq!(a.0.rebind(&mut a.1, ours, alone).map(drop), Err(Errno::ADDRINUSE));
        b.0.release(&mut b.1, theirs);
        a.0.rebind(&mut a.1, ours, alone).unwrap();
        assert_eq!(b.bind(port, shared).map(drop), Err(Errno::ADDRINUSE));
    }

    #[test]
    fn ports_that_are_held_by_the_run_come_back_after_a_pause() {
        let (mut a, mut b, now) = (process(), process(), Instant::now());
        // The other tests keep to a port space of their own.
        let (space, any) = (PortSpace::Ib, claim("0.0.0.0", true, false));
        let choose = |a: &mut Process| {
            let shared = (&mut a.1, &mut Random::default());
            a.0.bind_source(shared, space, 30_000..=60_000, any, now).unwrap()
        };
        let first = std::iter::repeat_with(|| choose(&mut a)).find(|bound| bound.stocked).unwrap();
        let after = |steps| Service { space, port: first.service.port + steps };
        let mut free = || [0, 1, 2, 3].map(|steps| b.0.bind(&mut b.1, after(steps), any).is_ok());
        a.0.bind(&mut a.1, after(1), any).unwrap();
        assert_eq!(choose(&mut a).service, after(2));
        a.0.release(&mut a.1, first);
        assert_eq!(free(), [false; 4]);

        let expiry = a.0.expire_stock(&mut a.1, now).unwrap();
        assert_eq!(a.0.expire_stock(&mut a.1, expiry), None);
        assert_eq!(free(), [true, false, false, true]);
    }

    #[test]
    fn chosen_ports_run_out_and_come_back() {
        let (mut a, mut b) = (process(), process());
        let ports = a.ports();
        b.bind(*ports.start(), claim("192.0.2.2", true, true)).unwrap();
        let theirs = b.bind_any(ports.clone()).unwrap();
        let taken = a.bind(theirs.service.port, claim("192.0.2.2", true, false));
        assert_eq!(taken.map(drop), Err(Errno::ADDRINUSE));
        a.bind_any(ports.clone()).and_then(|_| a.bind_any(ports.clone())).unwrap();
        assert_eq!(a.bind_any(ports.clone()).map(drop), Err(Errno::ADDRNOTAVAIL));
        b.0.release(&mut b.1, theirs);
        assert_eq!(a.bind_any(ports).unwrap().service, theirs.service);
    }
}
