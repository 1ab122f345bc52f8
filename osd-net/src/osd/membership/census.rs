//! Has the store count its PGs, trim removed snapshots, and remove what the cluster has deleted.
//!
//! All of that may take long or touch a disk, so it has a thread of its own, `osd-pgs`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::member::Member;
use crate::osd::pgs::{News, View};
use crate::osd::requests::Service;
use crate::rados::{OsdMap, PgId};

/// This is a fifth of the manager's default period, so its figures are hardly older for it.
const INTERVAL: Duration = Duration::from_secs(1);

/// A store that is slow to count rests this many times as long as it took, so that counting takes 1% of
/// a core. PGs that are new to it are counted at once.
const REST_FACTOR: u32 = 100;

/// At the start, the store is told of this many of the latest pool ids at most. A map cannot then keep the
/// thread busy with billions.
const MAX_POOL_IDS: i64 = 1 << 16;

struct Census {
    member: Arc<Member>,
    /// The map of the last round. There is none before the cluster has accepted this OSD.
    map: Option<Arc<OsdMap>>,
    /// The OSD's PGs, each with whether it had objects when it was last counted.
    pgs: BTreeMap<PgId, Option<bool>>,
    /// The epoch of the last count, and the time of the next.
    counted_at: u32,
    next_count: Instant,
}

/// Runs until it is aborted. It blocks its thread while the store works.
pub(super) async fn run(member: Arc<Member>, service: Arc<dyn Service>) {
    let (health, pgs, next_count) = (member.osd.0.health.clone(), BTreeMap::new(), Instant::now());
    let mut census = Census { member, map: None, pgs, counted_at: 0, next_count };
    loop {
        sleep(INTERVAL).await;
        health.guard("a method of Service for PGs and pools", || census.round(&*service));
    }
}

impl Census {
    fn round(&mut self, service: &dyn Service) {
        let view = self.member.view();
        let is_up = self.member.identity.is_up_in(&view.map);
        // A store must remove nothing on the word of a cluster that has never accepted this OSD.
        if self.map.is_none() && !is_up {
            return;
        }
        self.remove(service, &view);
        if is_up {
            self.count(service, &view);
            self.trim_snapshots(service, &view);
        }
        self.map = Some(view.map.clone());
    }

    fn remove(&mut self, service: &dyn Service, View { map, pgs, .. }: &View) {
        // With its own peering, only the embedder knows when the PG's new OSDs have its objects. So it is
        // told only of PGs whose pool is deleted.
        let knows_moves =
            self.member.identity.is_up_in(map) && !self.member.identity.has_own_peering;
        self.pgs.retain(|pg, _| match map.pool(pg.pool) {
            Some(pool) if pg.seed >= pool.pg_num => false,
            Some(_) if !knows_moves || pgs.by_id.contains_key(pg) => true,
            _ => {
                service.pg_removed(*pg);
                false
            }
        });
        let mut pools: BTreeSet<_> =
            std::mem::take(&mut self.member.osd.0.store.written_after_removal.lock());
        let last_seen = self.map.as_ref().map_or(0, |old| old.pool_max + 1);
        pools.extend(last_seen.max(map.pool_max - MAX_POOL_IDS)..=map.pool_max);
        pools.extend(self.map.iter().flat_map(|old| old.pools()).map(|pool| pool.id));
        pools.retain(|id| map.pool(*id).is_none());
        pools.into_iter().for_each(|pool| service.pool_removed(pool));
    }

    fn count(&mut self, service: &dyn Service, View { map, pgs, .. }: &View) {
        let started = Instant::now();
        if started < self.next_count && pgs.by_id.keys().all(|pg| self.pgs.contains_key(pg)) {
            return;
        }
        let mut counts = Vec::new();
        for (pg, pool) in pgs.by_id.keys().filter_map(|pg| Some((*pg, map.pool(pg.pool)?))) {
            let usage = service.usage(pool.objects_of(pg.seed));
            self.member.osd.0.store.report(pg, |report| report.usage = usage);
            let has_objects = usage.map(|usage| usage.objects > 0);
            let before = self.pgs.insert(pg, has_objects).flatten();
            // The tracker drops a count from before the PG last changed, so that one is repeated.
            let has_changed = self.counted_at < pgs.by_id[&pg].resend_epoch;
            counts.extend(
                has_objects.filter(|it| has_changed || before != Some(*it)).map(|it| (pg, it)),
            );
        }
        if !counts.is_empty() {
            self.member.pg_inputs.tell(News::Counted(map.epoch(), counts));
        }
        (self.counted_at, self.next_count) =
            (map.epoch(), started + started.elapsed() * REST_FACTOR);
    }

    fn trim_snapshots(&self, service: &dyn Service, View { map, pgs, .. }: &View) {
        for pg in pgs.by_id.keys() {
            let (Some(pool), Some(removed)) = (map.pool(pg.pool), map.removed_snaps(pg.pool))
            else {
                continue;
            };
            let purged = self
                .member
                .osd
                .0
                .store
                .pg_reports
                .lock()
                .get(pg)
                .and_then(|it| it.purged_snaps.clone());
            if purged.as_ref() != Some(removed)
                && service
                    .trim_snapshots(pool.objects_of(pg.seed), &Vec::from_iter(removed.ranges()))
            {
                self.member.osd.0.store.report(*pg, |it| it.purged_snaps = Some(removed.clone()));
            }
        }
    }
}
