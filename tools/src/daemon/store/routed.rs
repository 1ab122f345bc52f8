//! [`Routed`], which takes a store's requests through a queue or a replicator first.

use std::ops::Range;

use osd_net::osd::{ObjectId, OsdOp, Request, Service, Support, Usage};

use super::Store;

/// A service that gives the requests to `route`, and the questions about whole PGs and pools to the store.
pub(in crate::daemon) struct Routed<F> {
    pub(in crate::daemon) route: F,
    pub(in crate::daemon) store: Store,
}

impl<F: Fn(Request) + Send + Sync + 'static> Service for Routed<F> {
    fn request(&self, request: Request) {
        (self.route)(request);
    }

    fn support(&self) -> Support {
        self.store.support()
    }

    fn reply_size(&self, request: &OsdOp) -> Option<usize> {
        self.store.reply_size(request)
    }

    fn usage(&self, objects: Range<ObjectId>) -> Option<Usage> {
        self.store.usage(objects)
    }

    fn pool_removed(&self, pool: i64) {
        self.store.pool_removed(pool);
    }
}
