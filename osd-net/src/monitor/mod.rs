//! The monitor client.
//!
//! | Module | Job |
//! | --- | --- |
//! | `mon_client` | Keeps a session with some monitor. |
//! | `state` | Holds what the client has learnt, for other tasks to wait on. |
//! | `map_queue`, `map_follower` | Apply each OSD map in turn, and work out an OSD's PGs. |
//! | `handle` | Is the public [`Monitor`], which also runs commands. |
//! | `hooks` | Holds the embedder's functions for maps and messages. |
//! | `discovery`, `bootstrap` | Find the monitors, and fetch the options that they keep. |

mod bootstrap;
mod discovery;
mod handle;
mod hooks;
mod map_follower;
mod map_queue;
mod mon_client;
mod state;

pub use self::bootstrap::fetch_config;
pub(crate) use self::bootstrap::with_mon_config;
pub(crate) use self::discovery::find_monitors;
pub use self::handle::{Monitor, Placement};
pub(crate) use self::hooks::MonHooks;
pub(crate) use self::map_queue::MapQueue;
pub(crate) use self::mon_client::Purpose;
pub(crate) use self::state::{MonSubscription, View};
