//! iWARP on a TCP stream: MPA (RFC 5044 and 6581), DDP (RFC 5041) and RDMAP (RFC 5040).
//!
//! Each end first sends one [`startup::Frame`]. From then on the stream is a row of [`fpdu`]s, and
//! each holds one [`segment::Header`] with its payload.

pub mod fpdu;
pub mod segment;
pub mod startup;
pub mod terminate;
