//! When a PG begins an interval, and what that adds to its past.
//!
//! Every OSD works this out from the maps by itself. They must all agree, since a stock OSD aborts on past intervals
//! that do not end where its present one begins.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::ids::{NO_SHARD, PgShard};
use super::info::PgHistory;
use super::past_intervals::{PastInterval, PastIntervals};
use crate::rados::maps::osd_map::{FLAG_RECOVERY_DELETES, FLAG_SORTBITWISE};
use crate::rados::maps::{OsdMap, PgMapping, Pool};
use crate::rados::pg_id::PgId;

/// The beginning of an interval: a run of epochs in which a PG keeps its OSDs, its objects and its pool's size. The PG must
/// peer again in each.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Interval {
    /// The PG.
    pub pg: PgId,
    /// The map of the interval's first epoch.
    pub map: Arc<OsdMap>,
    /// The PG's OSDs in the interval.
    pub mapping: PgMapping,
    /// The map before that, with the PG's OSDs in it. A PG that has just split off has those of its parent. This is `None`
    /// if the pool is new, or has only now come within this OSD's reach.
    pub last: Option<(Arc<OsdMap>, PgMapping)>,
}

impl Interval {
    /// Ends the interval that `history` is in, and adds it to `past`. It does nothing to a history that is as new.
    pub fn record(&self, history: &mut PgHistory, past: &mut PastIntervals) {
        let (epoch, mapping) = (self.map.epoch(), &self.mapping);
        let Some((last_map, last)) =
            self.last.as_ref().filter(|_| history.same_interval_since <= epoch)
        else {
            return;
        };
        if (&last.up, last.up_primary) != (&mapping.up, mapping.up_primary) {
            history.same_up_since = epoch;
        }
        if last.acting_primary != mapping.acting_primary {
            history.same_primary_since = epoch;
        }
        let first = std::mem::replace(&mut history.same_interval_since, epoch);
        let Some(pool) = last_map.pool(self.pg.pool).filter(|_| first < epoch) else { return };
        let copy = |(shard, osd): (usize, &Option<u32>)| {
            Some(PgShard {
                osd: (*osd)? as i32,
                shard: if pool.is_erasure_coded { shard as i8 } else { NO_SHARD },
            })
        };
        let acting: BTreeSet<_> = last.acting.iter().enumerate().filter_map(copy).collect();
        // A primary has its `up_thru` raised before it takes a write.
        let primary = last.acting_primary.and_then(|id| last_map.osd(id));
        let has_begun = primary.is_some_and(|it| (it.up_from..=it.up_thru).contains(&first))
            || (primary.is_some() && (first..epoch).contains(&history.last_epoch_clean));
        // Nothing is known of the epochs whose maps were skipped, so there may have been writes in them.
        let has_gap = last_map.epoch() + 1 < epoch && !acting.is_empty();
        let maybe_went_rw = has_gap || (has_begun && last_map.may_be_written(pool, &last.acting));
        past.push(PastInterval { first, last: epoch - 1, acting }, maybe_went_rw);
    }
}

impl OsdMap {
    /// Returns whether this acting set is enough for writes. It needs the pool's `min_size`, and a stretched pool needs
    /// its OSDs on enough sites.
    pub fn may_be_written(&self, pool: &Pool, acting: &[Option<u32>]) -> bool {
        let osds = || acting.iter().flatten();
        let spans_sites = pool.stretch.is_none_or(|stretch| {
            let sites: BTreeSet<_> =
                osds().map(|osd| self.ancestor_of(*osd, stretch.bucket_barrier, pool)).collect();
            sites.len() >= stretch.bucket_count as usize
                && (stretch.mandatory_member == i32::MAX
                    || sites.contains(&Some(stretch.mandatory_member)))
        });
        osds().count() >= pool.min_size.max(1).into() && spans_sites
    }
}

/// What one epoch does to a pool's intervals, apart from its placement. With that, it is Ceph's `is_new_interval`.
pub(crate) enum Restarts {
    AllPgs,
    /// The seeds of the PGs that split or merge, or that begin or cease to prepare a merge.
    Seeds(BTreeSet<u32>),
}

impl Restarts {
    pub(crate) fn between((old_map, old): (&OsdMap, &Pool), (map, new): (&OsdMap, &Pool)) -> Self {
        let settings = |map: &OsdMap, pool: &Pool| {
            let flags = map.flags() & (FLAG_SORTBITWISE | FLAG_RECOVERY_DELETES);
            (flags, pool.size, pool.min_size, pool.stretch, pool.has_ec_optimizations())
        };
        if settings(old_map, old) != settings(map, new) {
            return Self::AllPgs;
        }
        // Each PG between the two counts is affected, and so is the one that it splits from or merges into.
        let affected = |one: u32, other: u32| {
            let (fewer, more) = (one.min(other), one.max(other));
            (fewer..more).flat_map(move |seed| [seed, Pool::seed_among(seed, fewer)])
        };
        let pending = affected(old.pg_num_pending, new.pg_num_pending);
        Self::Seeds(affected(old.pg_num, new.pg_num).chain(pending).collect())
    }

    pub(crate) fn contains(&self, pg: PgId) -> bool {
        match self {
            Self::AllPgs => true,
            Self::Seeds(seeds) => seeds.contains(&pg.seed),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::Seeds(seeds) if seeds.is_empty())
    }
}
