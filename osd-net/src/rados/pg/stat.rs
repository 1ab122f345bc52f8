//! A PG's statistics, which its primary gives to the manager and to its replicas.

use std::collections::{BTreeMap, BTreeSet};

use super::ids::{EVersion, PgShard};
use super::state::PgState;
use crate::encoded;
use crate::rados::codec::{SERVER_QUINCY, SERVER_TENTACLE, UTime};
use crate::rados::interval_set::IntervalSet;
use crate::rados::maps::{CRUSH_ITEM_NONE, PgMapping};
use crate::rados::pg_id::PgId;

encoded! {
    /// `pg_stat_t`: one PG's line in `ceph pg dump`.
    pub struct PgStat [version 26, compat 22, SERVER_QUINCY => 29, SERVER_TENTACLE => 30] {
        version: EVersion,
        reported_seq: u64,
        reported_epoch: u32,
        _: u32 = |it| it.state.0 as u32 => |it, low| it.state = low.into(),
        log_start: EVersion,
        ondisk_log_start: EVersion,
        created: u32,
        last_epoch_clean: u32,
        parent: PgId,
        parent_split_bits: u32,
        last_scrub: EVersion,
        last_scrub_stamp: UTime,
        stats: StatCollection,
        log_size: i64,
        ondisk_log_size: i64,
        up: Vec<i32>,
        acting: Vec<i32>,
        last_fresh: UTime,
        last_change: UTime,
        last_active: UTime,
        last_clean: UTime,
        last_unstale: UTime,
        mapping_epoch: u32,
        last_deep_scrub: EVersion,
        last_deep_scrub_stamp: UTime,
        /// Whether `stats` must be counted anew, as after a split.
        stats_invalid: bool,
        last_clean_scrub_stamp: UTime,
        last_became_active: UTime,
        dirty_stats_invalid: bool,
        up_primary: i32 = -1,
        acting_primary: i32 = -1,
        omap_stats_invalid: bool,
        hitset_stats_invalid: bool,
        blocked_by: Vec<i32>,
        last_undegraded: UTime,
        last_fullsized: UTime,
        hitset_bytes_stats_invalid: bool,
        last_peered: UTime,
        last_became_peered: UTime,
        pin_stats_invalid: bool,
        snaptrimq_len: u32,
        _: u32 = |it| (it.state.0 >> 32) as u32 => |it, high| it.state.0 |= u64::from(high) << 32,
        purged_snaps: IntervalSet,
        manifest_stats_invalid: bool,
        /// The copies that lack no object. `ceph osd ok-to-stop` counts them while the PG is degraded.
        avail_no_missing: Vec<PgShard>,
        object_location_counts: BTreeMap<BTreeSet<PgShard>, i32>,
        last_scrub_duration: i32 [since 27],
        scrub_schedule: ScrubSchedule [since 27],
        objects_scrubbed: i64 [since 27],
        scrub_duration: f64 [since 28],
        objects_trimmed: i64 [since 28],
        snaptrim_duration: f64 [since 28],
        log_dups_size: i64 [since 29],
        /// While a scrub reserves its replicas: the OSD that it waits for, that one's place, and the count of them all.
        scrub_reservation: (u16, (u8, u8)) [since 30],
    } + {
        state: PgState,
    }

    /// `pg_scrubbing_status_t`: when a PG is scrubbed next.
    #[derive(Copy)]
    pub struct ScrubSchedule {
        scheduled_at: UTime,
        duration_seconds: i32,
        /// This is a `pg_scrub_sched_status_t`.
        status: u16,
        is_active: bool,
        is_deep: bool,
        is_periodic: bool = true,
    }

    /// `object_stat_collection_t`.
    pub struct StatCollection [version 2, compat 2] {
        sum: StatSum,
        _: u32 = |_| 0,
    }

    /// `object_stat_sum_t`: the counts of a PG's objects, and of what has been done to them.
    pub struct StatSum [version 20, compat 14] {
        num_bytes: i64,
        num_objects: i64,
        num_object_clones: i64,
        num_object_copies: i64,
        num_objects_missing_on_primary: i64,
        num_objects_degraded: i64,
        num_objects_unfound: i64,
        num_rd: i64,
        num_rd_kb: i64,
        num_wr: i64,
        num_wr_kb: i64,
        num_scrub_errors: i64,
        num_objects_recovered: i64,
        num_bytes_recovered: i64,
        num_keys_recovered: i64,
        num_shallow_scrub_errors: i64,
        num_deep_scrub_errors: i64,
        num_objects_dirty: i64,
        num_whiteouts: i64,
        num_objects_omap: i64,
        num_objects_hit_set_archive: i64,
        num_objects_misplaced: i64,
        num_bytes_hit_set_archive: i64,
        num_flush: i64,
        num_flush_kb: i64,
        num_evict: i64,
        num_evict_kb: i64,
        num_promote: i64,
        num_flush_mode_high: i32,
        num_flush_mode_low: i32,
        num_evict_mode_some: i32,
        num_evict_mode_full: i32,
        num_objects_pinned: i64,
        num_objects_missing: i64,
        num_legacy_snapsets: i64,
        num_large_omap_objects: i64,
        num_objects_manifest: i64,
        num_omap_bytes: i64,
        num_omap_keys: i64,
        num_objects_repaired: i64,
    }
}

