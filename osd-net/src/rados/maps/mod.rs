//! The cluster's maps. Only the fields that a network or placement needs are kept.
//!
//! | Module | Ceph's names |
//! | --- | --- |
//! | `mon_map` | `MonMap` |
//! | `osd_map`, `osd_info`, `pool` | `OSDMap`, its lists by OSD, and `pg_pool_t` |
//! | `full`, `incremental` | `OSDMap::decode`, `OSDMap::apply_incremental` |
//! | `placement` | `OSDMap::pg_to_up_acting_osds` |
//! | `blocklist` | `OSDMap::is_blocklisted` |
//! | `pool_settings` | `pool_opts_t`, `pg_merge_meta_t`, and a pool's `peering_crush_*` |
//! | `recent` | An OSD's cache of incremental maps |

mod blocklist;
mod full;
mod incremental;
mod mon_map;
pub(crate) mod osd_info;
pub(crate) mod osd_map;
mod placement;
pub(crate) mod pool;
mod pool_settings;
mod recent;
mod skip;

pub(crate) use self::mon_map::MonMap;
pub use self::osd_info::{OsdAddrs, OsdInfo};
pub use self::osd_map::OsdMap;
pub(crate) use self::placement::CRUSH_ITEM_NONE;
pub use self::placement::PgMapping;
pub use self::pool::Pool;
pub use self::pool_settings::{LastMerge, PoolOption, Stretch};
