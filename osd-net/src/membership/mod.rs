//! An OSD's membership in a cluster: its boot, its reports, and its leave.
//!
//! | Module | Job |
//! | --- | --- |
//! | `handle` | Starts and ends the membership. |
//! | `lifecycle` | Decides the OSD's state from the OSD map. |
//! | `mon_reports` | Sends the monitors what that state calls for. |
//! | `complaints` | Tells the log and the cluster's log why PGs are not served. |
//! | `mgr_client` | Sends the manager the state of the OSD's store and PGs. |
//! | `neighbours` | Asks what other OSDs are, and what they hold. |
//! | `given_up` | Remembers which losses an operator has accepted. |
//! | `store` | Holds what the embedder has said about its store and its PGs. |
//! | `census` | Has the store count its PGs, and remove what the cluster has deleted. |
//! | `overflow` | Holds back the writes that have not fit into the store. |
//! | `metadata` | Gives what `ceph osd metadata` shows, and reads that of other OSDs. |

mod census;
mod complaints;
mod given_up;
mod handle;
mod lifecycle;
mod metadata;
mod mgr_client;
mod mon_reports;
mod neighbours;
mod overflow;
mod store;

pub(crate) use self::handle::{Membership, MembershipView};
pub(crate) use self::mgr_client::MgrSession;
pub(crate) use self::neighbours::OsdKinds;
pub(crate) use self::overflow::Hold;
pub(crate) use self::store::{PgStore, StoreStatus};
