//! The messenger behind `osd-net`: Ceph's msgr2 protocol, sessions, workers and the TCP stack.
//!
//! Embed `osd-net`, which re-exports the stable part of this crate. The rest serves its sibling
//! crates and may change in any release.
//!
//! Each layer uses only those listed before it:
//! - [`perf`]: each thread's own counts.
//! - [`wire`]: bytes to frames and back.
//! - [`auth`]: keys, tickets and the exchanges of cephx.
//! - [`engine`]: handshake and session state machines, with no socket, clock or lock.
//! - [`driver`]: runs the engine on `msgr-worker-N` threads, over sockets and fabrics.

mod api;
pub mod auth;
mod batch;
pub mod driver;
pub mod engine;
mod fair_queue;
pub mod perf;
pub mod thread;
mod throttle;
mod wait_queue;
pub mod wire;

pub use api::*;
pub use driver::{PosixStack, Workers};
