//! What the embedder has said about its store and its PGs, for the reports to the cluster.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Connection;
use crate::messages::{OsdMap, PgId};
use crate::pgs::Waiters;

// These are the bits of an OSD's state that say how full it is.
const FULL: u32 = 1 << 4;
const NEAR_FULL: u32 = 1 << 5;
const BACKFILL_FULL: u32 = 1 << 6;
pub(super) const FULLNESS_BITS: u32 = FULL | NEAR_FULL | BACKFILL_FULL;

/// After a write did not fit, writes are tried again this soon even if nothing has been freed.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

type CountUsedBytes = Box<dyn Fn() -> u64 + Send + Sync>;

#[derive(Default)]
pub(crate) struct StoreStatus {
    /// The store's size, and the function that says how much of it is used.
    pub(crate) usage: Mutex<Option<(u64, CountUsedBytes)>>,
    /// For an embedder that peers, each PG's state bits and the last epoch at which it was clean.
    pub(crate) pg_reports: Mutex<BTreeMap<PgId, (u32, u32)>>,
    overflow: Mutex<Option<Overflow>>,
    /// This says whether there is an overflow, so that a write needs no lock.
    has_overflow: AtomicBool,
}

/// A write has not fit, so its client's writes wait.
struct Overflow {
    used_bytes: u64,
    since: Instant,
    waiters: Waiters,
}

impl StoreStatus {
    /// Returns the size and the use. A panic in the embedder's function must not end the reports.
    pub(super) fn total_and_used(&self) -> Option<(u64, u64)> {
        let usage = self.usage.lock();
        let (total, count) = usage.as_ref()?;
        Some((*total, catch_unwind(AssertUnwindSafe(count)).unwrap_or(0)))
    }

    /// Records that a client's write has not fit. Returns whether it may wait for space. It may
    /// not if we would never learn that there is some, or if it is too large for a store with room.
    pub(crate) fn overflow(&self, client: &Connection, map: &OsdMap) -> bool {
        let is_near_full =
            |(total, used): &(u64, u64)| *used as f32 > map.full_ratios[0] * *total as f32;
        let Some((_, used_bytes)) = self.total_and_used().filter(is_near_full) else {
            return false;
        };
        let mut overflow = self.overflow.lock();
        let new = || Overflow { used_bytes, since: Instant::now(), waiters: Waiters::default() };
        overflow.get_or_insert_with(new).waiters.add(client);
        self.has_overflow.store(true, Ordering::SeqCst);
        true
    }

    /// Returns whether the client's writes must be dropped, so that none overtakes one that waits.
    pub(crate) fn holds_writes_of(&self, client: &Connection) -> bool {
        self.has_overflow.load(Ordering::SeqCst)
            && self.overflow.lock().as_ref().is_some_and(|it| it.waiters.contains(client))
    }

    /// Returns the bits that the map should have for this store. It also ends an overflow that is over.
    pub(super) fn fullness(&self, map: &OsdMap) -> Option<u32> {
        let (total, used) = self.total_and_used()?;
        let mut overflow = self.overflow.lock();
        overflow.take_if(|it| used < it.used_bytes || it.since.elapsed() > RETRY_INTERVAL);
        self.has_overflow.store(overflow.is_some(), Ordering::SeqCst);
        let [near_full, full, backfill_full] =
            map.full_ratios.map(|ratio| ratio > 0.0 && used as f32 > ratio * total as f32);
        let levels = [(full, FULL), (backfill_full, BACKFILL_FULL), (near_full, NEAR_FULL)];
        Some(levels.into_iter().find(|(is_reached, _)| *is_reached).map_or(0, |(_, bit)| bit))
    }
}
