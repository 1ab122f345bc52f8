//! Finds what each epoch does to the PGs that could be placed on this OSD. It takes their placement from the
//! [`PgTracker`], so CRUSH runs only for pools within the OSD's reach, and only when a map may have moved them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::event::PgEvent;
use crate::osd::pgs::{PgTracker, Turns};
use crate::rados::pg::{Interval, Restarts};
use crate::rados::{OsdMap, PgId, PgMapping, Pool};

#[derive(Default)]
pub(crate) struct Intervals {
    /// The OSDs of each PG in its present interval.
    mappings: BTreeMap<PgId, PgMapping>,
    /// The PGs that the embedder hears of.
    own: BTreeSet<PgId>,
}

/// What one epoch has done.
#[derive(Default)]
pub(crate) struct Changes {
    pub(super) events: Vec<PgEvent>,
    /// Every PG that has begun an interval, whether or not it is this OSD's.
    pub(super) restarted: Vec<PgId>,
}

/// The step from one map to the next.
struct Step<'a> {
    old: &'a Arc<OsdMap>,
    new: &'a Arc<OsdMap>,
    tracker: &'a PgTracker,
    changes: Changes,
}

impl Intervals {
    /// Begins at a stored map, which the tracker has taken in, with the PGs that the store has.
    pub(crate) fn resume(map: &OsdMap, tracker: &PgTracker, stored: &BTreeSet<PgId>) -> Self {
        let pgs = tracker.tracked_pools().filter_map(|id| map.pool(id)).flat_map(Pool::pgs);
        let mappings: BTreeMap<_, _> = pgs.map(|pg| (pg, tracker.mapping(pg).clone())).collect();
        let is_own = |(pg, mapping): &(&PgId, &PgMapping)| {
            stored.contains(pg) || mapping.has(tracker.osd().id)
        };
        Self { own: mappings.iter().filter(is_own).map(|(pg, _)| *pg).collect(), mappings }
    }

    /// Takes in that a primary has had a stray removed.
    pub(crate) fn forget(&mut self, pg: PgId, whoami: u32) {
        if !self.mappings.get(&pg).is_some_and(|mapping| mapping.has(whoami)) {
            self.own.remove(&pg);
        }
    }

    /// Takes in the map that follows `old`. The tracker must have done so.
    pub(crate) async fn advance(
        &mut self,
        old: &Arc<OsdMap>,
        new: &Arc<OsdMap>,
        tracker: &PgTracker,
    ) -> Changes {
        let mut step = Step { old, new, tracker, changes: Changes::default() };
        for pool in old.pools().iter().filter(|pool| new.pool(pool.id).is_none()) {
            let (_, own) = self.take_from(pool.id, 0);
            step.changes.events.extend(own.into_iter().map(PgEvent::Deleted));
        }
        for pool in tracker.tracked_pools().filter_map(|id| new.pool(id)) {
            self.advance_pool(pool, &mut step).await;
        }
        step.changes
    }

    async fn advance_pool(&mut self, pool: &Pool, step: &mut Step<'_>) {
        let is_known = self.mappings.range(from_seed(pool.id, 0)).next().is_some();
        let old_pool = step.old.pool(pool.id).filter(|_| is_known);
        let restarts = old_pool
            .map_or(Restarts::AllPgs, |it| Restarts::between((step.old, it), (step.new, pool)));
        if restarts.is_empty() && step.new.places_like(step.old, pool) {
            return;
        }
        self.merge(pool, step);
        // A PG that splits off begins with its parent's past, so the parents come first.
        let first_child = old_pool.map_or(pool.pg_num, |it| it.pg_num.min(pool.pg_num));
        let children = old_pool
            .into_iter()
            .flat_map(|old| (first_child..pool.pg_num).map(|seed| (seed, old.pg_of(seed))));
        let children: Vec<_> =
            children.map(|(seed, parent)| (PgId::new(pool.id, seed), parent)).collect();
        let inherited = children
            .iter()
            .filter_map(|(child, parent)| Some((*child, self.mappings.get(parent)?.clone())));
        self.mappings.extend(Vec::from_iter(inherited));
        let mut turns = Turns::new();
        for pg in pool.pgs() {
            if pg.seed == first_child {
                self.split(&children, step);
            }
            self.advance_pg(pg, restarts.contains(pg), step);
            turns.yield_if_due().await;
        }
    }

    /// Removes a pool's PGs from this seed on. Returns them all, and those that were the embedder's.
    fn take_from(&mut self, pool: i64, seed: u32) -> (Vec<PgId>, BTreeSet<PgId>) {
        let all = Vec::from_iter(self.mappings.range(from_seed(pool, seed)).map(|(pg, _)| *pg));
        all.iter().for_each(|pg| _ = self.mappings.remove(pg));
        let own = all.iter().filter_map(|pg| self.own.take(pg)).collect();
        (all, own)
    }

    fn merge(&mut self, pool: &Pool, step: &mut Step<'_>) {
        let (all_sources, own_sources) = self.take_from(pool.id, pool.pg_num);
        let mut by_target = BTreeMap::<_, Vec<_>>::new();
        for source in all_sources {
            by_target.entry(pool.pg_of(source.seed)).or_default().push(source);
        }
        for (target, sources) in by_target {
            if self.own.contains(&target) || sources.iter().any(|it| own_sources.contains(it)) {
                self.own.insert(target);
                step.changes.events.push(PgEvent::Merge { target, sources, map: step.new.clone() });
            }
        }
    }

    fn split(&mut self, children: &[(PgId, PgId)], step: &mut Step<'_>) {
        let mut by_parent = BTreeMap::<_, Vec<_>>::new();
        for (child, parent) in children.iter().filter(|(_, parent)| self.own.contains(parent)) {
            by_parent.entry(*parent).or_default().push(*child);
        }
        for (parent, children) in by_parent {
            self.own.extend(&children);
            step.changes.events.push(PgEvent::Split { parent, children, map: step.new.clone() });
        }
    }

    fn advance_pg(
        &mut self,
        pg: PgId,
        must_restart: bool,
        Step { old, new, tracker, changes }: &mut Step<'_>,
    ) {
        let (osd, mapping) = (tracker.osd(), tracker.mapping(pg));
        if !must_restart && self.mappings.get(&pg) == Some(mapping) {
            return;
        }
        let last = self.mappings.insert(pg, mapping.clone());
        // The interval of a PG that is seen for the first time may be older than this map, unless we have joined it.
        if last.is_some() || mapping.has(osd.id) {
            changes.restarted.push(pg);
        }
        let is_member = mapping.has(osd.id);
        if is_member || self.own.contains(&pg) {
            let has_left = !is_member && last.as_ref().is_some_and(|last| last.has(osd.id));
            let last = last.map(|last| (Arc::clone(old), last));
            changes.events.push(PgEvent::Interval(Interval {
                pg,
                map: Arc::clone(new),
                mapping: mapping.clone(),
                last,
            }));
            changes.events.extend(has_left.then_some(PgEvent::Left(pg)));
            self.own.insert(pg);
        }
    }
}

/// Returns a pool's PGs from this seed on.
fn from_seed(pool: i64, seed: u32) -> RangeInclusive<PgId> {
    PgId::new(pool, seed)..=PgId::new(pool, u32::MAX)
}
