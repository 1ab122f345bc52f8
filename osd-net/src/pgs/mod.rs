//! Works out which placement groups are this OSD's, and which of those it may serve.
//!
//! There is no peering here, so a PG is served only if no other OSD can have any of its objects.
//! `tracker` follows every epoch to know that. `own` is the result for one epoch.

mod own;
mod tracker;
mod waiters;

pub(crate) use self::own::{OwnPg, OwnPgs, PgRole};
pub(crate) use self::tracker::PgTracker;
pub(crate) use self::waiters::Waiters;
