//! An id's life: its state and lock, its channel, and its end.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::sync::Arc;

use super::acks::Acks;
use super::connect::Depths;
use super::ece::Negotiation;
use super::multicast::Group;
use super::resolver::Lookup;
use super::{Channel, Device, Event, registry, require};
use crate::backend::cma::rdma_cm_id;
use crate::backend::verbs::*;
use crate::backend::{Backend, Id, PortCaps, PortSpace, event};
use crate::sys::fork::Epoch;
use crate::sys::lock::{Mutex, MutexGuard};
use crate::sys::{Errno, Result, memory};

/// It lives until [`CmId::destroy`], however many references there are.
///
/// The program may set the pointers of the public struct, and must keep them valid while it uses
/// the id. Every verb that this layer calls on them relies on that.
#[repr(C)]
pub struct CmId {
    public: UnsafeCell<rdma_cm_id>,
    state: Mutex<State>,
    pub(super) backend: &'static dyn Backend,
    pub(super) uid: u64,
    pub(super) handle: u64,
    pub(super) epoch: Epoch,
    pub(super) acks: Acks,
}

// SAFETY: the library changes the public struct only under `state`, and verbs objects and the
// program's contexts belong to no thread.
unsafe impl Send for CmId {}
// SAFETY: as above.
unsafe impl Sync for CmId {}

pub(super) struct State {
    pub channel: Arc<Channel>,
    /// The channel is the id's own, and each call waits for its event.
    pub synchronous: bool,
    pub device: Option<Arc<Device>>,
    /// Those of the id's port; empty until it has one.
    pub caps: PortCaps,
    pub paths: Vec<ibv_sa_path_rec>,
    /// What the connect request asked for.
    pub requested: Depths,
    pub ece: Negotiation,
    /// Another thread is destroying the QP.
    pub qp_is_going: bool,
    /// `CONNECT_ERROR` has ended the connection, so its other endings are not reported.
    pub connect_failed: bool,
    /// Goes in front of the private data of the next connect.
    pub data_prefix: Vec<u8>,
    /// How a listening endpoint makes the QPs of its requests.
    pub qp_template: Option<Box<ibv_qp_init_attr>>,
    pub groups: Vec<Group>,
    pub lookup: Lookup,
}

/// An id, held against other threads of the library. Never kept across a wait.
pub(super) struct Locked<'a> {
    pub id: &'a CmId,
    pub public: &'a mut rdma_cm_id,
    pub state: MutexGuard<'a, State>,
}

impl CmId {
    /// Without a channel the id is synchronous. `qp_type` defaults to the port space's.
    pub fn create(
        channel: Option<Arc<Channel>>,
        context: *mut c_void,
        space: PortSpace,
        qp_type: Option<ibv_qp_type>,
    ) -> Result<Arc<Self>> {
        let qp_type = qp_type.unwrap_or(match space {
            PortSpace::Udp | PortSpace::Ipoib => IBV_QPT_UD,
            PortSpace::Tcp | PortSpace::Ib => IBV_QPT_RC,
        });
        memory::require_room()?;
        let synchronous = channel.is_none();
        let channel = channel.map_or_else(Channel::create, Ok)?;
        let uid = registry::new_uid();
        let handle = channel.backend.create_id(channel.fd()?, uid, space, qp_type)?.handle;
        let public = rdma_cm_id { context, ps: space as u32, qp_type, ..Default::default() };
        Ok(Self::register(public, channel, synchronous, uid, handle))
    }

    pub(super) fn register(
        public: rdma_cm_id,
        channel: Arc<Channel>,
        synchronous: bool,
        uid: u64,
        handle: u64,
    ) -> Arc<Self> {
        let id = Arc::new(Self {
            public: UnsafeCell::new(rdma_cm_id { channel: channel.as_raw(), ..public }),
            backend: channel.backend,
            uid,
            handle,
            epoch: Epoch::current(),
            acks: Acks::default(),
            state: Mutex::new(State {
                channel,
                synchronous,
                device: None,
                caps: PortCaps::empty(),
                paths: Vec::new(),
                requested: Depths::default(),
                ece: Negotiation::default(),
                qp_is_going: false,
                connect_failed: false,
                data_prefix: Vec::new(),
                qp_template: None,
                groups: Vec::new(),
                lookup: Lookup::Idle,
            }),
        });
        registry::insert(uid, &id);
        id
    }

