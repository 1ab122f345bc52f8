//! The clients whose requests have been dropped because a PG is not served.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::Connection;
use crate::osd::refusal::{Refusal, Refusals};

/// The connections that must be dropped when the OSD's PGs next change.
///
/// A PG can come to be served with no new map, as when another OSD says that its copy is empty. Only a lost
/// connection then makes a client send its requests again. This holds `None` once the PGs have changed.
pub(crate) struct Waiters(Mutex<Option<BTreeMap<u64, Connection>>>);

impl Default for Waiters {
    fn default() -> Self {
        Self(Mutex::new(Some(BTreeMap::new())))
    }
}

impl Waiters {
    pub(crate) fn add(&self, connection: &Connection, refusals: &Refusals) {
        let mut waiting = self.0.lock();
        let Some(waiting) = &mut *waiting else {
            return refusals.disconnect(Refusal::PgsChanged, connection);
        };
        let is_new = waiting.insert(connection.id(), connection.clone()).is_none();
        // Sweeping at each doubling bounds the memory, at a constant cost for each connection.
        if is_new && waiting.len().is_power_of_two() {
            waiting.retain(|_, connection| !connection.is_closed());
        }
    }

    /// Drops each connection, and any that is added later. This must happen before a PG is
    /// served again, or a client's later write would overtake the one that was dropped.
    pub(super) fn release(&self, refusals: &Refusals) {
        let mut waiting = self.0.lock();
        for connection in waiting.take().iter().flat_map(BTreeMap::values) {
            refusals.disconnect(Refusal::PgsChanged, connection);
        }
    }
}
