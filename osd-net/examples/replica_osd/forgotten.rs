//! The intervals in which an earlier process of this OSD may have acknowledged writes, which have gone with its memory.
//!
//! A primary takes any one member's answer for all that happened in an interval. If this OSD said that it has no copy while
//! the other members are down, the PG would go on without those writes.

use std::collections::BTreeMap;

use osd_net::cluster::{OsdMap, PgId};
use osd_net::pg::Interval;

/// Each PG's intervals, as the last epoch and the other acting OSDs.
#[derive(Default)]
pub(crate) struct Forgotten(BTreeMap<PgId, Vec<(u32, Vec<u32>)>>);

impl Forgotten {
    /// Notes the interval that has ended, which must be from before this process was up.
    pub(crate) fn record(&mut self, Interval { pg, map, last, .. }: &Interval, whoami: u32) {
        if let Some((last_map, last)) = last
            && last.acting.contains(&Some(whoami))
            && last_map.pool(pg.pool).is_some_and(|it| last_map.may_be_written(it, &last.acting))
        {
            let others = last.acting.iter().flatten().copied().filter(|osd| *osd != whoami);
            self.0.entry(*pg).or_default().push((map.epoch() - 1, others.collect()));
        }
    }

    pub(crate) fn split(&mut self, parent: PgId, child: PgId) {
        self.0.extend(self.0.get(&parent).map(|intervals| (child, intervals.clone())));
    }

    /// Returns whether a primary that knows the PG up to `started` must wait for another member, or for `ceph osd lost`.
    pub(crate) fn hides_writes(&self, pg: PgId, started: u32, map: &OsdMap) -> bool {
        self.0.get(&pg).into_iter().flatten().any(|(last, others)| {
            let may_return = |osd: &u32| map.osd(*osd).is_some_and(|it| it.lost_at < it.up_from);
            *last >= started
                && !others.iter().any(|osd| map.is_up(*osd))
                && others.iter().any(may_return)
        })
    }
}