    /// Valid until the id is destroyed.
    pub fn as_raw(&self) -> *mut rdma_cm_id {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// # Safety
    /// `raw` is NULL, which is `EINVAL`, or an id that has not been destroyed.
    pub unsafe fn borrow_raw(raw: *mut rdma_cm_id) -> Result<Arc<Self>> {
        require(!raw.is_null())?;
        // SAFETY: the registry holds a reference, which is left alone.
        Ok(Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(raw.cast()) })))
    }

    /// `EACCES` in a forked child, where the lock may be held for ever.
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        if !self.epoch.is_current() {
            return Err(Errno::ACCESS);
        }
        let state = self.state.lock();
        // SAFETY: the lock is held for as long as the reference lives.
        Ok(Locked { id: self, public: unsafe { &mut *self.public.get() }, state })
    }

    /// Reads the struct that C sees.
    pub fn inspect<T>(&self, read: impl FnOnce(&rdma_cm_id) -> T) -> Result<T> {
        Ok(read(self.lock()?.public))
    }

    pub fn channel(&self) -> Result<Arc<Channel>> {
        Ok(Arc::clone(&self.lock()?.state.channel))
    }

    pub fn device(&self) -> Result<Option<Arc<Device>>> {
        Ok(self.lock()?.state.device.clone())
    }

    /// Runs one command of the back end, during which the id stays on its channel.
    pub(super) fn command<T>(&self, run: impl FnOnce(&dyn Backend, Id) -> Result<T>) -> Result<T> {
        run(self.backend, self.lock()?.name()?)
    }

    pub fn set_option(&self, level: i32, name: i32, value: &[u8]) -> Result<()> {
        self.command(|backend, id| backend.set_option(id, level, name, value))
    }

    /// Queues an event of the program's own.
    pub fn write_event(&self, kind: u32, status: i32, arg: u64) -> Result<()> {
        require(kind == event::USER)?;
        self.command(|backend, id| backend.write_event(id, kind, status, arg))
    }

    /// On a synchronous id, waits for the next event and keeps it in `event`. Otherwise nothing.
    pub async fn complete(&self) -> Result<()> {
        let Some(channel) = self.lock()?.own_channel() else { return Ok(()) };
        let event = channel.next_event().await?;
        let outcome = event.outcome();
        self.lock()?.hold(Some(event));
        outcome
    }

    /// Moves the id, then waits for the events that it had on the old channel to be acknowledged.
    /// Without a channel it becomes synchronous.
    pub async fn migrate(&self, to: Option<Arc<Channel>>) -> Result<()> {
        let reported = self.lock()?.move_to(to)?;
        self.acks.wait_for(reported, None, "rdma_migrate_id").await;
        Ok(())
    }

    /// Ends the id, then waits for its events to be acknowledged. Its QP is left alone.
    pub async fn destroy(&self) -> Result<()> {
        let reported = self.lock()?.end()?;
        self.acks.wait_for(reported, None, "rdma_destroy_id").await;
        self.forget();
        Ok(())
    }

    /// Destroys an id whose events no other thread can be holding.
    pub fn discard(&self) {
        if let Err(errno) = self.lock().and_then(|mut id| id.end()) {
            log::warn!("id {}: cannot be destroyed: {errno}", self.uid);
        }
        self.forget();
    }

    fn forget(&self) {
        let Ok(mut id) = self.lock() else { return };
        for group in id.state.groups.drain(..) {
            registry::remove(group.uid);
        }
        registry::remove(self.uid);
    }
}

impl Locked<'_> {
    /// What the back end calls it.
    pub fn name(&self) -> Result<Id> {
        Ok(Id { channel: self.state.channel.fd()?, handle: self.id.handle })
    }

    pub fn is_datagram(&self) -> bool {
        self.public.qp_type == IBV_QPT_UD
    }

    pub fn device(&self) -> Result<&Arc<Device>> {
        self.state.device.as_ref().ok_or(Errno::INVAL)
    }

    /// Replaces the event of a synchronous id, and so acknowledges the last one.
    pub fn hold(&mut self, event: Option<Box<Event>>) {
        let event = event.map_or(ptr::null_mut(), Event::into_raw);
        // SAFETY: the field is NULL or owns an event.
        drop(unsafe { Event::from_raw(mem::replace(&mut self.public.event, event)) });
    }

    /// The channel of a synchronous id, which is about to wait there.
    pub fn own_channel(&mut self) -> Option<Arc<Channel>> {
        self.state.synchronous.then(|| {
            self.hold(None);
            Arc::clone(&self.state.channel)
        })
    }

    /// Returns how many events have been handed out.
    pub fn move_to(&mut self, to: Option<Arc<Channel>>) -> Result<u32> {
        let synchronous = to.is_none();
        require(!(synchronous && self.state.synchronous))?;
        let to = to.map_or_else(Channel::create, Ok)?;
        let reported = self.id.backend.migrate_id(self.name()?, to.fd()?)?;
        if self.state.synchronous {
            self.hold(None);
        }
        self.public.channel = to.as_raw();
        (self.state.channel, self.state.synchronous) = (to, synchronous);
        Ok(reported)
    }

    /// Returns how many events have been handed out.
    fn end(&mut self) -> Result<u32> {
        let reported = match self.name() {
            Ok(name) => self.id.backend.destroy_id(name)?,
            // It ended with its channel.
            Err(_) => 0,
        };
        self.hold(None);
        Ok(reported)
    }
}
