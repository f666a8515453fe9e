//! The exports of `<rdma/rsocket.h>`.

mod arguments;
mod sockets;
mod transfers;
mod waiting;
