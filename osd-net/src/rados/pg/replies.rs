//! The answers to a primary's messages, with the fields that each must repeat. They are for replicated pools.

use std::collections::BTreeMap;

use super::ids::EVersion;
use super::message_parts::{
    BackfillOp, BackfillReserveOp, RecoveryReserveOp, ScanOp, ScrubReserveOp,
};
use super::messages::{
    Backfill, BackfillReserve, Pull, Push, PushReply, RecoveryDelete, RecoveryDeleteReply,
    RecoveryReserve, RepOp, RepOpReply, RepScrub, RepScrubMap, Scan, ScrubReserve,
    UpdateLogMissing, UpdateLogMissingReply,
};
use super::push::{PushOp, PushReplyOp};
use super::scrub::ScrubMap;
use crate::rados::osd_op::ObjectId;

/// What an object adds to a message's `cost`, by which the receiver schedules it. This is the default of Ceph's
/// `osd_push_per_object_cost`.
const OBJECT_COST: u64 = 1000;

/// The OSD that answers, and the epoch of its map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the comment above names both fields")]
pub struct Replier {
    pub osd: u32,
    pub epoch: u32,
}

impl RepOp {
    /// Says that the write is stored for good.
    pub fn reply(&self, by: Replier, last_complete_ondisk: EVersion) -> RepOpReply {
        let Self { min_epoch, trace, reqid, pgid, tid, .. } = *self;
        let (map_epoch, from) = (by.epoch, by.osd.into());
        RepOpReply {
            map_epoch,
            min_epoch,
            trace,
            reqid,
            pgid,
            last_complete_ondisk,
            from,
            tid,
            ..Default::default()
        }
    }
}

impl UpdateLogMissing {
    /// Says that the entries are stored for good.
    pub fn reply(&self, last_complete_ondisk: EVersion) -> UpdateLogMissingReply {
        let Self { map_epoch, pgid, from, rep_tid, min_epoch, .. } = *self;
        UpdateLogMissingReply { map_epoch, pgid, from, rep_tid, min_epoch, last_complete_ondisk }
    }
}

impl RecoveryReserve {
    /// Answers a request.
    pub fn reply(&self, by: Replier, op: RecoveryReserveOp) -> Self {
        Self { pg: self.pg, query_epoch: by.epoch, op, ..Default::default() }
    }
}

impl Push {
    /// Says that each part is stored for good, and so asks for the next.
    pub fn reply(&self, by: Replier) -> PushReply {
        let Self { pg, map_epoch, shard, min_epoch, priority, .. } = *self;
        let replies =
            Vec::from_iter(self.pushes.iter().map(|it| PushReplyOp { object: it.object.clone() }));
        let cost = OBJECT_COST * replies.len() as u64;
        PushReply { pg, map_epoch, replies, cost, shard, from: by.osd.into(), min_epoch, priority }
    }
}

impl Pull {
    /// Answers with what [`PullOp::answer`](super::PullOp::answer) has given.
    pub fn reply(&self, by: Replier, pushes: Vec<PushOp>) -> Push {
        let Self { pg, shard, min_epoch, priority, .. } = *self;
        let cost = pushes.iter().map(|it| OBJECT_COST + it.data.len() as u64).sum();
        Push {
            pg,
            map_epoch: by.epoch,
            pushes,
            cost,
            shard,
            from: by.osd.into(),
            min_epoch,
            is_repair: false,
            priority,
        }
    }
}

impl RecoveryDelete {
    /// Says that the objects are gone for good.
    pub fn reply(&self, by: Replier) -> RecoveryDeleteReply {
        let Self { pgid, map_epoch, min_epoch, priority, .. } = *self;
        let (objects, from) = (self.objects.clone(), by.osd.into());
        RecoveryDeleteReply {
            pg: pgid.pg,
            map_epoch,
            min_epoch,
            objects,
            shard: pgid.shard,
            from,
            priority,
        }
    }
}

impl BackfillReserve {
    /// Answers a request.
    pub fn reply(&self, by: Replier, op: BackfillReserveOp) -> Self {
        Self { pg: self.pg, query_epoch: by.epoch, op, ..Default::default() }
    }
}

impl Scan {
    /// Answers with the version of each object from `begin` on that is before `end`. After the PG's last object, `end` is
    /// [`ObjectId::MAX`].
    pub fn reply(&self, by: Replier, objects: BTreeMap<ObjectId, EVersion>, end: ObjectId) -> Self {
        Self {
            op: ScanOp::Digest,
            map_epoch: by.epoch,
            end,
            from: by.osd.into(),
            objects: Some(objects),
            ..self.clone()
        }
    }
}

impl Backfill {
    /// Answers a [`Finish`](BackfillOp::Finish).
    pub fn reply(&self, by: Replier) -> Self {
        let Self { query_epoch, pg, .. } = *self;
        Self {
            op: BackfillOp::FinishAck,
            map_epoch: by.epoch,
            query_epoch,
            pg,
            ..Default::default()
        }
    }
}

impl ScrubReserve {
    /// Answers a request.
    pub fn reply(&self, by: Replier, op: ScrubReserveOp) -> Self {
        Self { op, from: by.osd.into(), ..self.clone() }
    }
}

impl RepScrub {
    /// Answers with the map of the range.
    pub fn reply(&self, by: Replier, map: ScrubMap) -> RepScrubMap {
        RepScrubMap {
            pgid: self.pg.into(),
            map_epoch: self.min_epoch,
            from: by.osd.into(),
            preempted: false,
            map,
        }
    }
}
