//! The thread that waits on the descriptors of all sockets. It starts with the first of them.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::table;
use super::watch::Sleeper;
use crate::sys::fork::PerProcess;
use crate::sys::{Errno, Fd, Result, boundary, thread};

/// What a descriptor is to its socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Events,
    Completions,
    Keepalive,
    Udp,
    Grace,
}

impl Source {
    const ALL: [Self; 5] =
        [Self::Events, Self::Completions, Self::Keepalive, Self::Udp, Self::Grace];

    fn of(self, socket: RawFd) -> EventData {
        EventData::new_u64((self as u64) << 32 | u64::from(socket.cast_unsigned()))
    }
}

/// Has `socket`, which is in the table, served whenever `fd` becomes readable, until it is closed.
pub fn watch(fd: RawFd, source: Source, socket: RawFd) -> Result<()> {
    // A forked child may keep a channel open, and readable, when its socket has gone. So those are
    // edge-triggered. Datagrams are not, because a flood must not be drained in one turn.
    let trigger = if source == Source::Udp { EventFlags::empty() } else { EventFlags::ET };
    // SAFETY: the socket keeps it open.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    epoll::add(poller()?, fd, source.of(socket), EventFlags::IN | trigger)
}

/// A timer that has `socket` served after `period`, and again each period in which it is read.
pub fn every(period: Duration, source: Source, socket: RawFd) -> Result<Fd> {
    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
    let timer = Fd::open(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags))?;
    let period = Timespec::try_from(period).or(Err(Errno::INVAL))?;
    let times = Itimerspec { it_interval: period, it_value: period };
    rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &times)?;
    watch(timer.as_raw_fd(), source, socket).map(|()| timer)
}

/// Whether `socket` is served when its UDP socket can send, too.
pub fn watch_for_room(udp: &Fd, socket: RawFd, wanted: bool) -> Result<()> {
    let room = if wanted { EventFlags::OUT } else { EventFlags::empty() };
    epoll::modify(poller()?, udp, Source::Udp.of(socket), EventFlags::IN | room)
}

fn poller() -> Result<&'static Fd> {
    static POLLER: PerProcess<Arc<Fd>> = PerProcess::new();
    let start = || {
        // This leaves a spare, so that one thread can wait even when no descriptor is left.
        Sleeper::new()?;
        let poller = Arc::new(Fd::open(|| epoll::create(CreateFlags::CLOEXEC))?);
        let served = Arc::clone(&poller);
        thread::spawn(c"wirecm-rsocket", move || serve(&served)).map(|()| poller)
    };
    POLLER.get_or_try_init(start).map(|poller| &**poller)
}

fn serve(poller: &Fd) {
    let mut events = [MaybeUninit::uninit(); 64];
    loop {
        let ready = match epoll::wait(poller, &mut events, None) {
            Ok((ready, _)) => ready,
            Err(Errno::INTR) => continue,
            Err(errno) => return log::error!("rsockets can no longer wait: {errno}"),
        };
        for token in ready.iter().map(|event| { event.data }.u64()) {
            let (source, fd) = (Source::ALL[(token >> 32) as usize], token as RawFd);
            // The socket may have been closed. Its successor takes no harm from being served.
            let _ = boundary::guard(|| table::socket(fd).map(|socket| socket.serve(source)));
        }
    }
}
