//! Finds what each epoch does to the PGs that could be placed on this OSD. It takes their placement from the
//! [`PgTracker`], so CRUSH runs only for pools within the OSD's reach, and only when a map may have moved them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::event::PgEvent;
use crate::osd::pgs::{PgTracker, Turns};
use crate::rados::osd_state::StoreKind;
use crate::rados::pg::{Interval, Restarts};
use crate::rados::{OsdMap, PgId, PgMapping, Pool};

#[derive(Default)]
pub(crate) struct Intervals {
    /// The OSDs of each PG in its present interval.
    mappings: BTreeMap<PgId, PgMapping>,
    /// The PGs that the embedder hears of, each with the epoch of the latest interval that it was told of.
    own: BTreeMap<PgId, u32>,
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
        Self { own: mappings.iter().filter(is_own).map(|(pg, _)| (*pg, 0)).collect(), mappings }
    }

    /// Takes in that a primary has had a stray removed at `epoch`.
    pub(crate) fn forget(&mut self, pg: PgId, epoch: u32, whoami: u32) {
        let is_member = self.mappings.get(&pg).is_some_and(|mapping| mapping.has(whoami));
        if !is_member && self.own.get(&pg).is_some_and(|since| *since <= epoch) {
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
            take_from(&mut self.mappings, pool.id, 0);
            step.changes
                .events
                .extend(take_from(&mut self.own, pool.id, 0).into_keys().map(PgEvent::Deleted));
        }
        for pool in tracker.tracked_pools().filter_map(|id| new.pool(id)) {
            self.advance_pool(pool, &mut step).await;
        }
        step.changes
    }

    async fn advance_pool(&mut self, pool: &Pool, step: &mut Step<'_>) {
        let is_known = self
            .mappings
            .range(PgId::new(pool.id, 0)..=PgId::new(pool.id, u32::MAX))
            .next()
            .is_some();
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

    fn merge(&mut self, pool: &Pool, step: &mut Step<'_>) {
        let own_sources = take_from(&mut self.own, pool.id, pool.pg_num);
        let mut by_target = BTreeMap::<_, Vec<_>>::new();
        for source in take_from(&mut self.mappings, pool.id, pool.pg_num).into_keys() {
            by_target.entry(pool.pg_of(source.seed)).or_default().push(source);
        }
        for (target, sources) in by_target {
            if self.own.contains_key(&target)
                || sources.iter().any(|it| own_sources.contains_key(it))
            {
                self.own.insert(target, step.new.epoch());
                step.changes.events.push(PgEvent::Merge { target, sources, map: step.new.clone() });
            }
        }
    }

    fn split(&mut self, children: &[(PgId, PgId)], step: &mut Step<'_>) {
        let mut by_parent = BTreeMap::<_, Vec<_>>::new();
        for (child, parent) in children.iter().filter(|(_, parent)| self.own.contains_key(parent)) {
            by_parent.entry(*parent).or_default().push(*child);
        }
        for (parent, children) in by_parent {
            self.own.extend(children.iter().map(|child| (*child, step.new.epoch())));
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
        // A new store has nothing of the PGs that the OSD's earlier processes had.
        let is_member = mapping.has(osd.id) && (osd.store != StoreKind::New || osd.is_up_in(new));
        if is_member || self.own.contains_key(&pg) {
            let has_left = !is_member && last.as_ref().is_some_and(|last| last.has(osd.id));
            let last = last.map(|last| (Arc::clone(old), last));
            changes.events.push(PgEvent::Interval(Interval {
                pg,
                map: Arc::clone(new),
                mapping: mapping.clone(),
                last,
            }));
            changes.events.extend(has_left.then_some(PgEvent::Left(pg)));
            self.own.insert(pg, new.epoch());
        }
    }
}

/// Removes and returns the entries of a pool's PGs from this seed on.
fn take_from<T>(table: &mut BTreeMap<PgId, T>, pool: i64, seed: u32) -> BTreeMap<PgId, T> {
    let pgs: Vec<_> =
        table.range(PgId::new(pool, seed)..=PgId::new(pool, u32::MAX)).map(|(pg, _)| *pg).collect();
    pgs.iter().filter_map(|pg| table.remove_entry(pg)).collect()
}
