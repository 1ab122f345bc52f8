//! The embedder's functions that the monitor client calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::Handler;
use crate::messages::{EncodedMap, OsdMap};

type MapCallback = dyn Fn(&Arc<OsdMap>, &EncodedMap) + Send + Sync;

#[derive(Default)]
pub(crate) struct MonHooks {
    pub(crate) on_osd_map: Option<Box<MapCallback>>,
    /// This gets the sessions' events, and the messages that the client has no use for.
    pub(crate) handler: Option<Box<dyn Handler>>,
}

impl MonHooks {
    /// A panic in the embedder's function must not end the maps. The panic hook has printed it.
    pub(super) fn announce(&self, map: &Arc<OsdMap>, encoded: &EncodedMap) {
        if let Some(callback) = &self.on_osd_map {
            let _ = catch_unwind(AssertUnwindSafe(|| callback(map, encoded)));
        }
    }
}
