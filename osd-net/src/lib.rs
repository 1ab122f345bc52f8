//! The network module of a storage-cluster OSD: Ceph's msgr2 protocol over TCP and RDMA.
//!
//! A daemon makes one [`Network`] from a [`Config`]. From that, [`Network::osd`] sets up all that an
//! OSD needs, and [`Network::messenger`] makes a single [`Messenger`]. Messages arrive at a
//! [`Handler`] or in an [`Inbox`], and leave through a [`Connection`]. The [`osd`] module encodes
//! Ceph's object operations, and [`cluster`] talks to monitors.
//!
//! ```no_run
#![doc = include_str!("../examples/embed.rs")]
//! ```

mod admin;
pub mod cluster;
mod config;
pub mod doctor;
mod heartbeat;
mod network;
mod node;
mod note;
pub mod osd;
mod peers;
mod perf;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;

pub use admin::{AdminSocket, Arguments};
pub use bytes::Bytes;
pub use config::{Config, ConfigError, OptionInfo, parse_size};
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
pub use peers::{Cause, Networks, Peer, PeerEvent};
/// The JSON that admin commands answer in.
pub use serde_json;
