//! Remembers the results of recent writes, so that one which is sent again does not run again.
//!
//! Ceph keeps the same in each PG's log. Here each client has a log of its own, which no other client's
//! writes can shorten. The logs are in memory, so they end with the process.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use osd_net_msgr::log_limited;
use osd_net_msgr::messenger::queue_status;
use parking_lot::Mutex;

use super::client_log::{ClientLog, Found, RESERVED_BYTES, Running, WriteId};
use super::replies::send_reply;
use crate::osd::refusal::{Refusal, Refusals};
use crate::rados::{OsdOp, OsdOpReply};
use crate::{Connection, EntityName};

/// The memory that connected clients share, for the logs that outgrow their own part. It holds the results
/// of 200,000 writes in flight.
const SHARED_BYTES: usize = 32 << 20;

/// The memory for the logs of clients without a connection. Nothing tells one that has exited from one
/// that is cut off, so each is kept until this is full. It holds 10,000 that had 32 writes in flight.
const DEPARTED_BYTES: usize = 64 << 20;

/// The bytes that a departed client takes besides its results.
const CLIENT_OVERHEAD: usize = 512;

#[derive(Default)]
pub(super) struct WriteLog {
    clients: Mutex<Clients>,
    /// How much of [`SHARED_BYTES`] has been granted.
    granted_bytes: AtomicUsize,
}

#[derive(Default)]
struct Clients {
    by_name: HashMap<EntityName, Client>,
    /// The clients without a lease, in the order in which they left, each with its bytes.
    departed: BTreeMap<u64, (EntityName, usize)>,
    departed_bytes: usize,
    departures: u64,
}

#[derive(Default)]
struct Client {
    log: Arc<Mutex<ClientLog>>,
    leases: usize,
    /// The client's key in `departed`, while it has no lease.
    departure: u64,
}

/// Keeps a client's log from being shortened or evicted. The client's session holds one, and so does each of its
/// writes that is running.
pub(super) struct Lease {
    logs: Arc<WriteLog>,
    name: EntityName,
    log: Arc<Mutex<ClientLog>>,
}

/// A write that is running.
pub(super) struct RunningWrite {
    lease: Arc<Lease>,
    id: WriteId,
}

impl WriteLog {
    pub(super) fn lease(self: &Arc<Self>, name: EntityName) -> Arc<Lease> {
        let Clients { by_name, departed, departed_bytes, .. } = &mut *self.clients.lock();
        let client = by_name.entry(name).or_default();
        *departed_bytes -= departed.remove(&client.departure).map_or(0, |(_, bytes)| bytes);
        client.leases += 1;
        Arc::new(Lease { logs: self.clone(), name, log: client.log.clone() })
    }

    /// Gives a log that has outgrown its memory more, as far as there is any.
    #[cold]
    fn grow(&self, name: EntityName, log: &mut ClientLog) {
        let more =
            (log.bytes() - log.granted_bytes).next_multiple_of(RESERVED_BYTES) - RESERVED_BYTES;
        let with_more = |granted: usize| Some(granted + more).filter(|sum| *sum <= SHARED_BYTES);
        if self.granted_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, with_more).is_ok()
        {
            log.granted_bytes += more;
        } else {
            log_limited!(
                WARN,
                "{name} has more writes in flight than can be remembered: lower its queue depth"
            );
            log.fit();
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Clients { by_name, departed, departed_bytes, departures } =
            &mut *self.logs.clients.lock();
        let Some(client) = by_name.get_mut(&self.name) else { return };
        debug_assert!(client.leases > 0 && !departed.contains_key(&client.departure));
        client.leases -= 1;
        if client.leases > 0 {
            return;
        }
        let mut log = self.log.lock();
        log.shrink();
        self.logs
            .granted_bytes
            .fetch_sub(std::mem::take(&mut log.granted_bytes), Ordering::Relaxed);
        *departures += 1;
        client.departure = *departures;
        departed.insert(client.departure, (self.name, CLIENT_OVERHEAD + log.bytes()));
        *departed_bytes += CLIENT_OVERHEAD + log.bytes();
        while *departed_bytes > DEPARTED_BYTES
            && let Some((_, (name, bytes))) = departed.pop_first()
        {
            by_name.remove(&name);
            *departed_bytes -= bytes;
        }
    }
}

