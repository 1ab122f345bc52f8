//! The RDMA stack behind `osd-net`.
//!
//! Embed `osd-net`, which builds this stack when `ms_type` is `async+rdma`. This crate serves its
//! siblings and may change in any release.
//!
//! Each layer uses only those listed before it:
//! - [`memory`]: registered memory, and buffers that own a part of it.
//! - [`verbs`]: a small trait over libibverbs, and queues that own what they have posted.
//! - `device`: one open card, with its pools and its credits.
//! - `channel`: a byte stream over one queue pair.
//! - `ceph_dialect`: the same, as stock Ceph does it.
//! - `datagrams`: heartbeats, over a few queue pairs that all peers share.
//! - [`Dispatcher`]: the device list, and the threads that poll and set up.

mod ceph_dialect;
mod channel;
mod datagrams;
mod device;
mod dispatcher;
#[allow(unsafe_code)]
pub mod memory;
mod settings;
#[allow(unsafe_code)]
pub mod verbs;

pub use ceph_dialect::Line;
pub use device::{DeviceStatus, Stat};
pub use dispatcher::{Dispatcher, Site};
pub use settings::Settings;

/// A [`Messenger`](osd_net_msgr::Messenger) whose links move to queue pairs where they can.
pub type RdmaStack = osd_net_msgr::driver::Stack<Dispatcher>;
