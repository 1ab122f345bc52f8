//! Access to a Ceph cluster: its monitors, and the `OSDMap`.
//!
//! A client logs in with [`Monitor::connect`]. An OSD [joins](crate::OsdBuilder::join) instead, and gets
//! its maps from its [`OsdHandle`](crate::OsdHandle).

// Nothing in this folder knows of PGs or of an OSD's clients.
//
// | Module | Job |
// | --- | --- |
// | `mon_session` | Keeps a session with some monitor. |
// | `map_follower` | Gives each OSD map in turn, and fetches those that are missing. |
// | `mon_client` | Starts both, and runs commands. |
// | `map_source` | Lets a client of the OSDs follow the map of a monitor client or of an OSD. |
// | `monitor` | Is the public client, which publishes the newest map. |
// | `discovery`, `bootstrap` | Find the monitors, and fetch the options that they keep. |
// | `mgr_client` | Keeps a session with the active manager. |

mod bootstrap;
mod discovery;
mod map_follower;
mod map_source;
mod mgr_client;
mod mon_client;
mod mon_session;
mod monitor;

pub use self::bootstrap::fetch_config;
pub(crate) use self::bootstrap::with_mon_config;
pub(crate) use self::discovery::find_monitors;
pub(crate) use self::map_follower::MapFollower;
pub(crate) use self::map_source::MapSource;
pub(crate) use self::mgr_client::MgrClient;
pub(crate) use self::mon_client::MonClient;
pub(crate) use self::mon_session::Purpose;
pub use self::monitor::Monitor;
pub use crate::rados::{
    ClusterError, ClusterErrorKind, EncodedMap, LastMerge, MonRequest, OsdAddrs, OsdInfo, OsdMap,
    PgId, PgMapping, Pool, PoolOption, Stretch, Uuid,
};
