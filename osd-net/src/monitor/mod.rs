//! The monitor client, and an OSD's membership in the cluster.
//!
//! `mon_client` keeps a session with some monitor and publishes what it learns. `handle` is the
//! public [`Monitor`], which waits on that state and runs commands. `membership` boots an OSD,
//! keeps it up, and has it marked down at the end.

mod handle;
mod membership;
mod mon_client;

pub use self::handle::{Monitor, Placement};
pub(crate) use self::membership::Membership;
pub(crate) use self::mon_client::MonSubscription;
