//! The network module of a storage-cluster OSD: Ceph's msgr2 protocol over TCP and RDMA.
//!
//! A daemon makes one [`Network`] from a [`Config`]. [`Network::osd`] then sets up all the
//! messengers and heartbeats of an OSD, and [`Network::messenger`] makes a single [`Messenger`].
//! Messages arrive at a [`Handler`] or in an [`Inbox`], and leave through a [`Connection`].
//!
//! | In Ceph | Here |
//! | --- | --- |
//! | `Messenger`, `Connection`, `Message` | The same names |
//! | `Dispatcher`, with and without fast dispatch | [`Handler`] and [`Inbox`] |
//! | `MOSDOp`, `MOSDOpReply`, `OSDCap`, the checks of `do_op` | The [`osd`] module |
//! | `MonClient`, `OSDMap` | The [`cluster`] module |
//! | An OSD's messengers, heartbeats and failure reports | [`OsdNetwork`] and [`Peer`] |
//! | `AdminSocket`, `PerfCounters` | [`AdminSocket`] and [`Network::export_metrics`] |
//!
//! This example serves requests by hand. An OSD in a cluster uses [`osd::Requests`] instead, which
//! also checks placement and knows a write that is sent again.
//!
//! ```no_run
#![doc = include_str!("../examples/embed.rs")]
//! ```

// Some items are `pub` only for the module `testing`.
#![cfg_attr(not(feature = "testing"), allow(unreachable_pub))]

// These are the layers. Each one uses only those above it. The blank lines keep rustfmt from
// sorting them.
mod config;

mod crush;

mod messages;

mod perf;

mod network;

mod pgs;

mod monitor;

mod membership;

mod heartbeat;

mod peers;

mod handle;

mod clients;

mod admin;

pub mod doctor;

mod node;

// These modules give items of the layers their public paths.
pub mod cluster;
pub mod osd;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;

pub use admin::{AdminSocket, Arguments};
pub use bytes::Bytes;
pub use config::{Config, ConfigError, OptionInfo, parse_size};
pub use handle::{Answer, AskError, OsdHandle};
pub use heartbeat::{Cause, Networks, PeerEvent};
pub use network::{MessengerBuilder, Network, before_fork, spawn_thread};
pub use node::{OsdBuilder, OsdNetwork, StartError};
pub use osd_net_msgr::auth::Principal;
pub use osd_net_msgr::thread::Thread;
pub use osd_net_msgr::wire::codec::DecodeError;
pub use osd_net_msgr::{
    AddrParseError, Buffer, Connection, Counter, EntityAddr, EntityName, EntityType, Error, Event,
    Handler, Inbox, LogLimit, Message, Messenger, Mode, Payload, Policy, Priority, Received,
    SendError, Transport,
};
pub use peers::Peer;
/// The JSON library in whose values admin commands answer.
pub use serde_json;
