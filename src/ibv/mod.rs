//! Verbs calls: ours for the objects of built-in devices, the system's libibverbs for all others.
