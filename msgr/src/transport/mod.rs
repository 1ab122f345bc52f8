//! The byte streams that carry a link.
//!
//! | [`Transport`] | Where |
//! | --- | --- |
//! | TCP | `tcp`, in this folder |
//! | Our own protocol on an RC queue pair | The RDMA crate, through [`RdmaProvider`] |
//! | Stock Ceph's dialect on an RC queue pair | The RDMA crate, through [`CephDialect`] or [`ConnectionManager`] |
//! | A pipe in memory | The test kit, through [`SimulatedHost`] |
//!
//! A session's task has one `LinkTransport`, which holds the socket and any queue pair of its link,
//! and sends each read and write to the right one. So the task does not know which it has.

mod busy_poll;
mod link;
mod memory;
mod provider;
mod qp_setup;
mod rail_status;
mod simulated;
mod tcp;
#[allow(unsafe_code, reason = "no safe call gives all of TCP_INFO")]
mod tcp_info;
#[allow(unsafe_code, reason = "no safe call sets these options")]
mod tcp_options;
mod traits;
mod ud;

pub use busy_poll::BusyPoll;
pub(crate) use link::{DetachedTransport, LinkTransport};
pub use memory::BufferPool;
pub use provider::{
    CephDialect, CmListener, CmRequest, ConnectedQp, ConnectionManager, RcEndpoint, RdmaProvider,
};
pub use rail_status::{RailStatus, RailStatuses};
pub use simulated::{SimulatedHost, SimulatedLink};
pub(crate) use tcp::TcpTransport;
pub use tcp_info::TcpInfo;
pub(crate) use tcp_info::{Hangup, SendProgress, SocketHealth, WatchedSocket};
pub(crate) use tcp_options::mark_packets;
pub use traits::{ReadRequest, Transport};
pub use ud::{UdEndpoint, UdProvider, UdSender};

/// The enum that the API exports as `Transport`. The trait has that name in this folder.
pub use crate::types::Transport as TransportKind;
pub use crate::types::chunks::read_into_chunk;
pub use crate::types::{DataSegment, Lender, Loan};
