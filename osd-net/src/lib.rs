//! The network module of a storage-cluster OSD: Ceph's msgr2 protocol over TCP and RDMA.
//!
//! A daemon makes one [`Network`] from a [`Config`], and starts its OSD with [`Network::osd`]. Its store
//! is an [`osd::Service`], which gets only the requests that must run. This is a whole OSD:
//!
//! ```no_run
#![doc = include_str!("../examples/osd.rs")]
//! ```
//!
//! | In Ceph | Here |
//! | --- | --- |
//! | `OSD`: its messengers, heartbeats, boot and the checks of `do_op` | [`OsdBuilder`], [`OsdNetwork`], [`OsdHandle`] and [`osd::Requests`] |
//! | `MOSDOp`, `MOSDOpReply` | The [`osd`] module |
//! | `MOSDRepOp`, `MOSDPGLog`, `pg_info_t`, `PastIntervals` | The [`pg`] module |
//! | `encode`, `ENCODE_START` | The [`codec`] module, and [`encoded!`] |
//! | `MonClient`, `OSDMap` | The [`cluster`] module |
//! | `Objecter` | [`client::Client`] |
//! | `Messenger`, `Connection`, `Message` | The same names. [`Network::messenger`] makes one for a protocol of your own. |
//! | `Dispatcher`, with and without fast dispatch | [`Handler`] and [`Inbox`] |
//! | `AdminSocket`, `PerfCounters` | [`AdminSocket`] and [`Network::export_metrics`] |
//!
//! With the feature `testing`, the module `testing` runs several OSDs and clients in one test.

#![cfg_attr(
    not(feature = "internals"),
    allow(unreachable_pub, reason = "some items are `pub` only for the module `internals`")
)]

// These are the layers. Each one uses only those above it. The blank lines keep rustfmt from
// sorting them.
mod rados;

mod process;

pub mod cluster;

pub mod client;

pub mod osd;

pub mod pg {
    //! The messages about placement groups (PGs) that OSDs exchange, and what they carry. The names are Ceph's.
    //!
    //! [`OsdBuilder::on_pg_event`](crate::OsdBuilder::on_pg_event) gives each [`PgMessage`] once its map has come, and
    //! [`OsdHandle::send_to`](crate::OsdHandle::send_to) sends one. [`PgMeta`] keeps a copy's log as its primary expects.
    //!
    //! Later releases of Ceph add fields, so build a structure with `..Default::default()`.

    pub use crate::osd::peering::{NotSent, PgEvent};
    pub use crate::rados::pg::*;
}

pub mod doctor;

#[cfg(feature = "testing")]
pub mod testing;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;

pub use bytes::Bytes;
pub use osd::builder::{OsdBuilder, StartError};
pub use osd::handle::OsdHandle;
pub use osd::heartbeat::{Cause, Networks, PeerEvent};
pub use osd::network::OsdNetwork;
pub use osd::peers::Peer;
pub use osd::questions::{Answer, AskError};
pub use osd_net_msgr::auth::Principal;
pub use osd_net_msgr::runtime::batch::block_on;
pub use osd_net_msgr::thread::Thread;
pub use osd_net_msgr::wire::codec::DecodeError;
pub use osd_net_msgr::{
    AddrParseError, Bandwidth, Buffer, Connection, Counter, EntityAddr, EntityName, EntityType,
    Error, Event, Handler, Inbox, LogLimit, Message, Messenger, Mode, Payload, Policy, Priority,
    RdmaFault, RdmaFaultKind, Received, SendError, TrafficClass, Transport, Worker, spawn_local,
};
pub use process::admin::{AdminSocket, Arguments};
pub use process::config::{Config, ConfigError, OptionInfo, parse_size};
pub use process::network::{MessengerBuilder, Network, before_fork, spawn_thread};
pub use rados::codec;
/// The JSON library in whose values admin commands answer.
pub use serde_json;
