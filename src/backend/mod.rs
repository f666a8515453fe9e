//! What the two back ends have in common: the [`Backend`] trait and the C types that cross it.

mod address;
mod caps;
pub mod cma;
mod command;
pub mod ib;
mod packed_path;
pub mod rsocket;
pub mod verbs;

use std::os::fd::RawFd;
use std::pin::Pin;

pub use address::{AF_IB, Address, IbAddress};
pub use caps::PortCaps;
pub use command::*;
pub use packed_path::PackedPath;

use crate::sys::{Errno, Result};
use verbs::{ibv_qp_attr, ibv_qp_type};

/// A future that waits only in [`crate::sys::wait`].
pub type Waiting<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + 'a>>;

/// A connection manager, shaped like the commands of `/dev/infiniband/rdma_cm`.
///
/// A channel is the descriptor that the program polls. Only [`Backend::next_event`] blocks; every
/// other outcome that takes time is an event. An inherited channel gives `EACCES`.
pub trait Backend: Send + Sync {
    fn create_channel(&self) -> Result<RawFd>;

    /// Closes the descriptor, and destroys the ids that are left on it.
    fn destroy_channel(&self, channel: RawFd);

    /// Takes the next event, waiting unless the descriptor has `O_NONBLOCK`.
    fn next_event(&self, channel: RawFd) -> Waiting<'_, Event>;

    /// Makes an id whose events carry `uid`.
    fn create_id(
        &self,
        channel: RawFd,
        uid: u64,
        space: PortSpace,
        qp_type: ibv_qp_type,
    ) -> Result<Id>;

    /// Withdraws the id's waiting events. Returns how many had been handed out, which for a
    /// listener includes its connect requests.
    fn destroy_id(&self, id: Id) -> Result<u32>;

    /// Moves the id and its waiting events. Returns how many events had been handed out.
    fn migrate_id(&self, id: Id, to: RawFd) -> Result<u32>;

    fn set_option(&self, id: Id, level: i32, name: i32, value: &[u8]) -> Result<()>;

    fn bind(&self, id: Id, address: &Address) -> Result<()>;

    fn listen(&self, id: Id, backlog: i32) -> Result<()>;

    fn resolve_addr(
        &self,
        id: Id,
        from: Option<&Address>,
        to: &Address,
        timeout_ms: i32,
    ) -> Result<()>;

    fn resolve_route(&self, id: Id, timeout_ms: i32) -> Result<()>;

    /// The id's addresses, device and paths, as far as they are known: at least those `parts`.
    fn query(&self, id: Id, parts: Parts) -> Result<Route>;

    /// Asks the subnet administrator where a service is. `ADDRINFO_RESOLVED` or `_ERROR` follows.
    fn resolve_service(&self, _id: Id, _service: Service<'_>) -> Result<()> {
        Err(Errno::OPNOTSUPP)
    }

    /// The answer to [`Backend::resolve_service`].
    fn query_services(&self, _id: Id) -> Result<Vec<IbAddress>> {
        Err(Errno::OPNOTSUPP)
    }

    /// The attributes, and their mask, that take the id's QP to `state`.
    fn qp_attr(&self, id: Id, state: u32) -> Result<(ibv_qp_attr, u32)>;

    fn connect(&self, id: Id, param: &ConnParam, ece: Ece) -> Result<()>;

    /// Accepts a request. From now on the id's events carry `uid`; until now it had none.
    fn accept(&self, id: Id, uid: u64, param: &ConnParam, ece: Ece) -> Result<()>;

    /// Confirms a `CONNECT_RESPONSE`. No event follows on this side.
    fn establish(&self, id: Id) -> Result<()>;

    fn reject(&self, id: Id, data: &[u8], reason: u8) -> Result<()>;

    fn disconnect(&self, id: Id) -> Result<()>;

    /// Passes on an asynchronous event of the id's QP.
    fn notify(&self, id: Id, event: u32) -> Result<()>;

    /// Joins a group. Its events carry `uid` in place of the id's.
    fn join(&self, id: Id, uid: u64, group: &Address, send_only: bool) -> Result<Membership>;

    /// Withdraws the membership's waiting events. Returns how many had been handed out.
    fn leave(&self, id: Id, membership: Membership) -> Result<u32>;

    /// Queues an event of the program's own.
    fn write_event(&self, id: Id, kind: u32, status: i32, arg: u64) -> Result<()>;
}
