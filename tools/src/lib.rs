//! The code of `osd-netd`, `bench-osd` and `osd-netctl`. Their flags and output are stable, but
//! this library's API is not.

pub mod bench;
mod cli;
mod content;
pub mod ctl;
pub mod daemon;
mod logging;
mod output;
mod probe;
mod prometheus;
mod table;
