//! Follows the OSD maps, to know which other OSDs may have the objects of a placement group.
//!
//! The monitors keep every map since each PG was last clean, so those maps show every such OSD.
//! Ceph calls the same knowledge a PG's *past intervals*. An OSD stops counting when it is removed
//! or destroyed, or when it says that its copy is empty.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use osd_net_msgr::log_limited;

use super::own::{OwnPg, OwnPgs, PgRole};
use crate::messages::osd_state::OsdIdentity;
use crate::messages::{OsdMap, PgId, PgMapping, PgNotify, Pool};

/// The tracker yields after placing PGs for this long, since it shares a worker with connections. A
/// count of PGs would not do, because a rule's tries decide how long each takes.
const TURN: Duration = Duration::from_micros(200);

/// This many notifications are kept. It is far more than the PGs of one OSD give.
const MAX_NOTIFIES: usize = 1 << 16;

pub(crate) struct PgTracker {
    whoami: u32,
    is_store_new: bool,
    has_own_peering: bool,
    /// The PGs of each pool that could ever be placed on this OSD. No other pool costs any work.
    pools: BTreeMap<i64, BTreeMap<PgId, History>>,
    /// The latest word of each other OSD about its copy of a PG.
    notifies: BTreeMap<(PgId, u32), PgNotify>,
}

#[derive(Clone, Default)]
struct History {
    /// The OSDs that have been members, each with the last epoch that was seen to make it one.
    members: BTreeMap<u32, u32>,
    /// The PG's present OSDs, if this OSD is one of them.
    own_mapping: Option<PgMapping>,
    /// This is [`OwnPg::resend_epoch`].
    resend_epoch: u32,
    /// Whether our own store may have objects of the PG. PGs that have split share the flag.
    is_written: Arc<AtomicBool>,
}

impl History {
    fn has_primary(&self, osd: u32) -> bool {
        self.own_mapping.as_ref().is_some_and(|mapping| mapping.acting_primary == Some(osd))
    }
}

impl PgTracker {
    pub(crate) fn new(osd: &OsdIdentity) -> Self {
        let OsdIdentity { id: whoami, is_store_new, has_own_peering, .. } = *osd;
        Self {
            whoami,
            is_store_new,
            has_own_peering,
            pools: BTreeMap::new(),
            notifies: BTreeMap::new(),
        }
    }

    /// Takes in the map that follows `old`.
    pub(crate) async fn advance(&mut self, old: &OsdMap, new: &OsdMap) {
        let whoami = self.whoami;
        self.pools.retain(|id, _| new.pool(*id).is_some());
        self.notifies.retain(|(pg, osd), it| {
            it.epoch > new.epoch() || (new.pool(pg.pool).is_some() && may_hold_data(new, *osd))
        });
        for pool in new.pools() {
            let is_tracked = self.pools.contains_key(&pool.id);
            let needs_placing = if is_tracked {
                !new.places_like(old, pool)
            } else {
                new.candidates(pool).contains(&whoami)
            };
            if !needs_placing {
                continue;
            }
            let pgs = self.pools.entry(pool.id).or_default();
            if let Some(old_pool) = old.pool(pool.id) {
                let mut unknown = old.candidates(old_pool);
                if !is_tracked {
                    // A PG whose OSDs were all down may lie on any OSD that its pool could use.
                    record_members(pgs, old, old_pool, whoami, &unknown).await;
                }
                // Where epochs were skipped, any of those OSDs may have got a PG. Before the pool was
                // tracked, one that is down may have had it last.
                let has_skipped = new.epoch() - old.epoch() > 1;
                unknown.retain(|osd| has_skipped || (!is_tracked && !old.is_up(*osd)));
                for history in pgs.values_mut() {
                    history.members.extend(unknown.iter().map(|osd| (*osd, old.epoch())));
                }
                split_and_merge(pgs, (old_pool, pool), new.epoch());
            }
            record_members(pgs, new, pool, whoami, &BTreeSet::new()).await;
            // Only the writes to a new store have all been seen.
            for history in pgs.values().filter(|it| !self.is_store_new && it.own_mapping.is_some())
            {
                history.is_written.store(true, Ordering::SeqCst);
            }
        }
    }

