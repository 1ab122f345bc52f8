//! Holds the requests of clients whose OSD map is newer than ours, each connection's in order.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dashmap::{DashMap, Entry};

use crate::Connection;
use crate::messages::OsdOp;
use crate::monitor::MonSubscription;

/// A request also holds a share of the clients' throttle. So that one which claims a false epoch
/// cannot keep other clients out, the wait and the bytes are limited.
const MAX_WAIT: Duration = Duration::from_secs(30);
const MAX_BYTES: usize = 128 << 20;

/// The bytes that a request takes besides its data.
const REQUEST_OVERHEAD: usize = 4096;

#[derive(Default)]
pub(super) struct MapWaiters {
    /// A connection has an entry for as long as a task is passing its requests on.
    /// Each request has the epoch that it waits for.
    queues: DashMap<u64, VecDeque<(u32, OsdOp)>>,
    /// This includes the request that is being passed on, so 0 means that none can be overtaken.
    bytes: AtomicUsize,
}

/// What [`MapWaiters::enqueue`] has done with a request.
#[expect(clippy::large_enum_variant, reason = "a box would cost every request an allocation")]
pub(super) enum Queued {
    /// The request need not wait.
    No(OsdOp),
    /// It is its connection's first, so [`MapWaiters::pass_on`] must be started.
    First,
    /// It waits behind others, or has been dropped with its connection.
    Later,
}

fn cost(request: &OsdOp) -> usize {
    request.data_len() + REQUEST_OVERHEAD
}

impl MapWaiters {
    pub(super) fn enqueue(
        &self,
        connection: &Connection,
        request: OsdOp,
        (epoch, our_epoch): (u32, u32),
    ) -> Queued {
        let has_map = epoch <= our_epoch;
        if has_map && self.bytes.load(Ordering::Acquire) == 0 {
            return Queued::No(request);
        }
        let entry = self.queues.entry(connection.id());
        let is_first = matches!(entry, Entry::Vacant(_));
        if is_first && has_map {
            return Queued::No(request);
        }
        if self.bytes.load(Ordering::Acquire) >= MAX_BYTES {
            // The client then sends everything again, and still in order.
            connection.mark_down();
            return Queued::Later;
        }
        self.bytes.fetch_add(cost(&request), Ordering::AcqRel);
        entry.or_default().push_back((epoch, request));
        if is_first { Queued::First } else { Queued::Later }
    }

    /// Gives each of the connection's requests to `admit` once its map is here, until none is left.
    pub(super) async fn pass_on(
        &self,
        connection: &Connection,
        monitor: MonSubscription,
        admit: impl Fn(OsdOp),
    ) {
        while let Some((epoch, request)) = self.next(connection) {
            let bytes = cost(&request);
            tokio::select! {
                biased;
                _ = connection.closed() => {}
                _ = monitor.clone().wait_for_epoch(epoch) => admit(request),
                () = tokio::time::sleep(MAX_WAIT) => connection.mark_down(),
            }
            self.bytes.fetch_sub(bytes, Ordering::AcqRel);
        }
    }

    fn next(&self, connection: &Connection) -> Option<(u32, OsdOp)> {
        let Entry::Occupied(mut queue) = self.queues.entry(connection.id()) else { return None };
        let next = queue.get_mut().pop_front();
        if next.is_none() {
            queue.remove();
        }
        next
    }
}
