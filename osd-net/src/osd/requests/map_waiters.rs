//! Holds the requests of clients whose OSD map is newer than ours, each connection's in order.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dashmap::{DashMap, Entry};

use super::session::Session;
use crate::Connection;
use crate::osd::ops::TrackedOp;
use crate::osd::refusal::Refusal;
use crate::rados::OsdOp;

/// A waiting request holds a share of the clients' throttle, so one that claims a false epoch could keep other
/// clients out. The wait is therefore limited to Ceph's time for a slow request, and the bytes to a quarter of
/// the default throttle.
const MAX_WAIT: Duration = Duration::from_secs(30);
const MAX_BYTES: usize = 128 << 20;

/// The bytes that a request takes besides its data.
const REQUEST_OVERHEAD: usize = 4096;

/// A request that has not been admitted, and its entry in the tracker.
pub(super) type Incoming = (OsdOp, TrackedOp);

#[derive(Default)]
pub(super) struct MapWaiters {
    /// Each connection's requests, with the epoch that each waits for. A connection has an entry for as long
    /// as its [`pass_on`](Self::pass_on) runs.
    queues: DashMap<u64, VecDeque<(u32, Incoming)>>,
    /// The bytes of all waiting requests. A request counts until it has been admitted, so while this is 0,
    /// a new request cannot overtake any.
    bytes: AtomicUsize,
}

/// What [`MapWaiters::enqueue`] has done with a request.
#[expect(clippy::large_enum_variant, reason = "a box would cost every request an allocation")]
pub(super) enum Queued {
    /// The request need not wait.
    No(Incoming),
    /// It is its connection's first, so [`MapWaiters::pass_on`] must be started.
    First,
    /// It waits behind others, or has been dropped with its connection.
    Later,
}

fn cost((request, _): &Incoming) -> usize {
    request.data_len() + REQUEST_OVERHEAD
}

impl MapWaiters {
    pub(super) fn enqueue(
        &self,
        Session { connection, osd, .. }: &Session,
        request: Incoming,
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
            osd.0.refusals.disconnect(Refusal::MapBacklog, connection);
            return Queued::Later;
        }
        self.bytes.fetch_add(cost(&request), Ordering::AcqRel);
        request.1.wait_for_map();
        entry.or_default().push_back((epoch, request));
        if is_first { Queued::First } else { Queued::Later }
    }

    /// Gives each of the connection's requests to `admit` once its map is here, until none is left.
    pub(super) async fn pass_on(
        &self,
        Session { connection, osd, .. }: &Session,
        admit: impl Fn(Incoming),
    ) {
        while let Some((epoch, mut request)) = self.next(connection) {
            let bytes = cost(&request);
            tokio::select! {
                           biased;
                           _ = connection.closed() => {}
                           _ = osd.0.view.wait_for_epoch(epoch) => {
            request.1.start();
            admit(request);
            }
                           () = tokio::time::sleep(MAX_WAIT) => {
                               osd.0.refusals.disconnect(Refusal::MapTimeout, connection)
                           }
                       }
            let before = self.bytes.fetch_sub(bytes, Ordering::AcqRel);
            debug_assert!(before >= bytes);
        }
    }

    fn next(&self, connection: &Connection) -> Option<(u32, Incoming)> {
        let Entry::Occupied(mut queue) = self.queues.entry(connection.id()) else { return None };
        let next = queue.get_mut().pop_front();
        if next.is_none() {
            queue.remove();
        }
        next
    }
}
