//! What lies behind each C struct that a built-in device hands out.

use std::mem::MaybeUninit;

use super::builder::Batch;
use super::cq_ex::Cursor;
use crate::backend::verbs::*;
use crate::soft::verbs::{AhKey, ChannelKey, Cookie, CqKey, PdKey, QpKey, SrqKey};
use crate::sys::fork::Epoch;
use crate::sys::{Errno, Result, memory};

#[repr(C)]
pub struct Object<Public, Key, Private = ()> {
    pub public: Public,
    key: Key,
    epoch: Epoch,
    pub private: Private,
}

pub type Cq = Object<ibv_cq_ex, CqKey, Cursor>;
pub type Qp = Object<ibv_qp_ex, QpKey, Batch>;

/// A C struct with which an [`Object`] begins.
pub trait Handle {
    type Public;
    type Key: Copy;
    type Private;
}

type Whole<H> = Object<<H as Handle>::Public, <H as Handle>::Key, <H as Handle>::Private>;

macro_rules! handles {
    ($($handle:ty => $public:ty, $key:ty, $private:ty;)*) => {$(
        impl Handle for $handle {
            type Public = $public;
            type Key = $key;
            type Private = $private;
        }
    )*};
}
handles! {
    ibv_pd => ibv_pd, PdKey, ();
    ibv_mr => ibv_mr, u32, ();
    ibv_mw => ibv_mw, u32, ();
    ibv_ah => ibv_ah, AhKey, ();
    ibv_comp_channel => ibv_comp_channel, ChannelKey, ();
    ibv_srq => ibv_srq, SrqKey, ();
    ibv_cq => ibv_cq_ex, CqKey, Cursor;
    ibv_qp => ibv_qp_ex, QpKey, Batch;
}

/// Makes an object. `make` is told its address, by which events will name it.
pub fn create<H: Handle>(
    make: impl FnOnce(Cookie) -> Result<(H::Public, H::Key, H::Private)>,
) -> Result<*mut H> {
    memory::require_room()?;
    let place = Box::into_raw(Box::new(MaybeUninit::<Whole<H>>::uninit()));
    // SAFETY: the place is ours alone, and is either filled or freed.
    unsafe {
        let made = make(place.expose_provenance());
        let (public, key, private) = made.inspect_err(|_| drop(Box::from_raw(place)))?;
        (*place).write(Object { public, key, epoch: Epoch::current(), private });
    }
    Ok(place.cast())
}

/// The engine's name for an object. NULL is `EINVAL`, and one inherited by `fork` is `EACCES`.
///
/// # Safety
/// `handle` is NULL or a live object from [`create`].
#[inline]
pub unsafe fn key<H: Handle>(handle: *mut H) -> Result<H::Key> {
    let object = handle.cast::<Whole<H>>();
    if object.is_null() {
        return Err(Errno::INVAL);
    }
    // SAFETY: the caller's promise; these fields never change.
    unsafe { if (*object).epoch.is_current() { Ok((*object).key) } else { Err(Errno::ACCESS) } }
}

/// As [`key`], for an object that may be left out.
///
/// # Safety
/// As for [`key`].
pub unsafe fn optional_key<H: Handle>(handle: *mut H) -> Result<Option<H::Key>> {
    // SAFETY: the caller's promise.
    if handle.is_null() { Ok(None) } else { unsafe { key(handle) }.map(Some) }
}

/// # Safety
/// `handle` came from [`create`] and is not used again.
pub unsafe fn free<H: Handle>(handle: *mut H) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(handle.cast::<Whole<H>>()) });
}

/// A number for an object's `handle` field, which programs only print and compare.
pub fn number(key: impl slotmap::Key) -> u32 {
    key.data().as_ffi() as u32
}

/// # Safety
/// `pointer` is NULL, which is `EINVAL`, or readable for `'a`.
#[inline]
pub unsafe fn input<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or(Errno::INVAL)
}

/// # Safety
/// `pointer` is NULL, which is `EINVAL`, or writable.
pub unsafe fn output<T>(pointer: *mut T, value: T) -> Result<()> {
    if pointer.is_null() {
        return Err(Errno::INVAL);
    }
    // SAFETY: the caller's promise.
    unsafe { pointer.write_unaligned(value) };
    Ok(())
}

/// # Safety
/// `first` is NULL, or `count` items from it are readable for `'a`.
#[inline]
pub unsafe fn array<'a, T>(first: *const T, count: impl TryInto<usize>) -> Result<&'a [T]> {
    match count.try_into() {
        Ok(0) => Ok(&[]),
        // SAFETY: the caller's promise.
        Ok(count) if !first.is_null() => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
        _ => Err(Errno::INVAL),
    }
}
