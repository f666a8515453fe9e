//! Protection domains, memory regions and memory windows.

use std::ffi::{c_int, c_void};

use super::device::context_key;
use super::object::{create, free, key, number};
use crate::backend::verbs::*;
use crate::soft::progress;
use crate::soft::verbs::{PdKey, Registration, Span};
use crate::sys::boundary::{code, guard, pointer, status};
use crate::sys::{Errno, Result};

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer(guard(|| {
        create(|_| {
            let pd = progress::with(|engine| {
                // SAFETY: the context is open.
                let context = unsafe { context_key(engine, context) }?;
                engine.base.verbs.alloc_pd(context)
            })?;
            Ok((ibv_pd { context, handle: number(pd) }, pd, ()))
        })
    }))
}

pub unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the C contract.
    code(guard(|| unsafe {
        let key = key(pd)?;
        progress::with(|engine| engine.base.verbs.dealloc_pd(key)).map(|()| free(pd))
    }))
}

/// Checks a range and faults it in. That may take long, so the engine must not be locked.
unsafe fn claim(
    pd: PdKey,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> Result<Registration> {
    let writable = Registration::needs_writing(access)?;
    // SAFETY: this is the contract of `ibv_reg_mr`.
    let span = unsafe { Span::claim(addr.expose_provenance(), length, writable) }?;
    let iova = if access & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { iova };
    Ok(Registration { pd, span, iova, access })
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the C contract.
    pointer(guard(|| unsafe {
        // A NIC translates whole pages, so both addresses must lie at one place in theirs.
        if !(iova as usize ^ addr.addr()).is_multiple_of(rustix::param::page_size()) {
            return Err(Errno::INVAL);
        }
        let region = claim(key(pd)?, addr, length, iova, access)?;
        create(|_| {
            let key = progress::with(|engine| engine.base.verbs.register(region))?;
            let context = (*pd).context;
            Ok((ibv_mr { context, pd, addr, length, handle: key, lkey: key, rkey: key }, key, ()))
        })
    }))
}

/// Every failure is -1, `IBV_REREG_MR_ERR_INPUT`, which says that the region is as it was.
pub unsafe extern "C" fn rereg_mr(
    mr: *mut ibv_mr,
    flags: c_int,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> c_int {
    const KNOWN: c_int =
        IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    let changes = |flag: c_int| flags & flag != 0;
    // SAFETY: the C contract.
    status(guard(|| unsafe {
        let region = key(mr)?;
        if flags == 0 || changes(!KNOWN) || (access != 0 && !changes(IBV_REREG_MR_CHANGE_ACCESS)) {
            return Err(Errno::INVAL);
        }
        let old = progress::with(|engine| engine.base.verbs.registration(region))?;
        let pd = if changes(IBV_REREG_MR_CHANGE_PD) { pd } else { (*mr).pd };
        let access = if changes(IBV_REREG_MR_CHANGE_ACCESS) { access as u32 } else { old.access };
        let (addr, length, iova) = match changes(IBV_REREG_MR_CHANGE_TRANSLATION) {
            true if addr.is_null() => return Err(Errno::INVAL),
            true => (addr, length, addr.addr() as u64),
            false => ((*mr).addr, (*mr).length, old.iova),
        };
        let new = claim(key(pd)?, addr, length, iova, access)?;
        progress::with(|engine| engine.base.verbs.reregister(region, new))?;
        ((*mr).pd, (*mr).addr, (*mr).length) = (pd, addr, length);
        Ok(())
    }))
}

pub unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the C contract.
    code(guard(|| unsafe { free_key(key(mr)?).map(|()| free(mr)) }))
}

pub unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw {
    // SAFETY: the C contract.
    pointer(guard(|| unsafe {
        let domain = key(pd)?;
        create(|_| {
            let rkey = progress::with(|engine| engine.base.verbs.alloc_window(domain, kind))?;
            Ok((ibv_mw { context: (*pd).context, pd, rkey, handle: rkey, r#type: kind }, rkey, ()))
        })
    }))
}

pub unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the C contract.
    code(guard(|| unsafe { free_key(key(mw)?).map(|()| free(mw)) }))
}

fn free_key(key: u32) -> Result<()> {
    progress::with(|engine| engine.base.verbs.free_key(key))
}
