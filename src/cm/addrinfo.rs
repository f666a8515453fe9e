//! `struct rdma_addrinfo`, read from C and given to it.
//!
//! Every part of a list comes from `malloc`, because programs swap parts for their own.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use crate::backend::cma::{RAI_PASSIVE, rdma_addrinfo};
use crate::sys::{Errno, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddrInfo {
    pub flags: c_int,
    pub family: c_int,
    pub qp_type: c_int,
    pub port_space: c_int,
    /// A `sockaddr`, or nothing.
    pub source: Vec<u8>,
    pub destination: Vec<u8>,
    pub route: Vec<u8>,
    pub connect: Vec<u8>,
}

impl AddrInfo {
    pub fn is_passive(&self) -> bool {
        self.flags & RAI_PASSIVE != 0
    }

    /// Reads the fields that count in a hint.
    ///
    /// # Safety
    /// Each address is NULL or has its length.
    pub unsafe fn from_hints(raw: &rdma_addrinfo) -> Self {
        Self {
            flags: raw.ai_flags,
            family: raw.ai_family,
            qp_type: raw.ai_qp_type,
            port_space: raw.ai_port_space,
            // SAFETY: the caller's promise.
            source: unsafe { copy_in(raw.ai_src_addr.cast(), raw.ai_src_len as usize) },
            // SAFETY: the caller's promise.
            destination: unsafe { copy_in(raw.ai_dst_addr.cast(), raw.ai_dst_len as usize) },
            ..Self::default()
        }
    }

    /// # Safety
    /// Each address, the route and the connect data are NULL or have their lengths.
    pub unsafe fn from_raw(raw: &rdma_addrinfo) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                route: copy_in(raw.ai_route, raw.ai_route_len),
                connect: copy_in(raw.ai_connect, raw.ai_connect_len),
                ..Self::from_hints(raw)
            }
        }
    }

    /// Makes a list for [`free_addrinfo`].
    pub fn to_list(entries: &[Self]) -> Result<*mut rdma_addrinfo> {
        let mut list = ptr::null_mut();
        for entry in entries.iter().rev() {
            // SAFETY: the list is whole at every step.
            entry.push_onto(&mut list).inspect_err(|_| unsafe { free_addrinfo(list) })?;
        }
        Ok(list)
    }

    fn push_onto(&self, list: &mut *mut rdma_addrinfo) -> Result<()> {
        let blank = copy_out(&[0; size_of::<rdma_addrinfo>()])?.cast::<rdma_addrinfo>();
        // SAFETY: it is new, aligned by `malloc`, and valid as zeros.
        let raw = unsafe { &mut *blank };
        raw.ai_next = std::mem::replace(list, blank);
        (raw.ai_flags, raw.ai_family) = (self.flags, self.family);
        (raw.ai_qp_type, raw.ai_port_space) = (self.qp_type, self.port_space);
        (raw.ai_src_addr, raw.ai_src_len) =
            (copy_out(&self.source)?.cast(), self.source.len() as _);
        raw.ai_dst_addr = copy_out(&self.destination)?.cast();
        raw.ai_dst_len = self.destination.len() as _;
        (raw.ai_route, raw.ai_route_len) = (copy_out(&self.route)?, self.route.len());
        (raw.ai_connect, raw.ai_connect_len) = (copy_out(&self.connect)?, self.connect.len());
        Ok(())
    }
}

/// # Safety
/// `list` is NULL or a list from [`AddrInfo::to_list`], and is not used again.
pub unsafe fn free_addrinfo(mut list: *mut rdma_addrinfo) {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(&entry) = list.as_ref() {
            let addresses = [entry.ai_src_addr.cast(), entry.ai_dst_addr.cast()];
            let names = [entry.ai_src_canonname.cast(), entry.ai_dst_canonname.cast()];
            let rest = [entry.ai_route, entry.ai_connect, list.cast()];
            addresses.into_iter().chain(names).chain(rest).for_each(|part| libc::free(part));
            list = entry.ai_next;
        }
    }
}

unsafe fn copy_in(bytes: *const c_void, len: usize) -> Vec<u8> {
    if bytes.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(bytes.cast(), len) }.to_vec()
}

/// NULL for no bytes.
fn copy_out(bytes: &[u8]) -> Result<*mut c_void> {
    if bytes.is_empty() {
        return Ok(ptr::null_mut());
    }
    // SAFETY: the copy goes into a new block of its own size.
    unsafe {
        let block = ptr::NonNull::new(libc::malloc(bytes.len())).ok_or(Errno::NOMEM)?.as_ptr();
        block.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        Ok(block)
    }
}
