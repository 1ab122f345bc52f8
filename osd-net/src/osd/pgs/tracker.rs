//! Follows the OSD maps, to keep the [`History`] of each PG that could be placed on this OSD.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use osd_net_msgr::log_limited;
use tokio::time::Instant;

use super::history::History;
use super::support::Support;
use crate::rados::osd_state::{OsdIdentity, StoreKind};
use crate::rados::{OsdMap, PgId, PgMapping, Pool};

/// Placing PGs yields after this long, since it shares a worker with connections. A count of PGs would
/// not do, because a rule's tries decide how long each takes.
const TURN: Duration = Duration::from_micros(200);

pub(crate) struct PgTracker {
    pub(super) osd: OsdIdentity,
    pub(super) support: Support,
    /// The PGs of each pool that could ever be placed on this OSD. No other pool costs any work.
    pub(super) pools: BTreeMap<i64, BTreeMap<PgId, History>>,
    /// Whether other OSDs peer, each with the `up_from` of the process for which that is known.
    pub(super) peering_osds: BTreeMap<u32, (u32, bool)>,
}

/// What the tracker is told besides the maps.
pub(crate) enum News {
    /// The monitors have had these PGs created, each at an epoch.
    Created(Vec<(PgId, u32)>),
    /// At the given epoch, the store was counted, and each of these PGs had objects or had none.
    Counted(u32, Vec<(PgId, bool)>),
    /// Whether another OSD peers, as a stock one does. That holds for the process which booted at `up_from`.
    Peers { osd: u32, up_from: u32, peers: bool },
}

impl PgTracker {
    pub(crate) fn new(osd: OsdIdentity, support: Support) -> Self {
        Self { osd, support, pools: BTreeMap::new(), peering_osds: BTreeMap::new() }
    }

    pub(crate) fn osd(&self) -> &OsdIdentity {
        &self.osd
    }

    /// Returns the ids of the pools that could be placed on this OSD.
    pub(crate) fn tracked_pools(&self) -> impl Iterator<Item = i64> {
        self.pools.keys().copied()
    }

    /// Returns a PG's OSDs in the last map. It has none if its pool is not tracked, or if it cannot be placed.
    pub(crate) fn mapping(&self, pg: PgId) -> &PgMapping {
        static NONE: PgMapping = PgMapping {
            up: Vec::new(),
            up_primary: None,
            acting: Vec::new(),
            acting_primary: None,
        };
        self.pools.get(&pg.pool).and_then(|pgs| pgs.get(&pg)?.mapping.as_ref()).unwrap_or(&NONE)
    }

    /// Takes in a stored map as the first. The pools of the stored PGs are tracked, wherever they are placed now.
    pub(crate) async fn resume(&mut self, map: &OsdMap, stored: &BTreeSet<PgId>) {
        self.pools.extend(stored.iter().map(|pg| (pg.pool, BTreeMap::new())));
        self.advance(&OsdMap::default(), map).await;
    }

    /// Takes in the map that follows `old`.
    pub(crate) async fn advance(&mut self, old: &OsdMap, new: &OsdMap) {
        debug_assert!(new.epoch() > old.epoch());
        let osd = &self.osd;
        self.pools.retain(|id, _| new.pool(*id).is_some());
        for gone in stores_gone(old, new) {
            let histories = self.pools.values_mut().flat_map(BTreeMap::values_mut);
            histories.for_each(|history| history.lose_store_of(gone, gone == osd.id, new.epoch()));
        }
        for pool in new.pools() {
            let is_tracked = self.pools.contains_key(&pool.id);
            let needs_placing = if is_tracked {
                !new.places_like(old, pool)
            } else {
                new.candidates(pool).contains(&osd.id)
            };
            if !needs_placing {
                continue;
            }
            let pgs = self.pools.entry(pool.id).or_default();
            if let Some(old_pool) = old.pool(pool.id) {
                let mut unknown = old.candidates(old_pool);
                unknown.remove(&osd.id);
                if !is_tracked {
                    // The pool has only now come within this OSD's reach, so its histories begin with the old
                    // map. A PG whose OSDs were all down there may lie on any OSD that its pool could use.
                    place(pgs, (old, old_pool), osd, &unknown).await;
                }
                // If the monitors have trimmed some epochs, a PG may have been on any OSD of its pool in them.
                // If the pool is new to us, a PG may have been on any of its OSDs that is down now.
                let has_skipped = new.epoch() - old.epoch() > 1;
                unknown.retain(|osd| has_skipped || (!is_tracked && !old.is_up(*osd)));
                for history in pgs.values_mut() {
                    history.add_holders(unknown.iter().copied(), old.epoch());
                }
                split_and_merge(pgs, (old_pool, pool), new.epoch());
            }
            place(pgs, (new, pool), osd, &BTreeSet::new()).await;
        }
    }

