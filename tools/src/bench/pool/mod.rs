//! What a run needs in a pool of a cluster.
//!
//! | Module | Job |
//! | --- | --- |
//! | `access` | Finds the pool, connects to its OSDs, and names objects that lie where they should. |
//! | `placements` | Says which OSDs an operation waits for. |
//! | `room` | Refuses a job that would fill the pool. |
//! | `lease`, `cleanup` | Show that a run is alive, and remove the objects of those that are not. |
//! | `suspects`, `diagnosis` | Find the OSDs and hosts that explain the slow operations, and try them again. |

mod access;
mod cleanup;
mod diagnosis;
mod lease;
mod placements;
mod room;
mod suspects;

pub(super) use self::access::{PoolAccess, PoolSpec};
pub(super) use self::cleanup::clean_up;
pub(super) use self::diagnosis::Diagnosis;
pub(super) use self::lease::Lease;
pub(super) use self::placements::Placements;
pub(super) use self::room::Room;
pub(super) use self::suspects::{Findings, Suspect};
