//! Makes the statistics of one PG for the manager, out of what the map shows and what the embedder has said.

use std::time::SystemTime;

use crate::osd::pgs::OwnPg;
use crate::osd::store::PgReport;
use crate::rados::codec::UTime;
use crate::rados::pg::{PgStat, PgState};
use crate::rados::{OsdMap, Pool};

/// A PG, as the OSD `whoami` has it at one time.
pub(super) struct Place<'a> {
    pub(super) whoami: u32,
    pub(super) map: &'a OsdMap,
    pub(super) pool: &'a Pool,
    pub(super) pg: &'a OwnPg,
    /// The epoch and the time since which the PG has been as it is.
    pub(super) since: (u32, SystemTime),
    pub(super) now: SystemTime,
}

impl Place<'_> {
    /// Returns `None` if the PG is not this OSD's to report.
    pub(super) fn stat(&self, report: &PgReport) -> Option<PgStat> {
        let OwnPg { role, mapping, .. } = self.pg;
        let remapped =
            if mapping.up == mapping.acting { PgState::default() } else { PgState::REMAPPED };
        let of_embedder = report.state.filter(|_| mapping.acting_primary == Some(self.whoami));
        let mut stat = match (role.state(), &report.whole) {
            (Some(state), _) => self.inferred(state | remapped, report),
            (None, Some(whole)) => of_embedder.map(|_| PgStat::clone(whole))?,
            (None, None) => self.inferred(of_embedder?.0, report),
        };
        stat.set_mapping(mapping);
        Some(PgStat {
            reported_epoch: self.map.epoch(),
            last_fresh: UTime(self.now),
            last_unstale: UTime(self.now),
            ..stat
        })
    }

    /// Returns the statistics of a PG that has no log, so that each of its versions is zero.
    fn inferred(&self, state: PgState, report: &PgReport) -> PgStat {
        let (since_epoch, since) = (self.since.0, UTime(self.since.1));
        // The manager calls a PG stuck if it has not been active, or clean, for too long.
        let (last_clean, last_epoch_clean) = if state.contains(PgState::CLEAN) {
            (UTime(self.now), self.map.epoch())
        } else {
            (since, 0)
        };
        let scrubbed = UTime(report.scrubbed.unwrap_or(self.pool.created));
        // Purged snapshots are reported only while they match the map's. If a PG reports one that the monitors have
        // already pruned, they stop pruning for its whole pool.
        let purged = report
            .purged_snaps
            .as_ref()
            .filter(|it| Some(*it) == self.map.removed_snaps(self.pool.id));
        let complete = report.complete_copies.clone().unwrap_or(vec![self.whoami]);
        let mut stat = PgStat {
            state,
            created: since_epoch,
            mapping_epoch: since_epoch,
            last_epoch_clean,
            last_change: since,
            last_became_active: since,
            last_became_peered: since,
            last_active: last_clean,
            last_peered: last_clean,
            last_clean,
            last_undegraded: last_clean,
            last_fullsized: last_clean,
            last_scrub_stamp: scrubbed,
            last_deep_scrub_stamp: scrubbed,
            last_clean_scrub_stamp: scrubbed,
            stats_invalid: report.usage.is_none(),
            purged_snaps: purged.map(|it| (**it).clone()).unwrap_or_default(),
            // In an erasure-coded pool each should have its shard, but the manager ignores that.
            avail_no_missing: complete
                .into_iter()
                .filter(|_| state.contains(PgState::DEGRADED))
                .map(Into::into)
                .collect(),
            ..PgStat::default()
        };
        let (sum, usage) = (&mut stat.stats.sum, report.usage.unwrap_or_default());
        let copies = usage.objects.saturating_mul(self.pg.mapping.acting.len() as u64);
        [sum.num_bytes, sum.num_objects, sum.num_object_copies] =
            [usage.bytes, usage.objects, copies].map(|count| count.try_into().unwrap_or(i64::MAX));
        stat
    }
}
