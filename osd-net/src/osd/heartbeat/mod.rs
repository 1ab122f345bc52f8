//! Heartbeats: the exchange of `MOSDPing`s with one peer, and the decision whether it is up.
//!
//! As in Ceph, an OSD has two heartbeat messengers: the front one on the public network, and the
//! back one on the cluster network. It connects to each peer on both.
//!
//! | Module | Job |
//! | --- | --- |
//! | `detector` | Decides when to ping, and whether the peer is up. It does no I/O. |
//! | `pinger` | Runs the connecting side of a heartbeat session: it sends pings and reports replies. |
//! | `handler` | Receives for a heartbeat messenger: it answers pings, and routes replies to pingers. |
//! | `ud` | Carries pings as RDMA unreliable datagrams (UD), beside the session. |
//! | `liveness` | Holds what pings say about this OSD, and about its peers' clocks. |
//! | `map_sharing` | Sends new OSD maps to the OSDs whose pings or replies show an older one. |
//! | `messenger`, `config` | Hold one heartbeat messenger, and its options. |
//! | `event`, `round_trips` | Define what is reported: a peer's events, and its ping times. |
//!
//! The `peers` layer joins a detector and two pingers for each peer.

mod config;
mod detector;
mod event;
mod handler;
mod liveness;
mod map_sharing;
mod messenger;
mod pinger;
mod round_trips;
mod ud;

pub(crate) use self::config::HeartbeatConfig;
pub(crate) use self::detector::check_interval;
pub use self::detector::{Action, FailureDetector, Interface, PingTransport};
pub use self::event::{Cause, Networks, PeerEvent};
pub(crate) use self::liveness::Liveness;
pub(crate) use self::map_sharing::MapSharing;
pub(crate) use self::messenger::HeartbeatMessenger;
pub(crate) use self::pinger::{Pinger, PingerEvent, is_misconfiguration};
pub(crate) use self::round_trips::{RoundTripStats, RoundTrips};
