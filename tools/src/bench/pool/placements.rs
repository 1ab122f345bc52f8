//! [`Placements`], which says which OSDs an operation waits for.

use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::RandomState;
use osd_net::cluster::{Monitor, OsdMap, PgId, Pool};
use parking_lot::Mutex;

use crate::bench::load::Object;
use crate::bench::stats::{ByKind, Placement};

pub(in crate::bench) struct Placements {
    monitor: Monitor,
    pool: i64,
    known: Mutex<Known>,
}

/// The PGs that have been placed at one epoch.
#[derive(Default)]
struct Known {
    epoch: u32,
    pgs: HashMap<PgId, Option<Arc<Placement>>, RandomState>,
}

impl Placements {
    pub(super) fn new(monitor: &Monitor, pool: i64) -> Self {
        Self { monitor: monitor.clone(), pool, known: Mutex::default() }
    }

    /// Returns `None` while the object's PG has no primary.
    pub(in crate::bench) fn of(&self, object: &Object) -> Option<Arc<Placement>> {
        self.of_hash(object.hash)
    }

    pub(super) fn primary_of(&self, hash: u32) -> Option<u32> {
        Some(self.of_hash(hash)?.primary)
    }

    pub(super) fn of_hash(&self, hash: u32) -> Option<Arc<Placement>> {
        let (map, known) = (self.monitor.osd_map(), &mut *self.known.lock());
        if std::mem::replace(&mut known.epoch, map.epoch()) != map.epoch() {
            known.pgs.clear();
        }
        let base = map.pool(self.pool)?;
        let pool = base.write_tier.and_then(|tier| map.pool(tier)).unwrap_or(base);
        let pg = pool.pg_of(hash);
        known.pgs.entry(pg).or_insert_with(|| place(&map, pool, pg).map(Arc::new)).clone()
    }
}

fn place(map: &OsdMap, pool: &Pool, pg: PgId) -> Option<Placement> {
    let mapping = map.pg_mapping(pg).ok()?;
    let primary = mapping.acting_primary?;
    let with_first = |count: usize| {
        let mut osds =
            Vec::from_iter(mapping.acting.iter().flatten().take(count).copied().chain([primary]));
        osds.sort_unstable();
        osds.dedup();
        osds
    };
    // A read of coded data needs the data shards, which come first. By default `min_size` is their number or one more.
    // It is safer to leave one out than to count a shard that is not read, which would clear a slow OSD.
    let read = with_first(if pool.is_erasure_coded {
        usize::from(pool.min_size).saturating_sub(1)
    } else {
        0
    });
    Some(Placement { primary, members: ByKind { read, write: with_first(usize::MAX) } })
}
