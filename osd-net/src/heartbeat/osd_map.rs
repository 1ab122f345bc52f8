//! The one copy of the OSD map that an OSD's heartbeats and peer table share.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::messages::OsdMap;

/// The newest OSD map that the peer table has applied. A standalone OSD keeps the empty map.
///
/// Clones share the map. The lock is held only to copy or replace a pointer, so a ping never waits
/// while a new map is applied.
#[derive(Clone, Default)]
pub(crate) struct SharedOsdMap(Arc<Mutex<Arc<OsdMap>>>);

impl SharedOsdMap {
    pub(crate) fn get(&self) -> Arc<OsdMap> {
        self.0.lock().clone()
    }

    pub(crate) fn set(&self, map: Arc<OsdMap>) {
        // The old map is freed after the lock has been released.
        let _old = std::mem::replace(&mut *self.0.lock(), map);
    }
}