    fn history_mut(&mut self, pg: PgId) -> Option<&mut History> {
        self.pools.get_mut(&pg.pool)?.get_mut(&pg)
    }

    /// Takes in what another OSD says about its copy. The last map must be as new as the sender's.
    pub(crate) fn handle_notify(&mut self, osd: u32, pg: PgId, epoch: u32, is_empty: bool) {
        self.history_mut(pg).into_iter().for_each(|it| it.handle_notify(osd, epoch, is_empty));
    }

    /// Takes in news. `map` must be the last one that was taken in.
    pub(crate) fn handle_news(&mut self, news: News, map: &OsdMap) {
        match news {
            News::Created(pgs) => {
                for (pg, epoch) in pgs {
                    self.history_mut(pg).into_iter().for_each(|it| it.handle_create(epoch, map));
                }
            }
            News::Counted(epoch, pgs) => {
                for (pg, has_objects) in pgs {
                    let history = self.history_mut(pg).filter(|it| it.resend_epoch <= epoch);
                    history.into_iter().for_each(|it| it.handle_count(has_objects));
                }
            }
            News::Peers { osd, up_from, peers } => {
                self.peering_osds.insert(osd, (up_from, peers));
            }
        }
    }

    /// Returns whether this OSD may tell a PG's primary that it has no copy. If it might have one, saying
    /// that would lose its objects.
    pub(crate) fn has_no_copy(&self, pg: PgId) -> bool {
        let history = self.pools.get(&pg.pool).and_then(|pgs| pgs.get(&pg));
        history.is_none_or(|it| {
            !it.is_acting(self.osd.id) && (it.is_empty_here() || self.osd.store == StoreKind::Null)
        })
    }
}

/// Returns the OSDs that have been removed, destroyed or declared lost between two maps.
fn stores_gone(old: &OsdMap, new: &OsdMap) -> Vec<u32> {
    let gone = old.osds().filter(|(id, was)| {
        !was.is_destroyed()
            && new.osd(*id).is_none_or(|now| {
                now.is_destroyed() || now.lost_at > was.lost_at || now.uuid != was.uuid
            })
    });
    gone.map(|(id, _)| id).collect()
}

/// Makes a long loop yield to the connections on its worker, once in each [`TURN`].
pub(crate) struct Turns(Instant);

impl Turns {
    pub(crate) fn new() -> Self {
        Self(Instant::now())
    }

    pub(crate) async fn yield_if_due(&mut self) {
        if self.0.elapsed() >= TURN {
            tokio::task::yield_now().await;
            *self = Self::new();
        }
    }
}

/// Places each PG of the pool, and adds that to its history. A PG without any OSD may lie on `if_none`.
async fn place(
    pgs: &mut BTreeMap<PgId, History>,
    (map, pool): (&OsdMap, &Pool),
    osd: &OsdIdentity,
    if_none: &BTreeSet<u32>,
) {
    let (mut candidates, mut turns) = (None, Turns::new());
    for (pg, mapping) in map.pg_mappings(pool) {
        let history = pgs.entry(pg).or_default();
        let unknown = match &mapping {
            Ok(mapping) => mapping.members().next().is_none().then_some(if_none),
            Err(error) => {
                log_limited!(WARN, "{error}");
                Some(&*candidates.get_or_insert_with(|| map.candidates(pool)))
            }
        };
        let others = unknown.into_iter().flatten().copied().filter(|it| *it != osd.id);
        history.add_holders(others, map.epoch());
        history.place(mapping.ok(), (map, pool), osd);
        // An OSD that has never booted holds no objects. Those of one that is destroyed or purged have been
        // recorded as lost by `lose_store_of`.
        history.holders.retain(|id, _| {
            map.osd(*id).is_some_and(|info| !info.is_destroyed() && info.up_from > 0)
        });
        turns.yield_if_due().await;
    }
    // Many small pools must not add up to one long turn.
    tokio::task::yield_now().await;
}

/// A PG that splits off inherits its parent's history, and one that merges leaves it to its target.
fn split_and_merge(pgs: &mut BTreeMap<PgId, History>, (old, new): (&Pool, &Pool), epoch: u32) {
    for child in new.pgs().skip(old.pg_num as usize) {
        let parent = pgs.entry(old.pg_of(child.seed)).or_default();
        parent.resend_epoch = epoch;
        let history = parent.clone();
        pgs.insert(child, history);
    }
    for (source, history) in pgs.split_off(&PgId::new(new.id, new.pg_num)) {
        let target = pgs.entry(new.pg_of(source.seed)).or_default();
        target.resend_epoch = epoch;
        target.merge(history);
    }
}
