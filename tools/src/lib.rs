//! The insides of `osd-netd` and `bench-osd`. Their flags and output are stable; this is not.

pub mod bench;
mod cli;
pub mod daemon;
