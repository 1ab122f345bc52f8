//! An OSD's membership in a cluster: its boot, its reports, and its leave.
//!
//! | Module | Job |
//! | --- | --- |
//! | `member` | Holds what all the tasks below share. |
//! | `tasks` | Starts and ends them. |
//! | `lifecycle` | Decides the OSD's state from the OSD map. |
//! | `mon_reports` | Sends the monitors what that state calls for. |
//! | `failure_reporter` | Reports failed peers to the monitors. |
//! | `complaints` | Tells the log and the cluster's log why PGs are not served. |
//! | `mgr_reports`, `mgr_figures`, `pg_stat` | Give the manager the state of the OSD's store and PGs. |
//! | `neighbours` | Asks what other OSDs are, and what they hold. |
//! | `given_up` | Remembers which losses an operator has accepted. |
//! | `census` | Has the store count its PGs, and remove what the cluster has deleted. |
//! | `metadata` | Gives what `ceph osd metadata` shows, and reads that of other OSDs. |

mod census;
mod complaints;
mod failure_reporter;
mod given_up;
mod lifecycle;
mod member;
mod metadata;
mod mgr_figures;
mod mgr_reports;
mod mon_reports;
mod neighbours;
mod pg_stat;
mod tasks;

pub(super) use self::member::{Member, StoreUsage};
pub(super) use self::tasks::Membership;
