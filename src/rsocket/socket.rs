//! A socket's life and lock, and how a call waits for it.

#![forbid(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::config;
use super::datagram::Datagrams;
use super::options::Options;
use super::service::Source;
use super::stream::Stream;
use super::table::{self, Entry};
use super::watch::{Ready, Sleeper, Watcher, Watchers};
use crate::sys::lock::Mutex;
use crate::sys::{Errno, Result};

pub struct Socket {
    fd: RawFd,
    state: Mutex<State>,
}

pub(super) struct State {
    pub kind: Kind,
    pub options: Options,
    /// The directions in which a call is asleep half way through its buffers. Others must wait.
    pub busy: Ready,
    pub watchers: Watchers,
}

pub(super) enum Kind {
    Stream(Stream),
    Datagrams(Datagrams),
    Closed,
}

/// What streams and datagrams have in common. None of it blocks.
pub(super) trait Transport {
    /// The descriptor that the program knows the socket by.
    fn fd(&self) -> Result<RawFd>;
    /// Hands its descriptors to the service thread.
    fn start(&mut self, options: &Options) -> Result<()>;
    /// One of them has become ready.
    fn serve(&mut self, source: Source, options: &mut Options);
    /// Takes in what has completed, and posts what that makes due.
    fn advance(&mut self, options: &mut Options);
    /// As [`super::queue::Queue::arm`], for all its queues.
    fn arm(&mut self, again: bool) -> bool;
    /// Whether it must be advanced even if nobody is waiting.
    fn is_held_up(&self) -> bool;
    fn ready(&self) -> Ready;
    /// A count that changes whenever there is more to receive or to accept.
    fn arrivals(&self) -> u64;
}

impl Kind {
    fn transport(&mut self) -> Option<&mut dyn Transport> {
        match self {
            Self::Stream(stream) => Some(stream),
            Self::Datagrams(datagrams) => Some(datagrams),
            Self::Closed => None,
        }
    }
}

impl State {
    pub fn advance(&mut self) {
        if let Some(transport) = self.kind.transport() {
            transport.advance(&mut self.options);
        }
    }

    pub fn ready(&mut self) -> Ready {
        self.kind.transport().map_or(Ready::CLOSED, |transport| transport.ready())
    }

    /// Ends every use of the lock: the watchers hear what has changed, and as long as there are any,
    /// the next completion will reach the service thread.
    fn settle(&mut self, arm_again: bool) {
        // Once before advancing too, or room that was used up and came back would be no news.
        self.observe();
        let watched = self.watchers.any();
        let armed = |transport: &mut dyn Transport| {
            (watched || transport.is_held_up()) && transport.arm(arm_again)
        };
        if self.kind.transport().is_some_and(armed) {
            self.advance();
            self.observe();
        }
    }

    fn observe(&mut self) {
        let arrivals = self.kind.transport().map_or(0, |transport| transport.arrivals());
        let ready = self.ready();
        self.watchers.observe(ready, arrivals);
    }
}

impl Socket {
    /// Gives it to the program.
    pub(super) fn open(mut kind: Kind, options: Options) -> Result<Arc<Self>> {
        let fd = kind.transport().ok_or(Errno::BADF)?.fd()?;
        let state = State { kind, options, busy: Ready::empty(), watchers: Watchers::default() };
        let socket = Arc::new(Self { fd, state: Mutex::new(state) });
        table::insert(fd, Entry::Socket(Arc::clone(&socket)));
        let started = socket.with(|State { kind, options, .. }| {
            kind.transport().ok_or(Errno::BADF)?.start(options)
        });
        started.inspect_err(|_| socket.end())?;
        Ok(socket)
    }

    /// Frees it at once. Calls that are waiting for it fail with `EBADF`.
    pub(super) fn end(&self) {
        self.with(|state| {
            if !matches!(state.kind, Kind::Closed) {
                table::remove(self.fd);
                state.kind = Kind::Closed;
            }
        });
    }

    pub fn fd(&self) -> RawFd {
        self.fd
    }

    pub(super) fn with<T>(&self, run: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = run(&mut state);
        state.settle(false);
        result
    }

    pub(super) fn serve(&self, source: Source) {
        self.with(|State { kind, options, .. }| {
            kind.transport().into_iter().for_each(|transport| transport.serve(source, options));
        });
    }

    /// What it is ready for. `seen` runs after the watchers have heard of that, and before they can
    /// hear of anything later.
    pub(super) fn check(&self, seen: impl FnOnce(Ready)) -> Ready {
        let mut state = self.state.lock();
        state.advance();
        state.settle(false);
        let ready = state.ready();
        seen(ready);
        ready
    }

    /// The watcher hears of what changes from now on, so it must look once for itself.
    pub(super) fn watch(&self, interest: Ready, watcher: Weak<dyn Watcher>) {
        let mut state = self.state.lock();
        state.watchers.add(interest, watcher);
        // A built-in device takes arming as notice that the thread will stop polling it.
        state.settle(true);
    }

    /// Repeats `attempt` for as long as it gives `EAGAIN`, which it may only while the socket is
    /// not ready for `interest`, or needs another arrival.
    pub(super) async fn until<T>(
        &self,
        interest: Ready,
        patient: bool,
        mut attempt: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        let mut attempt = || {
            let result = self.with(|state| {
                state.advance();
                attempt(state)
            });
            (!patient || !matches!(result, Err(Errno::AGAIN))).then_some(result)
        };
        if let Some(result) = spin(&mut attempt) {
            return result;
        }
        let sleeper = Sleeper::new()?;
        self.watch(interest, Arc::downgrade(&sleeper) as _);
        loop {
            match attempt() {
                Some(result) => return result,
                None => sleeper.sleep().await?,
            }
        }
    }
}

/// Tries for as long as the administrator thinks better than a sleep.
pub(super) fn spin<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    attempt().or_else(|| {
        let deadline = Instant::now() + config::get().polling_time;
        std::iter::from_fn(|| (Instant::now() < deadline).then(&mut attempt)).flatten().next()
    })
}
