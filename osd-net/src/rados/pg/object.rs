//! What a stock OSD records about an object, in two of its attributes.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::ids::EVersion;
use crate::rados::codec::{AnyAddr, SERVER_TENTACLE, UTime};
use crate::rados::interval_set::IntervalSet;
use crate::rados::osd_op::{ObjectId, RequestId};
use crate::{EntityName, encoded};

encoded! {
    /// `object_info_t`, which every object has in its attribute [`ATTR`](Self::ATTR).
    pub struct ObjectInfo [version 17, compat 8, SERVER_TENTACLE => 18] {
        object: ObjectId,
        _: (Locator, u32) = |it| (Locator::of(&it.object), 0),
        version: EVersion,
        prior_version: EVersion,
        last_reqid: RequestId,
        size: u64,
        mtime: UTime,
        _: RequestId [if |it| it.object.is_head()] = |_| RequestId::default(),
        _: Vec<u64> [if |it| !it.object.is_head()] = |_| Vec::new(),
        truncate_seq: u64,
        truncate_size: u64,
        _: bool = |it| it.flags & Self::LOST != 0,
        _: BTreeMap<EntityName, WatchInfo> = |it| it.watchers.iter().rev().map(|(key, watch)| (key.1, watch.clone())).collect(),
        user_version: u64,
        _: (u32, bool) = |it| (0, it.flags & Self::USES_TMAP != 0),
        /// The watches, by their cookie and their client.
        watchers: BTreeMap<(u64, EntityName), WatchInfo>,
        flags: u32,
        local_mtime: UTime,
        /// This holds only with the flag [`DATA_DIGEST`](Self::DATA_DIGEST).
        data_digest: u32 = !0,
        /// This holds only with the flag [`OMAP_DIGEST`](Self::OMAP_DIGEST).
        omap_digest: u32 = !0,
        expected_object_size: u64,
        expected_write_size: u64,
        alloc_hint_flags: u32,
        manifest: Manifest [if |it| it.flags & Self::MANIFEST != 0],
        shard_versions: BTreeMap<i8, EVersion> [since 18],
    }

    /// `object_locator_t`, which only repeats a part of the object's id here.
    struct Locator [version 6, compat 3] {
        pool: i64,
        _: i32 = |_| -1,
        key: Bytes,
        namespace: Bytes,
        _: i64 = |_| -1,
    }

    /// `watch_info_t`.
    pub struct WatchInfo [version 4, compat 3] {
        cookie: u64,
        timeout_seconds: u32,
        addr: AnyAddr,
    }

    /// `object_manifest_t`: where the data of an object lies that has been moved to another pool.
    pub struct Manifest [version 1, compat 1] {
        /// This is 1 for a redirect, and 2 for chunks.
        kind: u8,
        redirect_target: ObjectId [if |it| it.kind == 1],
        chunk_map: BTreeMap<u64, ChunkInfo> [if |it| it.kind == 2],
    }

    /// `chunk_info_t`.
    pub struct ChunkInfo [version 1, compat 1] {
        offset: u32,
        length: u32,
        object: ObjectId,
        flags: u32,
    }

    /// `SnapSet`: an object's clones. Its head has this in the attribute [`ATTR`](Self::ATTR).
    pub struct SnapSet [version 3, compat 2] {
        /// The newest snapshot that the object has been written after.
        seq: u64,
        _: bool = |_| true,
        /// Ceph 20 leaves this empty.
        snaps: Vec<u64>,
        clones: Vec<u64>,
        /// The bytes that each clone shares with the next newer one.
        clone_overlap: BTreeMap<u64, IntervalSet>,
        clone_size: BTreeMap<u64, u64>,
        clone_snaps: BTreeMap<u64, Vec<u64>>,
    }
}

impl ObjectInfo {
    /// The name of the attribute. A client's own attributes have this before their names.
    pub const ATTR: &[u8] = b"_";

    /// An operator has marked the object as lost.
    pub const LOST: u32 = 1;
    /// The object does not exist for clients, as when only its clones are left.
    pub const WHITEOUT: u32 = 1 << 1;
    /// A cache tier must flush the object.
    pub const DIRTY: u32 = 1 << 2;
    /// The object may have an omap.
    pub const OMAP: u32 = 1 << 3;
    /// `data_digest` is the checksum of the data.
    pub const DATA_DIGEST: u32 = 1 << 4;
    /// `omap_digest` is the checksum of the omap.
    pub const OMAP_DIGEST: u32 = 1 << 5;
    /// The object has a `manifest`.
    pub const MANIFEST: u32 = 1 << 7;
    const USES_TMAP: u32 = 1 << 8;
}

impl SnapSet {
    /// The name of the attribute.
    pub const ATTR: &[u8] = b"snapset";
}

impl Locator {
    fn of(object: &ObjectId) -> Self {
        Self { pool: object.pool, key: object.key.clone(), namespace: object.namespace.clone() }
    }
}
