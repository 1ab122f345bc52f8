//! What the embedder has said about its PGs, for the reports to the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::rados::pg::{IntervalSet, PgStat, PgState};
use crate::rados::{PgId, Usage};

#[derive(Default)]
pub(crate) struct StoreStatus {
    pub(crate) pg_reports: Mutex<BTreeMap<PgId, PgReport>>,
    /// The deleted pools in which a write has finished since. The store must remove each once more.
    pub(crate) written_after_removal: Mutex<BTreeSet<i64>>,
}

/// What is known of a PG besides its role.
#[derive(Clone, Default)]
pub(crate) struct PgReport {
    /// For an embedder that peers, the state bits and the last epoch at which the PG was clean.
    pub(crate) state: Option<(PgState, u32)>,
    /// Such an embedder may have given all statistics too.
    pub(crate) whole: Option<Arc<PgStat>>,
    pub(crate) complete_copies: Option<Vec<u32>>,
    pub(crate) scrubbed: Option<SystemTime>,
    pub(crate) usage: Option<Usage>,
    /// The removed snapshots that the store has finished trimming from this PG.
    pub(crate) purged_snaps: Option<Arc<IntervalSet>>,
}

impl StoreStatus {
    pub(crate) fn report(&self, pg: PgId, change: impl FnOnce(&mut PgReport)) {
        change(self.pg_reports.lock().entry(pg).or_default());
    }
}
