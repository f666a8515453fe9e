//! How a thread of the program waits for an event: it looks, spins for a moment, and then sleeps.

#![forbid(unsafe_code)]

use std::os::fd::RawFd;

use super::{Engine, enter, leave, spin, with};
use crate::soft::event_queue::EventQueue;
use crate::sys::lock::MutexGuard;
use crate::sys::{Errno, Result, wait};

/// Names a channel, which another thread may destroy whenever the engine's lock is free.
pub trait Channel: Copy {
    type Queued;
    type Event;

    fn queue(self, engine: &mut Engine) -> Result<&mut EventQueue<Self::Queued>>;

    /// Makes the program's event of one that has just left the queue.
    fn hand_out(self, engine: &mut Engine, queued: Self::Queued) -> Self::Event;

    /// The program came before its event did, so it does not wait in `poll`.
    fn on_waited(self, _: &mut Engine) {}
}

enum Look<T> {
    Found(T),
    Sleep(RawFd),
    Destroyed,
}

/// Takes the next event, waiting unless the channel's descriptor has `O_NONBLOCK`.
pub async fn next_event<C: Channel>(channel: C) -> Result<C::Event> {
    loop {
        let look = enter().and_then(|mut engine| {
            let look = look(&mut engine, channel);
            leave(engine);
            look
        });
        match look? {
            Look::Found(event) => return Ok(event),
            Look::Sleep(fd) => wait::take_one(fd).await?,
            // Its descriptor is no longer ours, and a wait in the kernel would have gone on.
            Look::Destroyed => _ = wait::poll(&mut [], None).await?,
        }
        let redeemed = with(|engine| {
            let queued = channel.queue(engine)?.redeem();
            Ok(queued.map(|queued| channel.hand_out(engine, queued)))
        });
        if let Some(event) = redeemed? {
            return Ok(event);
        }
    }
}

fn look<C: Channel>(engine: &mut MutexGuard<'_, Engine>, channel: C) -> Result<Look<C::Event>> {
    let queue = channel.queue(engine)?;
    if let Some(queued) = queue.pop() {
        return Ok(Look::Found(channel.hand_out(engine, queued)));
    }
    let (fd, serial) = (queue.fd(), queue.serial);
    queue.watch();
    engine.step();

    let queue = channel.queue(engine)?;
    let mut found = queue.pop();
    let blocks = if found.is_some() { Ok(false) } else { queue.blocks() };
    if blocks == Ok(true) {
        spin::until(engine, |engine| {
            let Some(queue) = same_queue(engine, channel, serial) else { return true };
            found = queue.pop();
            found.is_some()
        });
    }
    let Some(queue) = same_queue(engine, channel, serial) else { return Ok(Look::Destroyed) };
    let found = found.or_else(|| queue.pop());
    queue.unwatch();
    match (found, blocks?) {
        (Some(queued), waited) => {
            if waited {
                channel.on_waited(engine);
            }
            Ok(Look::Found(channel.hand_out(engine, queued)))
        }
        (None, true) => Ok(Look::Sleep(fd)),
        (None, false) => Err(Errno::AGAIN),
    }
}

fn same_queue<C: Channel>(
    engine: &mut Engine,
    channel: C,
    serial: u64,
) -> Option<&mut EventQueue<C::Queued>> {
    channel.queue(engine).ok().filter(|queue| queue.serial == serial)
}
