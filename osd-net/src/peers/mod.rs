//! The peer table: the other OSDs that this one sends heartbeats to and holds sessions with.
//!
//! | Module | Job |
//! | --- | --- |
//! | `peer` | Holds one peer's addresses and heartbeat state. |
//! | `context` | Holds what the tasks of all peers share. |
//! | `heartbeat_task` | Runs one peer's failure detector and its two pingers. |
//! | `table` | Adds and removes peers, by hand or from the OSD map. |
//! | `selection` | Chooses an OSD's heartbeat peers from the OSD map. |
//! | `failure_reporter` | In a cluster, applies each new map and sends `MOSDFailure`s. |
//! | `addr_lookup`, `addr_responder` | Without a cluster, ask for and give an OSD's four addresses. |
//! | `addr_owner_check` | Keeps an OSD from taking the session at another's cluster address. |
//! | `counters` | Gives the table's section of `perf dump`. |

mod addr_lookup;
mod addr_owner_check;
mod addr_responder;
mod context;
mod counters;
mod failure_reporter;
mod heartbeat_task;
mod peer;
mod selection;
mod table;

pub(crate) use self::addr_owner_check::AddrOwnerCheck;
pub(crate) use self::addr_responder::AddrResponder;
pub(crate) use self::context::{PeerContext, PeerEventCallback};
pub(crate) use self::failure_reporter::run_failure_reporter;
pub use self::peer::Peer;
pub(crate) use self::peer::{InterfaceStats, PeerState};
#[cfg(feature = "testing")]
pub(crate) use self::selection::select_heartbeat_peers;
pub(crate) use self::table::{PeerTable, PeerTableSlot};
