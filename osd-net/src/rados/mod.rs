//! Ceph's data model: its encodings, its maps, CRUSH, and every message that an OSD exchanges. Nothing here
//! does I/O.
//!
//! | Module | Ceph's names |
//! | --- | --- |
//! | `codec` | `ENCODE_START`, and the macro that declares a structure |
//! | `osd_op` | `MOSDOp`, `MOSDOpReply` |
//! | `osd_ping` | `MOSDPing` |
//! | `mon` | `MMonSubscribe`, `MMonCommand`, `MConfig` and others |
//! | `osd_state` | `MOSDBoot`, `MOSDBeacon`, `MOSDFailure` and others |
//! | `mgr` | `MMgrOpen`, `MPGStats` |
//! | `command` | `MCommand`, `MCommandReply` |
//! | `pg` | `MOSDPGLog`, `MOSDRepOp` and every other message about PGs, with what they carry |
//! | `osd_maps` | `MOSDMap` |
//! | `maps` | `MonMap`, `OSDMap` and its placement |
//! | `crush` | `CrushWrapper`, and the hashes of placement |
//! | `extension` | None: these are osd-net's own, and travel inside an `MPing` |

pub mod codec;
mod command;
pub(crate) mod crush;
mod error;
mod extension;
pub(crate) mod header;
mod interval_set;
pub(crate) mod maps;
pub(crate) mod mgr;
pub(crate) mod mgr_report;
pub(crate) mod mon;
mod osd_maps;
mod osd_op;
mod osd_ping;
pub(crate) mod osd_state;
pub(crate) mod pg;
mod pg_id;

pub(crate) use self::command::Command;
pub use self::error::{ClusterError, ClusterErrorKind};
pub(crate) use self::extension::{ExtensionMessage, UdParams};
pub(crate) use self::maps::MonMap;
pub use self::maps::{LastMerge, OsdAddrs, OsdInfo, OsdMap, PgMapping, Pool, PoolOption, Stretch};
pub use self::mgr::Usage;
pub use self::osd_maps::EncodedMap;
pub(crate) use self::osd_maps::{CEPH_MSG_OSD_MAP, EncodedOsdMaps, maps_after};
pub(crate) use self::osd_op::{Admission, Gate, KeptReply, OpSummary, ReplySize};
pub use self::osd_op::{
    Backoff, BackoffAction, ChecksumKind, CloneInfo, Comparison, Errno, ListedObject, Listing,
    ObjectId, Operation, OsdOp, OsdOpReply, Output, RequestId, SnapContext, Stat, TraceContext,
    Truncation, WatchAction, WatchEvent, Watcher,
};
pub(crate) use self::osd_ping::{ClockBounds, OsdPing, Ping, PingReply, Sender};
pub use self::osd_state::MonRequest;
pub use self::pg_id::PgId;
pub use uuid::Uuid;
