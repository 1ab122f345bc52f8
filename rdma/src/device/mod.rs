//! One open RDMA device, and the choice of a device, port and GID for a local address.
//!
//! A [`Device`] holds what all connections on one card share, whichever transport they use.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`settings`] | The options |
//! | [`port_gid`] | The local end of a QP's path |
//! | [`selection`] | Chooses that for a local IP address |
//! | [`mr_layout`] | Divides the pinned memory among the SRQ and the buffer pools, and sizes the CQ |
//! | [`credit_pool`] | Shares the SRQ's buffers among peers |
//! | [`qp_events`] | Carries completions and errors to the task that owns a QP |
//! | [`stats`] | The counters |
//! | [`open_device`] | [`Device`] itself: its QPs, its asynchronous events, and its loss |
//! | [`opening`] | Opens a device within its share of memlock |
//! | [`polling`] | Polls and arms the CQ, and dispatches its completions |

mod credit_pool;
mod mr_layout;
mod open_device;
mod opening;
mod polling;
mod port_gid;
mod qp_events;
mod selection;
mod settings;
mod stats;

#[cfg(test)]
pub(crate) use credit_pool::CreditPool;
pub(crate) use credit_pool::{BASE_CREDITS, CreditLease, OWN_RECV_QUEUE_DEPTH};
pub(crate) use mr_layout::{SRQ_BUF_LEN, UD_MAX_RECV_WR, UD_MAX_SEND_WR};
pub(crate) use open_device::Device;
pub(crate) use opening::MemlockShare;
pub(crate) use polling::signal_eventfd;
pub use port_gid::PortGid;
pub(crate) use qp_events::{QpEventQueue, QpEvents, QpType};
pub(crate) use selection::{PortQuery, Selector};
pub use settings::Settings;
pub use stats::{DeviceStatus, Stat};
