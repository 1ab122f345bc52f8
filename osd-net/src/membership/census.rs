//! Has the store count its PGs, trim removed snapshots, and remove what the cluster has deleted.
//!
//! All of that may take long or touch a disk, so it has a thread of its own, `osd-pgs`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use osd_net_msgr::thread::{self, Name};

use super::store::{PgStore, StoreStatus};
use crate::Thread;
use crate::messages::osd_state::OsdIdentity;
use crate::messages::{OsdMap, PgId};
use crate::monitor::{Monitor, View};
use crate::pgs::News;

/// This is a fifth of the manager's default period, so its figures are hardly older for it.
const INTERVAL: Duration = Duration::from_secs(1);

/// A store that is slow to count rests this many times as long as it took, so that counting takes 1% of
/// a core. PGs that are new to it are counted at once.
const REST_FACTOR: u32 = 100;

/// At the start, the store is told of this many of the latest pool ids at most. A map cannot then keep the
/// thread busy with billions.
const MAX_POOL_IDS: i64 = 1 << 16;

/// Dropping this stops the thread, and waits for it.
pub(super) struct CensusThread {
    _stop: mpsc::Sender<()>,
    _thread: Thread,
}

struct Census {
    osd: OsdIdentity,
    monitor: Monitor,
    store: Arc<StoreStatus>,
    /// The map of the last round. There is none before the cluster has accepted this OSD.
    map: Option<Arc<OsdMap>>,
    /// The OSD's PGs, each with whether it had objects when it was last counted.
    pgs: BTreeMap<PgId, Option<bool>>,
    /// The epoch of the last count, and the time of the next.
    counted_at: u32,
    next_count: Instant,
}

impl CensusThread {
    pub(super) fn start(
        osd: OsdIdentity,
        monitor: Monitor,
        store: Arc<StoreStatus>,
    ) -> io::Result<Self> {
        let (pgs, next_count) = (BTreeMap::new(), Instant::now());
        let mut census = Census { osd, monitor, store, map: None, pgs, counted_at: 0, next_count };
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(Name::Single("osd-pgs"), "embedder", move || {
            while stopped.recv_timeout(INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                // A panic in the embedder's function must not end the rounds. The hook has printed it.
                let _ = catch_unwind(AssertUnwindSafe(|| census.round()));
            }
        })?;
        Ok(Self { _stop: stop, _thread: thread })
    }
}

impl Census {
    fn round(&mut self) {
        let view = self.monitor.subscribe().view();
        // A store must remove nothing on the word of a cluster that it may not belong to.
        let is_member = self.map.is_some() || self.osd.is_up_in(&view.map);
        let Some(service) = self.store.service().filter(|_| is_member) else { return };
        self.remove(&*service, &view);
        if self.osd.is_up_in(&view.map) {
            self.count(&*service, &view);
            self.trim_snapshots(&*service, &view);
        }
        self.map = Some(view.map.clone());
    }

    fn remove(&mut self, service: &dyn PgStore, View { map, pgs, .. }: &View) {
        // An embedder that peers knows when it may let go of a PG that has moved, and we do not.
        let knows_moves = self.osd.is_up_in(map) && !self.osd.has_own_peering;
        self.pgs.retain(|pg, _| match map.pool(pg.pool) {
            Some(pool) if pg.seed >= pool.pg_num => false,
            Some(_) if !knows_moves || pgs.by_id.contains_key(pg) => true,
            _ => {
                service.pg_removed(*pg);
                false
            }
        });
        let mut pools: BTreeSet<_> = std::mem::take(&mut self.store.written_after_removal.lock());
        let last_seen = self.map.as_ref().map_or(0, |old| old.pool_max + 1);
        pools.extend(last_seen.max(map.pool_max - MAX_POOL_IDS)..=map.pool_max);
        pools.extend(self.map.iter().flat_map(|old| old.pools()).map(|pool| pool.id));
        pools.retain(|id| map.pool(*id).is_none());
        pools.into_iter().for_each(|pool| service.pool_removed(pool));
    }

    fn count(&mut self, service: &dyn PgStore, View { map, pgs, .. }: &View) {
        let started = Instant::now();
        if started < self.next_count && pgs.by_id.keys().all(|pg| self.pgs.contains_key(pg)) {
            return;
        }
        let mut counts = Vec::new();
        for (pg, pool) in pgs.by_id.keys().filter_map(|pg| Some((*pg, map.pool(pg.pool)?))) {
            let usage = service.usage(pool.objects_of(pg.seed));
            self.store.pg_reports.lock().entry(pg).or_default().usage = usage;
            let has_objects = usage.map(|usage| usage.objects > 0);
            let before = self.pgs.insert(pg, has_objects).flatten();
            // The tracker drops a count from before the PG last changed, so that one is repeated.
            let has_changed = self.counted_at < pgs.by_id[&pg].resend_epoch;
            counts.extend(
                has_objects.filter(|it| has_changed || before != Some(*it)).map(|it| (pg, it)),
            );
        }
        if !counts.is_empty() {
            self.monitor.tell_tracker(News::Counted(map.epoch(), counts));
        }
        (self.counted_at, self.next_count) =
            (map.epoch(), started + started.elapsed() * REST_FACTOR);
    }

    fn trim_snapshots(&self, service: &dyn PgStore, View { map, pgs, .. }: &View) {
        for pg in pgs.by_id.keys() {
            let (Some(pool), Some(removed)) = (map.pool(pg.pool), map.removed_snaps(pg.pool))
            else {
                continue;
            };
            let purged =
                self.store.pg_reports.lock().get(pg).and_then(|it| it.purged_snaps.clone());
            if purged.as_ref() != Some(removed)
                && service
                    .trim_snapshots(pool.objects_of(pg.seed), &Vec::from_iter(removed.ranges()))
            {
                self.store.pg_reports.lock().entry(*pg).or_default().purged_snaps =
                    Some(removed.clone());
            }
        }
    }
}
