//! Access to a Ceph cluster: the monitor client (Ceph's `MonClient`) and the `OSDMap`.
//!
//! A client logs in with [`Monitor::connect`]. An OSD boots with
//! [`OsdBuilder::join`](crate::OsdBuilder::join), and then gets its monitor client from
//! [`OsdNetwork::monitor`](crate::OsdNetwork::monitor).

pub use crate::messages::{
    ClusterError, EncodedMap, MonRequest, OsdAddrs, OsdInfo, OsdMap, PgId, PgMapping, Pool, Uuid,
};
pub use crate::monitor::{Monitor, Placement, fetch_config};
