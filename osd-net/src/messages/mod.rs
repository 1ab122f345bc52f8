//! Encodes and decodes the messages that an OSD exchanges. Nothing here does I/O.
//!
//! | Module | Ceph's names |
//! | --- | --- |
//! | `osd_op` | `MOSDOp`, `MOSDOpReply` |
//! | `osd_ping` | `MOSDPing` |
//! | `mon` | `MMonSubscribe`, `MMonCommand`, `MOSDBoot`, `MOSDFailure`, `MOSDMap` and others |
//! | `maps` | `MonMap`, `OSDMap` |
//! | `extension` | None: these are osd-net's own, and travel inside an `MPing` |

mod error;
mod extension;
mod maps;
pub(crate) mod mon;
mod osd_op;
mod osd_ping;
mod uuid;

pub use self::error::ClusterError;
pub(crate) use self::extension::{ExtensionMessage, UdParams};
pub(crate) use self::maps::MonMap;
pub use self::maps::{OsdAddrs, OsdInfo, OsdMap, Pool};
pub use self::osd_op::{Errno, Op, OsdOp, OsdOpReply, Stat};
pub(crate) use self::osd_ping::{OsdPing, Ping};
pub use self::uuid::Uuid;
