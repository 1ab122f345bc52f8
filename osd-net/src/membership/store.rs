//! What the embedder has said about its store and its PGs, for the reports to the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::overflow::Overflow;
use crate::messages::{ObjectId, OsdMap, PgId, SnapIntervals, Usage};
use crate::pgs::Support;

// These are the bits of an OSD's state that say how full it is.
const FULL: u32 = 1 << 4;
const NEAR_FULL: u32 = 1 << 5;
const BACKFILL_FULL: u32 = 1 << 6;
pub(super) const FULLNESS_BITS: u32 = FULL | NEAR_FULL | BACKFILL_FULL;

type CountUsedBytes = Box<dyn Fn() -> u64 + Send + Sync>;

/// The methods of [`Service`](crate::osd::Service) that concern whole PGs and pools.
pub(crate) trait PgStore: Send + Sync {
    fn support(&self) -> Support;
    fn usage(&self, objects: Range<ObjectId>) -> Option<Usage>;
    fn trim_snapshots(&self, objects: Range<ObjectId>, removed: &[Range<u64>]) -> bool;
    fn pg_removed(&self, pg: PgId);
    fn pool_removed(&self, pool: i64);
}

#[derive(Default)]
pub(crate) struct StoreStatus {
    /// The store's size, and the function that says how much of it is used.
    pub(crate) usage: Mutex<Option<(u64, CountUsedBytes)>>,
    /// The reference is weak, since an embedder's threads may end only when its handler is dropped.
    pub(crate) service: Mutex<Option<Weak<dyn PgStore>>>,
    pub(crate) pg_reports: Mutex<BTreeMap<PgId, PgReport>>,
    /// The pools in which a write has ended after their removal.
    pub(crate) written_after_removal: Mutex<BTreeSet<i64>>,
    pub(crate) overflow: Overflow,
}

/// What is known of a PG besides its role.
#[derive(Clone, Default)]
pub(crate) struct PgReport {
    /// For an embedder that peers, the state bits and the last epoch at which the PG was clean.
    pub(crate) state: Option<(u32, u32)>,
    pub(crate) complete_copies: Option<Vec<u32>>,
    pub(crate) scrubbed: Option<SystemTime>,
    pub(super) usage: Option<Usage>,
    /// The removed snapshots that the store has last been found to have trimmed.
    pub(super) purged_snaps: Option<Arc<SnapIntervals>>,
}

impl StoreStatus {
    pub(crate) fn service(&self) -> Option<Arc<dyn PgStore>> {
        self.service.lock().as_ref()?.upgrade()
    }

    pub(crate) fn support(&self) -> Support {
        self.service().map(|service| service.support()).unwrap_or_default()
    }

    /// Returns the size and the use. A panic in the embedder's function must not end the reports.
    pub(super) fn total_and_used(&self) -> Option<(u64, u64)> {
        let usage = self.usage.lock();
        let (total, count) = usage.as_ref()?;
        Some((*total, catch_unwind(AssertUnwindSafe(count)).unwrap_or(0)))
    }

    /// Measures the store, and lets the writes that have not fit go on accordingly. Returns the bits that
    /// the map should have for it.
    pub(super) fn check_fullness(&self, map: &OsdMap) -> Option<u32> {
        let usage = self.total_and_used();
        let (total, used) = usage.unwrap_or_default();
        let [near_full, full, backfill_full] =
            map.full_ratios.map(|ratio| ratio > 0.0 && used as f32 > ratio * total as f32);
        self.overflow.handle_usage(used, near_full);
        let levels = [(full, FULL), (backfill_full, BACKFILL_FULL), (near_full, NEAR_FULL)];
        let bit = levels.into_iter().find(|(is_reached, _)| *is_reached).map_or(0, |(_, bit)| bit);
        usage.map(|_| bit)
    }
}
