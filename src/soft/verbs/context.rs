//! Open devices, their protection domains and their asynchronous events.

#![forbid(unsafe_code)]

use std::os::fd::RawFd;

use super::limits::MAX_PD;
use super::{ContextKey, Cookie, CqKey, PdKey, QpKey, STALE, Shared, SrqKey, Verbs};
use crate::backend::verbs::*;
use crate::soft::event_queue::EventQueue;
use crate::soft::port::PortEvent;
use crate::sys::{Counter, Errno, Result};

/// Port events that nobody reads stop being queued here. Those of objects are bounded by the objects.
const MAX_UNREAD_PORT_EVENTS: u32 = 1024;

pub(super) struct Context {
    pub device: u8,
    /// The device has been removed: nothing more can be made on it.
    dead: bool,
    events: EventQueue<AsyncEvent>,
    unread_port_events: u32,
}

pub(super) struct Pd {
    pub context: ContextKey,
    pub users: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    /// One of `IBV_EVENT_*`.
    pub kind: u32,
    pub subject: Subject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Device,
    Port(u8),
    Cq(CqKey, Cookie),
    Srq(SrqKey, Cookie),
    Qp(QpKey, Cookie),
}

impl Verbs {
    /// Opens a device. `counter` becomes its `async_fd`.
    pub fn open(&mut self, device: u8, counter: Counter) -> ContextKey {
        let events = EventQueue::on(counter);
        self.shared.contexts.insert(Context { device, dead: false, events, unread_port_events: 0 })
    }

    /// Closes a device, and destroys whatever is left on it. Completion channels outlive it.
    pub fn close(&mut self, context: ContextKey) {
        let left: Vec<QpKey> =
            self.qps.iter().filter(|(_, qp)| qp.context == context).map(|(key, _)| key).collect();
        for key in left {
            self.detach_all(key);
            let _ = self.destroy_qp(key);
        }
        let shared = &mut self.shared;
        let closing = |pd: PdKey| shared.pds[pd].context == context;
        shared.memory.forget(closing);
        shared.srqs.retain(|_, srq| !closing(srq.queue.pd));
        self.ahs.retain(|_, (pd, _)| !closing(*pd));
        shared.pds.retain(|_, pd| pd.context != context);
        let left = shared.cqs.iter().filter(|(_, cq)| cq.context == context).map(|(key, _)| key);
        for key in left.collect::<Vec<_>>() {
            let _ = self.destroy_cq(key);
        }
        self.shared.contexts.remove(context);
    }

    pub fn async_fd(&self, context: ContextKey) -> Result<RawFd> {
        Ok(self.shared.contexts.get(context).ok_or(STALE)?.events.fd())
    }

    /// Takes the next event, for a caller who has read the descriptor. Destroying its subject will
    /// report it as one to be acknowledged.
    pub fn pop_async_event(&mut self, context: ContextKey) -> Result<Option<AsyncEvent>> {
        let context = self.shared.contexts.get_mut(context).ok_or(STALE)?;
        let event = context.events.redeem();
        match event.map(|event| event.subject) {
            Some(Subject::Cq(key, _)) => self.shared.cqs[key].async_reported += 1,
            Some(Subject::Srq(key, _)) => self.shared.srqs[key].reported += 1,
            Some(Subject::Qp(key, _)) => self.qps[key].reported += 1,
            Some(Subject::Port(_)) => context.unread_port_events -= 1,
            Some(Subject::Device) | None => {}
        }
        Ok(event)
    }

    pub fn alloc_pd(&mut self, context: ContextKey) -> Result<PdKey> {
        self.shared.live_context(context)?;
        if self.shared.pds.len() == MAX_PD {
            return Err(Errno::NOMEM);
        }
        Ok(self.shared.pds.insert(Pd { context, users: 0 }))
    }

    pub fn dealloc_pd(&mut self, pd: PdKey) -> Result<()> {
        if self.shared.pds.get(pd).ok_or(STALE)?.users > 0 {
            return Err(Errno::BUSY);
        }
        self.shared.pds.remove(pd);
        Ok(())
    }

    /// Tells the open devices of a change to a port. Removal also fails their QPs.
    pub fn handle_port_event(&mut self, event: PortEvent) {
        let (port, kind) = match event {
            PortEvent::Up(port) => (port, IBV_EVENT_PORT_ACTIVE),
            PortEvent::Down(port) => (port, IBV_EVENT_PORT_ERR),
            PortEvent::GidChange(port) => (port, IBV_EVENT_GID_CHANGE),
            PortEvent::DeviceRemoved(device) => return self.remove_device(device),
            PortEvent::Failover(_) => return,
        };
        for context in self.shared.contexts.values_mut() {
            if context.device == port.device && context.unread_port_events < MAX_UNREAD_PORT_EVENTS
            {
                context.unread_port_events += 1;
                context.events.push(AsyncEvent { kind, subject: Subject::Port(port.number) });
            }
        }
    }

    fn remove_device(&mut self, device: u8) {
        for context in self.shared.contexts.values_mut().filter(|context| context.device == device)
        {
            context.dead = true;
            context
                .events
                .push(AsyncEvent { kind: IBV_EVENT_DEVICE_FATAL, subject: Subject::Device });
        }
        let on_it = self.qps.iter().filter(|(_, qp)| qp.attributes.port.device == device);
        for key in on_it.map(|(key, _)| key).collect::<Vec<_>>() {
            self.stop_qp(key);
        }
    }
}

impl Shared {
    pub(super) fn live_context(&self, context: ContextKey) -> Result<&Context> {
        let context = self.contexts.get(context).ok_or(STALE)?;
        if context.dead { Err(Errno::IO) } else { Ok(context) }
    }

    /// The context and device of a protection domain on which things can still be made.
    pub(super) fn live_pd(&self, pd: PdKey) -> Result<(ContextKey, u8)> {
        let context = self.pds.get(pd).ok_or(STALE)?.context;
        Ok((context, self.live_context(context)?.device))
    }

    /// Counts one more user of a protection domain.
    pub(super) fn use_pd(&mut self, pd: PdKey) -> Result<()> {
        self.live_pd(pd)?;
        self.pds[pd].users += 1;
        Ok(())
    }

    #[cold]
    pub(super) fn raise(&mut self, context: ContextKey, kind: u32, subject: Subject) {
        self.contexts[context].events.push(AsyncEvent { kind, subject });
    }

    pub(super) fn withdraw(&mut self, context: ContextKey, subject: Subject) {
        self.contexts[context].events.withdraw_where(|event| event.subject == subject);
    }
}
