//! Every message about PGs. Each line that begins one has its type, its usual priority and its versions.
//!
//! `map_epoch` is the epoch of the sender's map. `min_epoch` is the one in which the sender's PG last began to peer, and
//! `query_epoch` that of the question which a message answers.

use std::collections::BTreeMap;

use super::framing::{BesideFront, ErasureCoded, messages};
use super::ids::{EVersion, NO_SHARD, PgShard, Spg};
use super::info::{HitSetHistory, PgHistory, PgInfo, PgLease, PgLeaseAck, PgNotify, PgQuery};
use super::log::{LogEntry, PgLog};
use super::message_parts::{
    BackfillOp, BackfillReserveOp, ClusterLogLine, LogEntries, Paxos, RecoveryReserveOp, ScanOp,
    ScrubReserveOp,
};
use super::missing::Missing;
use super::past_intervals::PastIntervals;
use super::push::{PullOp, PushOp, PushReplyOp};
use super::scrub::ScrubMap;
use super::stat::{PgStat, StatCollection};
use super::transaction::Transaction;
use crate::rados::Uuid;
use crate::rados::codec::{self, Encoder, SERVER_SQUID, UTime};
use crate::rados::interval_set::IntervalSet;
use crate::rados::osd_op::{ObjectId, RequestId};
use crate::rados::pg_id::PgId;
use crate::{DecodeError, Message, Priority, encoded};

