//! Encodes and decodes the messages that an OSD exchanges. Nothing here does I/O.
//!
//! | Module | Ceph's names |
//! | --- | --- |
//! | `osd_op` | `MOSDOp`, `MOSDOpReply` |
//! | `osd_ping` | `MOSDPing` |
//! | `mon` | `MMonSubscribe`, `MMonCommand`, `MConfig` and others |
//! | `osd_state` | `MOSDBoot`, `MOSDBeacon`, `MOSDFailure` and others |
//! | `mgr` | `MMgrOpen`, `MPGStats` |
//! | `command` | `MCommand`, `MCommandReply` |
//! | `peering` | `MOSDPGQuery2`, `MOSDPGNotify2` |
//! | `osd_maps` | `MOSDMap` |
//! | `maps` | `MonMap`, `OSDMap` and its placement |
//! | `extension` | None: these are osd-net's own, and travel inside an `MPing` |

mod command;
mod error;
mod extension;
mod header;
mod maps;
pub(crate) mod mgr;
pub(crate) mod mon;
mod osd_maps;
mod osd_op;
mod osd_ping;
pub(crate) mod osd_state;
mod peering;
mod pg_id;
mod uuid;

pub(crate) use self::command::Command;
pub use self::error::ClusterError;
pub(crate) use self::extension::{ExtensionMessage, UdParams};
pub(crate) use self::maps::{MonMap, SnapIntervals};
pub use self::maps::{OsdAddrs, OsdInfo, OsdMap, PgMapping, Pool};
pub use self::mgr::Usage;
pub use self::osd_maps::EncodedMap;
pub(crate) use self::osd_maps::{EncodedOsdMaps, maps_after};
pub(crate) use self::osd_op::KeptReply;
pub use self::osd_op::{
    Backoff, BackoffAction, ChecksumKind, CloneInfo, Comparison, Errno, ObjectId, Op, Operation,
    OsdOp, OsdOpReply, Output, RequestId, SnapContext, Stat, Transaction, Truncation, WatchAction,
    WatchEvent, Watcher,
};
pub(crate) use self::osd_ping::{ClockBounds, OsdPing, Ping, Sender, mono_now};
pub use self::osd_state::MonRequest;
pub(crate) use self::peering::{PeeringMessage, PgNotify, PgQuery};
pub use self::pg_id::PgId;
pub use self::uuid::Uuid;