impl RunningWrite {
    /// Returns `None` if the write is not new. It then gets the first attempt's reply, now or later.
    #[inline]
    pub(super) fn begin(
        lease: Arc<Lease>,
        id: WriteId,
        interruptions: u32,
        (connection, request): (&Connection, &OsdOp),
        refusals: &Refusals,
    ) -> Option<Self> {
        let mut log = lease.log.lock();
        log.note_interruptions(interruptions);
        match log.begin(id, request.attempt() > 0, &request.admission) {
            None => {}
            Some(Found::Done(kept)) => {
                send_reply(
                    connection,
                    request,
                    OsdOpReply::repeating(request, kept).encode(),
                    refusals,
                );
                return None;
            }
            // Waiting for a void attempt would end in a dropped connection. That makes the client's other
            // queued writes void, so behind a long queue it would never get any of them through.
            Some(Found::Running(Running { admission, .. }))
                if admission.as_ref().is_some_and(|first| first.give_way_to(request)) =>
            {
                admission.clone_from(&request.admission);
            }
            Some(Found::Running(Running { later, .. })) => {
                if later.as_ref().is_none_or(|later| later.1.attempt() <= request.attempt()) {
                    *later = Some(Box::new((connection.clone(), request.clone())));
                }
                return None;
            }
        }
        drop(log);
        Some(Self { lease, id })
    }

    /// Records the write's reply, and gives it to an attempt that waits. `interruptions` is the count at
    /// which the write was admitted.
    #[inline]
    pub(super) fn finish(
        &self,
        connection: &Connection,
        reply: &OsdOpReply,
        interruptions: u32,
        refusals: &Refusals,
    ) {
        let (kept, queue) = (reply.to_kept(), queue_status(connection));
        let mut log = self.lease.log.lock();
        if let Some(latest) = log.end(self.id) {
            send_reply(
                &latest.0,
                &latest.1,
                OsdOpReply::repeating(&latest.1, &kept).encode(),
                refusals,
            );
        }
        log.measure_depth(queue.out_seq + queue.queued, queue.max_in_flight);
        let is_current = log.note_interruptions(interruptions);
        log.record(self.id, kept, is_current);
        if log.bytes() > RESERVED_BYTES + log.granted_bytes {
            self.lease.logs.grow(self.lease.name, &mut log);
        }
        debug_assert!(log.bytes() <= RESERVED_BYTES + log.granted_bytes);
    }

    /// Forgets a write that has not run, unless a later attempt has taken its place. An attempt that waits for it must be sent again.
    pub(super) fn abandon(&self, request: &OsdOp, refusals: &Refusals) {
        let mut log = self.lease.log.lock();
        if !request.admission.as_ref().is_some_and(|admission| admission.is_replaced())
            && let Some(latest) = log.end(self.id)
        {
            refusals.disconnect(Refusal::Abandoned, &latest.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::osd::requests::client_log::tests::{id, write};

    #[test]
    fn a_client_that_is_cut_off_outlasts_thousands_that_come_and_go_and_memory_is_bounded() {
        let logs = Arc::new(WriteLog::default());
        let runs = |client, tids: std::ops::Range<u64>| {
            let lease = logs.lease(EntityName::client(client));
            let mut log = lease.log.lock();
            tids.filter(|tid| write(&mut log, id(*tid), 32)).count()
        };
        assert_eq!(runs(0, 1..33), 32);
        assert!((1..10_000).all(|client| runs(client, 1..70) == 69));
        assert_eq!(runs(0, 1..33), 0);

        let connected = logs.lease(EntityName::client(0));
        assert!((10_000..30_000).all(|client| runs(client, 1..70) == 69));
        assert!(logs.clients.lock().by_name.len() < 15_000);
        assert!(!write(&mut connected.log.lock(), id(1), 32));
    }
}
