//! The peer table: the other OSDs that this one sends heartbeats to and holds sessions with.
//!
//! | Module | Job |
//! | --- | --- |
//! | `peer` | Holds one peer's addresses and heartbeat state. |
//! | `context` | Holds what the tasks of all peers share. |
//! | `heartbeat_task` | Runs one peer's failure detector and its two pingers. |
//! | `table` | Adds and removes peers, by hand or from the OSD map. |
//! | `selection` | Chooses an OSD's heartbeat peers from the OSD map. |
//! | `addr_lookup` | Without a cluster, asks for and gives an OSD's four addresses. |
//! | `counters` | Gives the table's section of `perf dump`. |

mod addr_lookup;
mod context;
mod counters;
mod heartbeat_task;
mod peer;
mod selection;
mod table;

pub(crate) use self::addr_lookup::answer_addr_request;
pub(crate) use self::context::{PeerContext, PeerEventCallback};
pub use self::peer::Peer;
pub(crate) use self::peer::{InterfaceStats, PeerState};
#[cfg(feature = "internals")]
pub(crate) use self::selection::select_heartbeat_peers;
pub(crate) use self::table::PeerTable;
