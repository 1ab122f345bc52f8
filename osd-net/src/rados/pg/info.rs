//! What OSDs tell each other about their copies of a PG while they peer.

use std::collections::BTreeMap;
use std::time::Duration;

use super::ids::{EVersion, NO_SHARD};
use super::past_intervals::PastIntervals;
use super::stat::PgStat;
use crate::encoded;
use crate::rados::codec::{SERVER_TENTACLE, UTime, codes};
use crate::rados::interval_set::IntervalSet;
use crate::rados::osd_op::ObjectId;
use crate::rados::pg_id::PgId;

encoded! {
    /// `pg_info_t`: the summary of one copy of a PG. The default is that of an OSD which has no copy.
    pub struct PgInfo [version 32, compat 26, SERVER_TENTACLE => 34] {
        pg: PgId,
        /// The newest write in the log.
        last_update: EVersion,
        /// The store has every object that was written up to this version.
        last_complete: EVersion,
        /// The log has every write after this one.
        log_tail: EVersion,
        _: ObjectId = |_| ObjectId::MIN,
        stats: PgStat,
        history: PgHistory,
        purged_snaps: IntervalSet,
        /// The epoch in which this copy last became active. `history` has the one in which all copies did.
        last_epoch_started: u32,
        last_user_version: u64,
        hit_set: HitSetHistory,
        shard: i8 = NO_SHARD,
        /// The copy has the objects up to this one, and needs backfill for the rest.
        last_backfill: ObjectId = ObjectId::MAX,
        _: bool = |_| true,
        last_interval_started: u32,
        partial_writes_last_complete: BTreeMap<i8, (EVersion, EVersion)> [since 33],
        partial_writes_last_complete_epoch: u32 [since 34],
    }

    /// `pg_history_t`: the facts about a whole PG that its OSDs pass on to each other.
    pub struct PgHistory [version 10, compat 4] {
        epoch_created: u32,
        last_epoch_started: u32,
        last_epoch_clean: u32,
        last_epoch_split: u32,
        same_interval_since: u32,
        same_up_since: u32,
        same_primary_since: u32,
        last_scrub: EVersion,
        last_scrub_stamp: UTime,
        last_deep_scrub: EVersion,
        last_deep_scrub_stamp: UTime,
        last_clean_scrub_stamp: UTime,
        last_epoch_marked_full: u32,
        last_interval_started: u32,
        last_interval_clean: u32,
        epoch_pool_created: u32,
        /// For how much longer an earlier interval's primary may serve reads.
        prior_readable_until_ub: Duration,
    }

    /// `pg_hit_set_history_t`: a cache tier's records of which objects were used.
    pub struct HitSetHistory [version 1, compat 1] {
        current_last_update: EVersion,
        _: (UTime, HitSetInfo) = |_| Default::default(),
        history: Vec<HitSetInfo>,
    }

    /// `pg_hit_set_info_t`.
    pub struct HitSetInfo [version 2, compat 1] {
        begin: UTime,
        end: UTime,
        version: EVersion,
        using_gmt: bool = true,
    }

    /// `pg_query_t`: a primary's question about another OSD's copy.
    pub struct PgQuery [version 3, compat 3] {
        kind: QueryKind,
        since: EVersion,
        history: PgHistory,
        epoch_sent: u32,
        to: i8 = NO_SHARD,
        from: i8 = NO_SHARD,
    }

    /// `pg_notify_t`: an OSD's word to a primary about its copy.
    pub struct PgNotify [version 3, compat 2, SERVER_TENTACLE => 4] {
        query_epoch: u32,
        epoch_sent: u32,
        info: PgInfo,
        to: i8 = NO_SHARD,
        from: i8 = NO_SHARD,
        past_intervals: PastIntervals,
        /// The bit 1 says that the sender takes [`Pct`](super::Pct).
        pg_features: u64 [since 4],
    }

    /// `pg_lease_t`: until when a PG may be read. The times are those of the primary's [clock](crate::OsdHandle::clock).
    #[derive(Copy)]
    pub struct PgLease [version 1, compat 1] {
        readable_until: Duration,
        /// The primary will serve no read after this time, unless its replicas have acknowledged a later one.
        readable_until_ub: Duration,
        /// The length of a lease.
        interval: Duration,
    }

    /// `pg_lease_ack_t`: the latest bound that a replica has taken.
    #[derive(Copy)]
    pub struct PgLeaseAck [version 1, compat 1] {
        readable_until_ub: Duration,
    }
}

codes! {
    /// What a [`PgQuery`] asks for.
    pub enum QueryKind: i32 {
        /// A [`Notify`](super::Notify).
        Info = 0,
        /// A [`Log`](super::Log), with the entries after `since`.
        Log = 1,
        /// A [`Log`](super::Log) with every entry.
        FullLog = 5,
    }
}

impl PgInfo {
    /// Returns whether the OSD has a copy at all. Ceph calls the opposite `dne`.
    pub fn exists(&self) -> bool {
        self.history.epoch_created > 0
    }

    /// Returns whether the copy needs backfill.
    pub fn is_incomplete(&self) -> bool {
        self.last_backfill != ObjectId::MAX
    }
}

impl PgHistory {
    /// Takes in what another OSD knows. The three `same_…_since` stay, since each OSD has those from the maps.
    pub fn merge(&mut self, other: &Self) {
        // A later interval has a new bound. Within one interval the bound only falls, as time passes.
        if (other.last_interval_started, self.prior_readable_until_ub)
            > (self.last_interval_started, other.prior_readable_until_ub)
        {
            self.prior_readable_until_ub = other.prior_readable_until_ub;
        }
        macro_rules! take_later {
            ($($field:ident),+) => { $(self.$field = self.$field.max(other.$field);)+ };
        }
        take_later!(epoch_created, epoch_pool_created, last_epoch_started, last_interval_started);
        take_later!(
            last_epoch_clean,
            last_interval_clean,
            last_epoch_split,
            last_epoch_marked_full
        );
        take_later!(
            last_scrub,
            last_scrub_stamp,
            last_deep_scrub,
            last_deep_scrub_stamp,
            last_clean_scrub_stamp
        );
    }
}
