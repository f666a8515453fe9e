//! Refusing a request, and reading a refusal.

use std::ffi::CStr;

use super::CmId;
use crate::backend::cma::{rdma_cm_event, rdma_conn_param};
use crate::backend::{PortCaps, event};
use crate::sys::Result;
use crate::wire::mad::reason;

/// iWARP carries no reason: its status is what became of the TCP connection.
const REFUSED: i32 = -libc::ECONNREFUSED;
const RESET: i32 = -libc::ECONNRESET;
const TIMED_OUT: i32 = -libc::ETIMEDOUT;

impl CmId {
    /// Reason zero means the consumer's.
    pub fn reject(&self, data: &[u8], reason: u8) -> Result<()> {
        self.command(|backend, id| backend.reject(id, data, reason))
    }

    /// The status of a `REJECTED` event, in words.
    pub fn reject_message(&self, status: i32) -> Result<&'static CStr> {
        Ok(message(self.lock()?.state.caps, status))
    }

    /// The parameters of a reject whose data comes from the peer's program, and not from its CM.
    pub fn consumer_reject_data(&self, event: &rdma_cm_event) -> Result<Option<rdma_conn_param>> {
        let caps = self.lock()?.state.caps;
        // SAFETY: every member of the union is plain data.
        let param = unsafe { event.param.conn };
        let has_data = param.private_data_len > 0;
        let is_theirs = event.event == event::REJECTED && by_consumer(caps, event.status, has_data);
        Ok(is_theirs.then_some(param))
    }
}

fn message(caps: PortCaps, status: i32) -> &'static CStr {
    if caps.contains(PortCaps::IB_CM) {
        return reason::message(status.try_into().unwrap_or(0));
    }
    match status {
        _ if !caps.contains(PortCaps::IW_CM) => c"the id has no port that makes connections",
        REFUSED => c"refused by the peer",
        RESET => c"reset by the peer",
        TIMED_OUT => c"the peer did not answer",
        _ => reason::message(0),
    }
}

fn by_consumer(caps: PortCaps, status: i32, has_data: bool) -> bool {
    match status {
        REFUSED => caps.contains(PortCaps::IW_CM),
        // siw reports a reject this way. A real reset brings no data.
        RESET => caps.contains(PortCaps::IW_CM) && has_data,
        _ => caps.contains(PortCaps::IB_CM) && status == reason::CONSUMER.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_read_by_the_kind_of_port() {
        assert_eq!(message(PortCaps::ROCE_V2, 28), reason::message(reason::CONSUMER));
        assert_eq!(message(PortCaps::IWARP, REFUSED), c"refused by the peer");
        for (caps, status) in [(PortCaps::IWARP, 28), (PortCaps::INFINIBAND, 0x1_001c)] {
            assert_eq!(message(caps, status), c"unknown reason");
        }
    }

    #[test]
    fn only_a_consumer_gives_consumer_data() {
        assert!(by_consumer(PortCaps::INFINIBAND, 28, true));
        assert!(by_consumer(PortCaps::IWARP, RESET, true));
        assert!(!by_consumer(PortCaps::ROCE_V2, 8, true));
        assert!(!by_consumer(PortCaps::ROCE_V2, REFUSED, true));
        assert!(!by_consumer(PortCaps::IWARP, RESET, false));
    }
}
