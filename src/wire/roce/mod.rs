//! RoCE v2: InfiniBand transport packets in UDP.

pub mod entropy;
