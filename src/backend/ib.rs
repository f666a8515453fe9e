//! The types of `<infiniband/ib.h>`, under their C names.

#![allow(non_camel_case_types)]

use std::ffi::c_ushort;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cma::be16;

pub type be32 = u32;
pub type be64 = u64;
pub type host64 = u64;

/// In C a union of these bytes as arrays of 8, 16, 32 and 64 bits.
pub type ib_addr_words = [u64; 2];

/// A GID.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ib_addr {
    pub ib_u: ib_addr_words,
}

/// An address of family `AF_IB`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct sockaddr_ib {
    pub sib_family: c_ushort,
    pub sib_pkey: be16,
    pub sib_flowinfo: be32,
    pub sib_addr: ib_addr,
    /// The service id: the port space, and the port in the low 16 bits.
    pub sib_sid: be64,
    /// The bits of the service id that are meant.
    pub sib_sid_mask: be64,
    pub sib_scope_id: host64,
}
