//! The clients whose requests have been dropped for a reason that may pass.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::Connection;

/// Dropping this marks their connections down. The reason can pass with no new map, and only a lost
/// connection then makes a client send its requests again.
#[derive(Default)]
pub(crate) struct Waiters(Mutex<HashMap<u64, Connection>>);

impl Waiters {
    pub(crate) fn contains(&self, connection: &Connection) -> bool {
        self.0.lock().contains_key(&connection.id())
    }

    pub(crate) fn add(&self, connection: &Connection) {
        let mut waiting = self.0.lock();
        let is_new = waiting.insert(connection.id(), connection.clone()).is_none();
        if is_new && waiting.len().is_power_of_two() {
            waiting.retain(|_, connection| !connection.is_closed());
        }
    }
}

impl Drop for Waiters {
    fn drop(&mut self) {
        self.0.get_mut().values().for_each(Connection::mark_down);
    }
}
