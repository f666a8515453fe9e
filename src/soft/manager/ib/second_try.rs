//! Asking again, for a moment, when a server that is in use says that it does not listen.
//!
//! Some servers, perftest's among them, tell a client to connect once more and only then listen
//! again. A NIC takes long enough over a new QP to hide that race, and a built-in device does not.

use std::time::{Duration, Instant};

use crate::backend::{ConnParam, Ece, event};
use crate::soft::manager::events::failure;
use crate::soft::manager::id::{IdKey, State};
use crate::soft::manager::{Context, Manager};

/// How long such a server has to listen again, on a machine that may be busy.
const PATIENCE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(5);

/// What `rdma_connect` was given.
pub(super) struct SecondTry {
    param: ConnParam,
    ece: Ece,
    until: Instant,
}

impl Manager {
    /// Keeps a request, if it goes where this process's newest connection still leads.
    pub(super) fn plan_second_try(
        &self,
        key: IdKey,
        param: &ConnParam,
        ece: Ece,
    ) -> Option<Box<SecondTry>> {
        let newest = self.ids.get(self.newest_connection?)?;
        (newest.state() == State::Connection && newest.destination == self.ids[key].destination)
            .then(|| {
                Box::new(SecondTry { param: param.clone(), ece, until: Instant::now() + PATIENCE })
            })
    }

    /// A request has found no listener. Says whether it will be sent again.
    pub(super) fn await_second_try(&mut self, cx: &mut Context, key: IdKey) -> bool {
        let (now, id) = (Instant::now(), &mut self.ids[key]);
        let plan = id.connection().ok().and_then(|connection| connection.second_try.as_ref());
        let again = plan.is_some_and(|plan| now < plan.until);
        if again {
            self.timers.set(&mut cx.base.reactor, key, now + PAUSE);
        }
        again
    }

    /// The id's timer has rung.
    pub(in crate::soft::manager) fn make_second_try(&mut self, cx: &mut Context, key: IdKey) {
        let id = self.ids.get_mut(key).filter(|id| id.state() == State::Connection);
        let Some(connection) = id.and_then(|id| id.connection().ok()) else { return };
        let Some(plan) = connection.second_try.take() else { return };
        self.ib.release(Instant::now(), connection.exchange);
        let (param, ece) = (plan.param.clone(), plan.ece);
        if let Err(errno) = self.send_request(cx, key, &param, ece, Some(plan)) {
            self.report(key, failure(event::CONNECT_ERROR, errno));
        }
    }
}
