//! An OSD's membership in a cluster: its boot, its reports, and its leave.
//!
//! | Module | Job |
//! | --- | --- |
//! | `handle` | Starts and ends the membership. |
//! | `lifecycle` | Decides the OSD's state from the OSD map. |
//! | `mon_reports` | Sends the monitors what that state calls for. |
//! | `mgr_client` | Sends the manager the state of the OSD's store and PGs. |
//! | `store` | Holds what the embedder has said about its store and its PGs. |
//! | `metadata` | Gives what `ceph osd metadata` shows. |

mod handle;
mod lifecycle;
mod metadata;
mod mgr_client;
mod mon_reports;
mod store;

pub(crate) use self::handle::{Membership, MembershipView};
pub(crate) use self::mgr_client::MgrSession;
pub(crate) use self::store::StoreStatus;
