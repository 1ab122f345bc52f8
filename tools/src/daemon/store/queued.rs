//! [`Queued`], which has a store's requests run elsewhere than on the worker that received them.

use std::ops::Range;

use osd_net::osd::{ObjectId, OsdOp, Request, Service, Support, Usage};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::Store;

/// A service that queues the requests, and passes the questions about whole PGs and pools to the store.
pub(in crate::daemon) struct Queued {
    queue: UnboundedSender<Request>,
    store: Store,
}

impl Queued {
    /// Returns the service and its queue, which the clients' throttle bounds. The queue ends with the OSD.
    pub(in crate::daemon) fn new(store: Store) -> (Self, UnboundedReceiver<Request>) {
        let (queue, requests) = mpsc::unbounded_channel();
        (Self { queue, store }, requests)
    }
}

impl Service for Queued {
    fn request(&self, request: Request) {
        let _ = self.queue.send(request);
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
