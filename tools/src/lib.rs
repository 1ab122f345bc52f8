//! The insides of the three programs. Their flags and output are stable; this is not.

pub mod bench;
mod cli;
pub mod ctl;
pub mod daemon;
mod logging;
mod table;