messages! {
    /// `MOSDPGQuery2`: a primary asks an OSD about its copy.
    Query = 131 HIGH [version 1, compat 1] {
        pgid: Spg,
        query: PgQuery,
    }
    /// `MOSDPGNotify2`: an OSD tells a primary about its copy, asked or unasked. A primary without a copy then makes one.
    Notify = 130 HIGH [version 1, compat 1] {
        pgid: Spg,
        notify: PgNotify,
    }
    /// `MOSDPGLog`: an OSD answers a query for its log, or a primary activates a replica with the entries that it lacks.
    Log = 83 HIGH [version 6, compat 6] {
        map_epoch: u32,
        info: PgInfo,
        log: PgLog,
        missing: Missing,
        query_epoch: u32,
        /// A primary gives these to an OSD that has no copy yet.
        past_intervals: PastIntervals,
        to: i8 = NO_SHARD,
        from: i8 = NO_SHARD,
        lease: Option<PgLease>,
    }
    /// `MOSDPGInfo2`: a primary activates a replica that lacks no entry, or brings its history up to date. A replica says
    /// with it that it has become active.
    Info = 132 HIGH [version 1, compat 1] {
        pgid: Spg,
        map_epoch: u32,
        min_epoch: u32,
        info: PgInfo,
        lease: Option<PgLease>,
        lease_ack: Option<PgLeaseAck>,
    }
    /// `MOSDPGTrim`: a primary lets a replica trim its log. A replica says with it that it has recovered up to there.
    Trim = 86 DEFAULT [version 2, compat 2] {
        map_epoch: u32,
        pg: PgId,
        trim_to: EVersion,
        shard: i8 = NO_SHARD,
    }
    /// `MOSDPGRemove`: the primary of clean PGs tells an OSD that is no member to remove its copies.
    Remove = 84 DEFAULT [version 3, compat 3] {
        map_epoch: u32,
        pgs: Vec<Spg>,
    }

    /// `MOSDPGLease`: a primary asks to serve reads for longer.
    Lease = 133 DEFAULT [version 1, compat 1] {
        map_epoch: u32,
        pgid: Spg,
        lease: PgLease,
    }
    /// `MOSDPGLeaseAck`.
    LeaseAck = 134 DEFAULT [version 1, compat 1] {
        map_epoch: u32,
        pgid: Spg,
        lease_ack: PgLeaseAck,
    }

    /// `MOSDRepOp`: a primary has a replica log and apply a write.
    RepOp = 112 DEFAULT [version 3, compat 1] {
        map_epoch: u32,
        min_epoch: u32,
        trace: [u8; 24],
        reqid: RequestId,
        pgid: Spg,
        object: ObjectId,
        acks_wanted: u8 = ACK | ON_DISK,
        version: EVersion,
        entries: LogEntries,
        pg_stats: PgStat,
        pg_trim_to: EVersion,
        /// The temporary object that the write makes, or `ObjectId::MIN`.
        new_temp_object: ObjectId,
        /// The temporary object that the write uses up, or `ObjectId::MIN`.
        discard_temp_object: ObjectId,
        from: PgShard,
        updated_hit_set_history: Option<HitSetHistory>,
        /// Every replica has the writes up to this one.
        pg_committed_to: EVersion,
    } + {
        tid: u64,
        transaction: Transaction,
    }
    /// `MOSDRepOpReply`: a replica has stored a write for good.
    RepOpReply = 113 HIGH [version 2, compat 1] {
        map_epoch: u32,
        min_epoch: u32,
        trace: [u8; 24],
        reqid: RequestId,
        pgid: Spg,
        ack_type: u8 = ON_DISK,
        result: i32,
        last_complete_ondisk: EVersion,
        from: PgShard,
    } + {
        tid: u64,
    }
    /// `MOSDPGUpdateLogMissing`: a primary has a replica log entries that come with no transaction. They are of writes that
    /// have failed, or of objects that are lost.
    UpdateLogMissing = 114 DEFAULT [version 3, compat 1] {
        map_epoch: u32,
        pgid: Spg,
        from: i8 = NO_SHARD,
        rep_tid: u64,
        entries: Vec<LogEntry>,
        min_epoch: u32,
        pg_trim_to: EVersion,
        pg_committed_to: EVersion,
    }
    /// `MOSDPGUpdateLogMissingReply`.
    UpdateLogMissingReply = 115 HIGH [version 3, compat 1] {
        map_epoch: u32,
        pgid: Spg,
        from: i8 = NO_SHARD,
        rep_tid: u64,
        min_epoch: u32,
        last_complete_ondisk: EVersion,
    }
    /// `MOSDPGPCT`: an idle primary says which writes every replica has, so that those may serve reads of them.
    Pct = 136 DEFAULT [version 1, compat 1] {
        map_epoch: u32,
        min_epoch: u32,
        pgid: Spg,
        pg_committed_to: EVersion,
    }

    /// `MRecoveryReserve`: a primary asks a replica for a turn at recovery.
    RecoveryReserve = 150 DEFAULT [version 3, compat 2] {
        pg: PgId,
        query_epoch: u32,
        op: RecoveryReserveOp,
        shard: i8 = NO_SHARD,
        priority: u32,
    }
    /// `MOSDPGPush`: parts of objects for an OSD that lacks them.
    Push = 105 DEFAULT [version 4, compat 2] {
        pg: PgId,
        map_epoch: u32,
        pushes: Vec<PushOp>,
        cost: u64,
        shard: i8 = NO_SHARD,
        from: PgShard,
        min_epoch: u32,
        is_repair: bool,
    } + {
        priority: Priority,
    }
    /// `MOSDPGPushReply`.
    PushReply = 107 DEFAULT [version 3, compat 2] {
        pg: PgId,
        map_epoch: u32,
        replies: Vec<PushReplyOp>,
        cost: u64,
        shard: i8 = NO_SHARD,
        from: PgShard,
        min_epoch: u32,
    } + {
        priority: Priority,
    }
    /// `MOSDPGPull`: a primary asks for objects that it lacks. A [`Push`] answers it.
    Pull = 106 DEFAULT [version 3, compat 2] {
        pg: PgId,
        map_epoch: u32,
        pulls: Vec<PullOp>,
        cost: u64,
        shard: i8 = NO_SHARD,
        from: PgShard,
        min_epoch: u32,
    } + {
        priority: Priority,
    }
    /// `MOSDPGRecoveryDelete`: a primary has a replica remove objects whose removal it has missed.
    RecoveryDelete = 118 DEFAULT [version 2, compat 1] {
        from: PgShard,
        pgid: Spg,
        map_epoch: u32,
        min_epoch: u32,
        cost: u64,
        objects: Vec<(ObjectId, EVersion)>,
    } + {
        priority: Priority,
    }
    /// `MOSDPGRecoveryDeleteReply`.
    RecoveryDeleteReply = 119 DEFAULT [version 2, compat 1] {
        pg: PgId,
        map_epoch: u32,
        min_epoch: u32,
        objects: Vec<(ObjectId, EVersion)>,
        shard: i8 = NO_SHARD,
        from: PgShard,
    } + {
        priority: Priority,
    }

    /// `MBackfillReserve`: a primary asks an OSD for a turn at backfill.
    BackfillReserve = 99 DEFAULT [version 5, compat 4] {
        pg: PgId,
        query_epoch: u32,
        op: BackfillReserveOp,
        priority: u32,
        shard: i8 = NO_SHARD,
        /// The bytes that the primary has of the PG, and those that the receiver has already.
        primary_num_bytes: i64,
        shard_num_bytes: i64,
    }
    /// `MOSDPGScan`: a primary asks which objects an OSD has from `begin` on, and gets those before `end`.
    Scan = 94 DEFAULT [version 2, compat 2] {
        op: ScanOp,
        map_epoch: u32,
        query_epoch: u32,
        pg: PgId,
        begin: ObjectId,
        end: ObjectId,
        from: PgShard,
        shard: i8 = NO_SHARD,
    } + {
        /// Only the answer has these.
        objects: Option<BTreeMap<ObjectId, EVersion>>,
    }
    /// `MOSDPGBackfill`: a primary says up to which object a copy is whole.
    Backfill = 95 DEFAULT [version 3, compat 3] {
        op: BackfillOp,
        map_epoch: u32,
        query_epoch: u32,
        pg: PgId,
        last_backfill: ObjectId,
        _: StatCollection = |it| it.stats.stats.clone(),
        stats: PgStat,
        shard: i8 = NO_SHARD,
    }
    /// `MOSDPGBackfillRemove`: a primary has an OSD remove objects that the PG no longer has.
    BackfillRemove = 96 DEFAULT [version 1, compat 1] {
        pgid: Spg,
        map_epoch: u32,
        objects: Vec<(ObjectId, EVersion)>,
    }

    /// `MOSDScrubReserve`: a primary asks a replica for a turn at scrubbing.
    ScrubReserve = 92 DEFAULT [version 1, compat 1, SERVER_SQUID => 3] {
        pgid: Spg,
        map_epoch: u32,
        op: ScrubReserveOp,
        from: PgShard,
        /// The answer repeats this.
        nonce: u32 [since 2],
        wait_for_resources: bool [since 3],
    }
    /// `MOSDRepScrub`: a primary asks for a [`ScrubMap`] of the objects from `start` on that are before `end`.
    RepScrub = 93 DEFAULT [version 9, compat 6] {
        pg: PgId,
        scrub_from: EVersion,
        /// The map must have the writes up to this one.
        scrub_to: EVersion,
        map_epoch: u32,
        chunky: bool = true,
        start: ObjectId,
        end: ObjectId,
        deep: bool,
        shard: i8 = NO_SHARD,
        _: u32 = |_| !0,
        min_epoch: u32,
        allow_preemption: bool,
        priority: i32,
        high_priority: bool,
    }
    /// `MOSDRepScrubMap`.
    RepScrubMap = 117 DEFAULT [version 2, compat 1] {
        pgid: Spg,
        /// This is the request's `min_epoch`.
        map_epoch: u32,
        from: PgShard,
        /// Whether a write has come between, so that the range must be scrubbed again.
        preempted: bool,
    } + {
        map: ScrubMap,
    }

    /// `MOSDPGCreate2`: the monitors have a primary make new PGs.
    Create = 120 DEFAULT [version 2, compat 1] {
        map_epoch: u32,
        /// The epoch and the time at which each PG was first asked for.
        pgs: BTreeMap<Spg, (u32, UTime)>,
        pasts: BTreeMap<Spg, (PgHistory, PastIntervals)>,
    }
    /// `MOSDScrub2`: an operator has asked the manager for a scrub or a repair.
    Scrub = 121 DEFAULT [version 1, compat 1] {
        fsid: Uuid,
        map_epoch: u32,
        pgs: Vec<Spg>,
        repair: bool,
        deep: bool,
    }
    /// `MOSDForceRecovery`: an operator has asked the manager to put some PGs first.
    ForceRecovery = 151 DEFAULT [version 2, compat 2] {
        fsid: Uuid,
        pgs: Vec<Spg>,
        /// The bit 1 stands for recovery and 2 for backfill. With 4, an earlier request is cancelled.
        options: u8,
    }
    /// `MOSDPGReadyToMerge`: a primary tells the monitors that a PG and the one it merges into are clean and idle.
    ReadyToMerge = 122 DEFAULT [version 1, compat 1] {
        paxos: Paxos,
        source: PgId,
        source_version: EVersion,
        target_version: EVersion,
        last_epoch_started: u32,
        last_epoch_clean: u32,
        ready: bool = true,
    }
    /// `MMonGetPurgedSnaps`: an OSD asks which snapshots were purged in some epochs.
    GetPurgedSnaps = 76 DEFAULT [version 1, compat 1] {
        paxos: Paxos,
        start: u32,
        last: u32,
    }
    /// `MMonGetPurgedSnapsReply`.
    PurgedSnaps = 77 DEFAULT [version 1, compat 1] {
        paxos: Paxos,
        start: u32,
        last: u32,
        /// The snapshots, by epoch and then by pool.
        purged_snaps: BTreeMap<u32, BTreeMap<i64, IntervalSet>>,
    }
    /// `MLog`: lines for the cluster's log.
    ClusterLog = 52 DEFAULT [version 1, compat 1] {
        paxos: Paxos,
        fsid: Uuid,
        lines: Vec<ClusterLogLine>,
    }
}

// These are Ceph's `CEPH_OSD_FLAG_*`.
const ACK: u8 = 1;
const ON_DISK: u8 = 4;
