//! The clients whose requests have been dropped for a reason that may pass.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::Connection;

/// The reason can pass with no new map, and only a lost connection then makes a client send its
/// requests again. This holds `None` once the waiters have been released.
pub(crate) struct Waiters(Mutex<Option<HashMap<u64, Connection>>>);

impl Default for Waiters {
    fn default() -> Self {
        Self(Mutex::new(Some(HashMap::new())))
    }
}

impl Waiters {
    pub(crate) fn add(&self, connection: &Connection) {
        let mut waiting = self.0.lock();
        let Some(waiting) = &mut *waiting else { return connection.mark_down() };
        let is_new = waiting.insert(connection.id(), connection.clone()).is_none();
        if is_new && waiting.len().is_power_of_two() {
            waiting.retain(|_, connection| !connection.is_closed());
        }
    }

    /// Marks each connection down, and any that is added later. This must happen before a PG is
    /// served again, or a client's later write would overtake the one that was dropped.
    pub(crate) fn release(&self) {
        let mut waiting = self.0.lock();
        waiting.take().iter().flat_map(HashMap::values).for_each(Connection::mark_down);
    }
}