impl PgStat {
    /// Names the OSDs of this mapping as the PG's.
    pub(crate) fn set_mapping(&mut self, mapping: &PgMapping) {
        let ids = |osds: &[Option<u32>]| {
            osds.iter().map(|osd| osd.map_or(CRUSH_ITEM_NONE, |id| id as i32)).collect()
        };
        let primary = |osd: Option<u32>| osd.map_or(-1, |id| id as i32);
        (self.up, self.up_primary) = (ids(&mapping.up), primary(mapping.up_primary));
        (self.acting, self.acting_primary) =
            (ids(&mapping.acting), primary(mapping.acting_primary));
    }

    /// Takes in the statistics of a PG that has merged into this one. A sum is invalid if either of its parts is.
    pub(super) fn add(&mut self, other: &Self) {
        self.stats.sum.add(&other.stats.sum);
        self.stats_invalid |= other.stats_invalid;
        self.dirty_stats_invalid |= other.dirty_stats_invalid;
        self.omap_stats_invalid |= other.omap_stats_invalid;
        self.hitset_stats_invalid |= other.hitset_stats_invalid;
        self.hitset_bytes_stats_invalid |= other.hitset_bytes_stats_invalid;
        self.pin_stats_invalid |= other.pin_stats_invalid;
        self.manifest_stats_invalid |= other.manifest_stats_invalid;
    }
}

impl StatSum {
    /// Adds the counts of another PG, as when two merge. Those that a primary works out anew, such as the degraded objects, stay.
    pub fn add(&mut self, other: &Self) {
        let mut other = other.clone();
        let add = |(ours, theirs): (&mut i64, &mut i64)| *ours = ours.saturating_add(*theirs);
        self.totals().zip(other.totals()).for_each(add);
        self.scrub_errors().zip(other.scrub_errors()).for_each(add);
    }

    /// Keeps one of so many even shares, as when a PG splits. The first shares get the remainder. Each share keeps the scrub
    /// errors, since any may have the damaged objects.
    pub(super) fn keep_share(&mut self, share: i64, shares: i64) {
        debug_assert!((0..shares).contains(&share));
        for count in self.totals() {
            *count = *count / shares + i64::from(share < *count % shares);
        }
    }

    pub(super) fn scrub_errors(&mut self) -> impl Iterator<Item = &mut i64> {
        [
            &mut self.num_scrub_errors,
            &mut self.num_shallow_scrub_errors,
            &mut self.num_deep_scrub_errors,
        ]
        .into_iter()
    }

    /// Returns the counts of objects and of operations, whose sums over a pool no split or merge may change.
    fn totals(&mut self) -> impl Iterator<Item = &mut i64> {
        macro_rules! counts {
            ($($count:ident)+) => { [$(&mut self.$count),+].into_iter() };
        }
        counts! {
            num_bytes num_objects num_object_clones num_object_copies num_whiteouts num_objects_dirty
            num_objects_omap num_omap_bytes num_omap_keys num_large_omap_objects
            num_objects_pinned num_objects_manifest num_objects_hit_set_archive num_bytes_hit_set_archive
            num_rd num_rd_kb num_wr num_wr_kb
            num_objects_recovered num_bytes_recovered num_keys_recovered num_objects_repaired
            num_flush num_flush_kb num_evict num_evict_kb num_promote
        }
    }
}
