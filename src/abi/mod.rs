//! The exported C functions. Panics and thread cancellation stop here.

mod verbs;
