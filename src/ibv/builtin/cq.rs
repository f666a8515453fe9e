//! Completion queues and their channels.

use std::ffi::{c_int, c_void};

use super::cq_ex::Cursor;
use super::device::context_key;
use super::events::await_acks;
use super::object::{create, free, key, number, optional_key};
use crate::backend::verbs::*;
use crate::soft::progress::{self, Engine};
use crate::soft::verbs::{Completion, CqConfig, CqKey};
use crate::sys::boundary::{blocking, catch, code, guard, pointer};
use crate::sys::{Errno, Result};

pub unsafe extern "C" fn create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    pointer(guard(|| {
        create(|_| {
            let (key, fd) = progress::with(|engine| {
                // SAFETY: the context is open.
                let context = unsafe { context_key(engine, context) }?;
                engine.base.verbs.create_channel(context)
            })?;
            Ok((ibv_comp_channel { context, fd, refcnt: 0 }, key, ()))
        })
    }))
}

pub unsafe extern "C" fn destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the C contract.
    code(guard(|| unsafe {
        let key = key(channel)?;
        progress::with(|engine| engine.base.verbs.destroy_channel(key)).map(|()| free(channel))
    }))
}

/// Makes a CQ from attributes whose `flags` count, whatever their `comp_mask` says.
///
/// # Safety
/// The context is open, and the channel is NULL or live.
pub unsafe fn make(
    context: *mut ibv_context,
    attr: &ibv_cq_init_attr_ex,
    timestamps: bool,
) -> Result<*mut ibv_cq> {
    // SAFETY: the caller's promise. The engine's lock guards a channel's count.
    create(|cookie| unsafe {
        let channel = optional_key(attr.channel)?;
        let (key, entries) = progress::with(|engine| {
            let config = CqConfig {
                context: context_key(engine, context)?,
                channel,
                cookie,
                entries: attr.cqe,
                vector: attr.comp_vector,
                timestamps,
                ignore_overrun: attr.flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0,
            };
            let made = engine.base.verbs.create_cq(config)?;
            if channel.is_some() {
                (*attr.channel).refcnt += 1;
            }
            Ok(made)
        })?;
        let cq = ibv_cq {
            context,
            channel: attr.channel,
            cq_context: attr.cq_context,
            handle: number(key),
            cqe: entries as c_int,
            ..ibv_cq::default()
        };
        Ok((super::cq_ex::extend(cq), key, Cursor::new(attr.flags)))
    })
}

pub unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // A negative number becomes one that is too large.
    let (cqe, comp_vector) = (cqe.cast_unsigned(), vector.cast_unsigned());
    let attr = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    // SAFETY: the C contract.
    pointer(guard(|| unsafe { make(context, &attr, false) }))
}

pub unsafe extern "C" fn resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
    // SAFETY: the C contract.
    code(guard(|| unsafe {
        let key = key(cq)?;
        progress::with(|engine| {
            (*cq).cqe = engine.base.verbs.resize_cq(key, cqe.cast_unsigned())? as c_int;
            Ok(())
        })
    }))
}

pub unsafe extern "C-unwind" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    code(blocking(async move {
        // SAFETY: the C contract. The engine's lock guards a channel's count.
        unsafe {
            let key = key(cq)?;
            let (completion, asynchronous) = progress::with(|engine| {
                let reported = engine.base.verbs.destroy_cq(key)?;
                if !(*cq).channel.is_null() {
                    (*(*cq).channel).refcnt -= 1;
                }
                Ok(reported)
            })?;
            let call = "ibv_destroy_cq";
            await_acks(&raw mut (*cq).comp_events_completed, completion, call, "ibv_ack_cq_events")
                .await;
            let acked = &raw mut (*cq).async_events_completed;
            await_acks(acked, asynchronous, call, "ibv_ack_async_event").await;
            free(cq);
            Ok(())
        }
    }))
}

/// Takes up to `most` completions, having made progress first if there are fewer.
#[inline]
pub fn take(
    engine: &mut Engine,
    key: CqKey,
    most: usize,
    mut store: impl FnMut(usize, &Completion),
) -> Result<usize> {
    if engine.base.verbs.cq_len(key)? < most {
        engine.poll();
    }
    for index in 0..most {
        match engine.base.verbs.poll_cq(key) {
            Some(completion) => store(index, completion),
            None => return Ok(index),
        }
    }
    Ok(most)
}

/// Stays a moment for a WRITE that is due. Once the call returns, only a wake-up can deliver it.
#[inline(never)]
fn await_write(key: CqKey, one_sided: u64) {
    progress::spin_until(|engine| {
        engine.base.verbs.one_sided() != one_sided || engine.base.verbs.cq_len(key) != Ok(0)
    });
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, wcs: *mut ibv_wc) -> c_int {
    // SAFETY: the C contract, by which `wcs` has room for `most`.
    let taken = catch(|| unsafe {
        let key = key(cq)?;
        if most < 0 || (most > 0 && wcs.is_null()) {
            return Err(Errno::INVAL);
        }
        let store = |index, completion: &Completion| wcs.add(index).write(completion.wc);
        let (count, one_sided) = progress::with(|engine| {
            let count = take(engine, key, most as usize, store)?;
            let verbs = &mut engine.base.verbs;
            Ok((count, verbs.take_write_due().then(|| verbs.one_sided())))
        })?;
        if let Some(one_sided) = one_sided {
            await_write(key, one_sided);
        }
        Ok(count)
    });
    taken.map_or_else(|errno| -code(Err(errno)), |count| count as c_int)
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    code(catch(|| {
        // SAFETY: the CQ is live.
        let key = unsafe { key(cq) }?;
        progress::with(|engine| {
            engine.base.verbs.arm_cq(key, solicited_only != 0)?;
            engine.expect_sleep();
            Ok(())
        })
    }))
}
