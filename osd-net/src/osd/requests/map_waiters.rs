//! Holds the requests of clients whose OSD map is newer than ours, and what they send after those, each connection's in order.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dashmap::{DashMap, Entry};

use super::session::Session;
use crate::osd::ops::TrackedOp;
use crate::osd::refusal::Refusal;
use crate::rados::OsdOp;
use crate::{Connection, Message};

/// A waiting request holds a share of the clients' throttle, so one that claims a false epoch could keep other
/// clients out. The wait is therefore limited to Ceph's time for a slow request, and the bytes to a quarter of
/// the default throttle.
const MAX_WAIT: Duration = Duration::from_secs(30);
const MAX_BYTES: usize = 128 << 20;

/// The bytes that a request takes besides its data.
const REQUEST_OVERHEAD: usize = 4096;

/// A request that has not been admitted, and its entry in the tracker.
pub(super) type Incoming = (OsdOp, TrackedOp);

/// What a client has sent.
pub(super) enum Waiting {
    Request(Incoming),
    /// This needs no map, but must not pass a request. The answer to a backoff would otherwise end that too soon,
    /// and a request that the backoff should have dropped would run before earlier ones.
    Other(Message),
}

impl From<Incoming> for Waiting {
    fn from(request: Incoming) -> Self {
        Self::Request(request)
    }
}

impl From<Message> for Waiting {
    fn from(message: Message) -> Self {
        Self::Other(message)
    }
}

impl Waiting {
    fn cost(&self) -> usize {
        REQUEST_OVERHEAD
            + match self {
                Self::Request((request, _)) => request.data_len(),
                Self::Other(message) => message.size(),
            }
    }
}

#[derive(Default)]
pub(super) struct MapWaiters {
    /// Each connection's messages, with the epoch that each waits for. A connection has an entry for as long
    /// as its [`pass_on`](Self::pass_on) runs.
    queues: DashMap<u64, VecDeque<(u32, Waiting)>>,
    /// The bytes of all waiting requests. A request counts until it has been admitted, so while this is 0,
    /// a new request cannot overtake any.
    bytes: AtomicUsize,
}

/// What [`MapWaiters::enqueue`] has done with a message.
pub(super) enum Queued<T> {
    /// The message need not wait.
    No(T),
    /// It is its connection's first, so [`MapWaiters::pass_on`] must be started.
    First,
    /// It waits behind others, or has been dropped with its connection.
    Later,
}

impl MapWaiters {
    /// Holds `message` if it needs an epoch that we lack, or if an earlier one of its connection waits.
    pub(super) fn enqueue<T: Into<Waiting>>(
        &self,
        Session { connection, osd, .. }: &Session,
        message: T,
        missing_epoch: Option<u32>,
    ) -> Queued<T> {
        let has_map = missing_epoch.is_none();
        if has_map && self.bytes.load(Ordering::Acquire) == 0 {
            return Queued::No(message);
        }
        let entry = self.queues.entry(connection.id());
        let is_first = matches!(entry, Entry::Vacant(_));
        if is_first && has_map {
            return Queued::No(message);
        }
        if self.bytes.load(Ordering::Acquire) >= MAX_BYTES {
            osd.0.refusals.disconnect(Refusal::MapBacklog, connection);
            return Queued::Later;
        }
        let waiting: Waiting = message.into();
        self.bytes.fetch_add(waiting.cost(), Ordering::AcqRel);
        if let Waiting::Request((_, tracked)) = &waiting {
            tracked.wait_for_map();
        }
        entry.or_default().push_back((missing_epoch.unwrap_or(0), waiting));
        if is_first { Queued::First } else { Queued::Later }
    }

    /// Gives each of the connection's messages to `admit` once its map is here, until none is left.
    pub(super) async fn pass_on(
        &self,
        Session { connection, osd, .. }: &Session,
        admit: impl Fn(Waiting),
    ) {
        while let Some((epoch, mut waiting)) = self.next(connection) {
            let bytes = waiting.cost();
            tokio::select! {
                biased;
                _ = connection.closed() => {}
                _ = osd.0.view.wait_for_epoch(epoch) => {
                    if let Waiting::Request((_, tracked)) = &mut waiting {
                        tracked.start();
                    }
                    admit(waiting);
                }
                () = tokio::time::sleep(MAX_WAIT) => osd.0.refusals.disconnect(Refusal::MapTimeout, connection),
            }
            let before = self.bytes.fetch_sub(bytes, Ordering::AcqRel);
            debug_assert!(before >= bytes);
        }
    }

    fn next(&self, connection: &Connection) -> Option<(u32, Waiting)> {
        let Entry::Occupied(mut queue) = self.queues.entry(connection.id()) else { return None };
        let next = queue.get_mut().pop_front();
        if next.is_none() {
            queue.remove();
        }
        next
    }
}