    pub(crate) fn handle_notify(&mut self, osd: u32, notify: PgNotify) {
        if self.notifies.len() < MAX_NOTIFIES {
            self.notifies.insert((notify.pg, osd), notify);
        }
    }

    /// Returns whether this OSD may have objects of the PG, or is one of its members.
    pub(crate) fn has_part_in(&self, pg: PgId) -> bool {
        let history = self.pools.get(&pg.pool).and_then(|pgs| pgs.get(&pg));
        history.is_some_and(|it| it.own_mapping.is_some() || it.is_written.load(Ordering::SeqCst))
    }

    /// Returns this OSD's PGs in `map`, which must be the last one that was taken in.
    pub(crate) fn own_pgs(&self, map: &OsdMap) -> OwnPgs {
        let own = self.pools.values().flatten().filter_map(|(pg, history)| {
            let (mapping, pool) = (history.own_mapping.clone()?, map.pool(pg.pool)?);
            let other_member = mapping.members().find(|osd| *osd != self.whoami);
            let role = match other_member.or_else(|| self.other_holder(*pg, history)) {
                _ if self.has_own_peering => PgRole::Peered,
                _ if mapping.acting_primary != Some(self.whoami) => PgRole::Replica,
                Some(osd) => PgRole::SharedWith(osd),
                None if pool.size > 1 || pool.is_erasure_coded => PgRole::Undersized,
                None => PgRole::Sole,
            };
            Some((
                *pg,
                OwnPg {
                    role,
                    mapping,
                    resend_epoch: history.resend_epoch,
                    is_written: history.is_written.clone(),
                },
            ))
        });
        OwnPgs::new(own.collect())
    }

    /// Returns another OSD that may have objects of this PG.
    fn other_holder(&self, pg: PgId, history: &History) -> Option<u32> {
        let is_empty_since = |osd, epoch| {
            self.notifies.get(&(pg, osd)).is_some_and(|it| it.is_empty && it.epoch > epoch)
        };
        let former = history.members.iter().filter(|(osd, epoch)| !is_empty_since(**osd, **epoch));
        let strays = self.notifies.range((pg, 0)..=(pg, u32::MAX)).filter(|(_, it)| !it.is_empty);
        former
            .map(|(osd, _)| *osd)
            .chain(strays.map(|((_, osd), _)| *osd))
            .find(|osd| *osd != self.whoami)
    }
}

fn may_hold_data(map: &OsdMap, osd: u32) -> bool {
    map.osd(osd).is_some_and(|info| !info.is_destroyed())
}

/// Places each PG of the pool, and adds its members to its history. A PG without any gets `if_none`.
async fn record_members(
    pgs: &mut BTreeMap<PgId, History>,
    map: &OsdMap,
    pool: &Pool,
    whoami: u32,
    if_none: &BTreeSet<u32>,
) {
    let (mut candidates, mut turn_start) = (None, Instant::now());
    for (pg, mapping) in map.pg_mappings(pool) {
        let members = match &mapping {
            Ok(mapping) if mapping.members().next().is_none() => if_none,
            Ok(mapping) => &mapping.members().collect(),
            Err(error) => {
                log_limited!(WARN, "{error}");
                &*candidates.get_or_insert_with(|| map.candidates(pool))
            }
        };
        let history = pgs.entry(pg).or_default();
        history.members.extend(members.iter().map(|osd| (*osd, map.epoch())));
        history.members.retain(|osd, _| may_hold_data(map, *osd));
        let was_primary = history.has_primary(whoami);
        history.own_mapping =
            mapping.ok().filter(|mapping| mapping.members().any(|osd| osd == whoami));
        if !was_primary && history.has_primary(whoami) {
            history.resend_epoch = map.epoch();
        }
        if turn_start.elapsed() >= TURN {
            tokio::task::yield_now().await;
            turn_start = Instant::now();
        }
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
        target.is_written.fetch_or(history.is_written.load(Ordering::SeqCst), Ordering::SeqCst);
        for (osd, epoch) in history.members {
            target.members.entry(osd).and_modify(|last| *last = epoch.max(*last)).or_insert(epoch);
        }
    }
}
