//! The monitor client.
//!
//! | Module | Job |
//! | --- | --- |
//! | `mon_client` | Keeps a session with some monitor. |
//! | `state` | Holds what the client has learnt, for other tasks to wait on. |
//! | `map_follower` | Applies each OSD map in turn, and works out an OSD's PGs. |
//! | `handle` | Is the public [`Monitor`], which also runs commands. |
//! | `bootstrap` | Finds the monitors, and fetches the options that they keep. |

mod bootstrap;
mod handle;
mod map_follower;
mod mon_client;
mod state;

pub use self::bootstrap::fetch_config;
pub(crate) use self::bootstrap::{find_monitors, with_mon_config};
pub use self::handle::{Monitor, Placement};
pub(crate) use self::map_follower::MapQueue;
pub(crate) use self::mon_client::Purpose;
pub(crate) use self::state::MonSubscription;
