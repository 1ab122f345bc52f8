//! Lists the messengers of a process, for `messenger dump`.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::Messenger;

/// The messengers that have been built, each with its label. The list does not keep them alive.
#[derive(Default)]
pub(crate) struct MessengerRegistry(Mutex<Vec<(String, Weak<dyn Messenger>)>>);

impl MessengerRegistry {
    pub(super) fn add(&self, label: String, messenger: &Arc<dyn Messenger>) {
        let mut entries = self.0.lock();
        entries.retain(|(_, messenger)| messenger.strong_count() > 0);
        entries.push((label, Arc::downgrade(messenger)));
    }

    /// Returns the messengers that still exist, oldest first.
    pub(crate) fn all(&self) -> Vec<(String, Arc<dyn Messenger>)> {
        let entries = self.0.lock();
        entries.iter().filter_map(|(label, weak)| Some((label.clone(), weak.upgrade()?))).collect()
    }
}
