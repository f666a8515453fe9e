//! The constants of `<rdma/rsocket.h>`.

#![allow(non_camel_case_types)]

use std::ffi::c_int;

/// The level of the socket options that only rsockets have.
pub const SOL_RDMA: c_int = 0x10000;

/// The options of level `SOL_RDMA`. They are set before `rconnect` or `rlisten`.
#[repr(C)]
pub enum rdma_socket_option {
    /// The work requests in the send queue, as an `int`.
    RDMA_SQSIZE,
    /// The work requests in the receive queue, as an `int`.
    RDMA_RQSIZE,
    /// The most bytes that are sent inline, as an `int`.
    RDMA_INLINE,
    /// How many of the peer's buffers `riowrite` can know at once, as an `int`.
    RDMA_IOMAPSIZE,
    /// The paths of the connection, as an array of `struct ibv_path_data`.
    RDMA_ROUTE,
}
