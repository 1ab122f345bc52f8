//! Holds back the writes that have not fit into the store. Ceph's clients expect a write to wait for
//! room, and a guest's file system does not survive `ENOSPC` from its disk.
//!
//! Such a write is dropped, and so is each later write of its client to the same object, which would
//! overtake it. The hold ends in one of two ways:
//!
//! - The store's use has fallen. The connection is marked down, so the client sends them all again.
//! - Waiting cannot help, because the store is far from full or the client removes the object. The write
//!   gets its `ENOSPC`, and the connection is closed if later ones must be sent again.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::osd::refusal::{Refusal, Refusals};
use crate::{Connection, EntityType, Message};

/// Writes are tried again this soon even if nothing has been freed.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// The memory that one client's holds may take. It is enough for twice the 1,024 requests that librados
/// has in flight.
const MAX_CLIENT_BYTES: usize = 1 << 20;
const HOLD_OVERHEAD: usize = 256;

#[derive(Default)]
pub(crate) struct Overflow {
    state: Mutex<State>,
    /// This says whether any write is held, so that the others need no lock.
    is_holding: AtomicBool,
}

#[derive(Default)]
struct State {
    /// These are by the id of the connection.
    clients: BTreeMap<u64, Client>,
    last_used_bytes: u64,
}

struct Client {
    connection: Connection,
    since: Instant,
    /// The reply with `ENOSPC` of each write that has not fit, by its object's fingerprint.
    failures: BTreeMap<u64, Message>,
    bytes: usize,
    has_later_writes: bool,
}

/// A write that might overtake one which is held.
#[derive(Clone, Copy)]
pub(crate) struct Hold<'a> {
    pub(crate) connection: &'a Connection,
    /// The fingerprint of the write's object.
    pub(crate) object: u64,
}

impl Client {
    /// An MDS turns its file system read-only on `ENOSPC`, so its writes always wait.
    fn survives_enospc(&self) -> bool {
        self.connection.peer_type() != EntityType::MDS
    }

    /// Ends the connection once its queued replies have been sent, so that the client sends the rest again.
    fn close(&self, refusals: &Refusals) {
        refusals.record(Refusal::HoldEnded, &self.connection);
        // The first poll refuses further messages, and the session then ends by itself.
        let closing = std::pin::pin!(self.connection.close());
        let _ = closing.poll(&mut Context::from_waker(Waker::noop()));
    }
}

impl Overflow {
    /// Holds a write that has not fit. `failure` is the reply that it gets if it is given up.
    pub(crate) fn hold(
        &self,
        Hold { connection, object }: Hold<'_>,
        failure: Message,
        refusals: &Refusals,
    ) {
        refusals.record(Refusal::Held, connection);
        let mut state = self.state.lock();
        self.is_holding.store(true, Ordering::SeqCst);
        let client = state.clients.entry(connection.id()).or_insert_with(|| Client {
            connection: connection.clone(),
            since: Instant::now(),
            failures: BTreeMap::new(),
            bytes: 0,
            has_later_writes: false,
        });
        client.bytes += HOLD_OVERHEAD + failure.size();
        if client.failures.contains_key(&object) {
            client.has_later_writes = true;
        } else if client.bytes <= MAX_CLIENT_BYTES {
            client.failures.insert(object, failure);
        } else {
            refusals.disconnect(Refusal::TooManyHeld, connection);
        }
    }

    /// Returns whether any write is held. Only then need a write ask [`stops`](Self::stops).
    pub(crate) fn is_holding(&self) -> bool {
        self.is_holding.load(Ordering::SeqCst)
    }

    /// Returns whether a write must be dropped, because an earlier one is held. It is sent again later.
    /// If it `empties_object`, the held write could have no lasting effect, and is given up.
    pub(crate) fn stops(
        &self,
        Hold { connection, object }: Hold<'_>,
        empties_object: bool,
        refusals: &Refusals,
    ) -> bool {
        let mut state = self.state.lock();
        let client = state.clients.get_mut(&connection.id());
        let Some(client) = client.filter(|it| it.failures.contains_key(&object)) else {
            return false;
        };
        client.has_later_writes = true;
        if empties_object && client.survives_enospc() {
            let _ = client.failures.remove(&object).map(|failure| connection.reply(failure));
            client.close(refusals);
        }
        true
    }

    /// Takes in how full the store is, and ends the holds that are over. Each connection is closed before
    /// its hold ends, so a write that looks at the hold and then at its connection misses neither.
    pub(crate) fn handle_usage(&self, used_bytes: u64, is_near_full: bool, refusals: &Refusals) {
        let mut state = self.state.lock();
        let has_fallen = used_bytes < std::mem::replace(&mut state.last_used_bytes, used_bytes);
        state.clients.retain(|_, client| {
            if client.connection.is_closed() {
                return false;
            } else if has_fallen || client.since.elapsed() > RETRY_INTERVAL {
                refusals.disconnect(Refusal::HoldEnded, &client.connection);
            } else if !is_near_full && client.survives_enospc() {
                let failures = std::mem::take(&mut client.failures).into_values();
                failures.for_each(|failure| _ = client.connection.reply(failure));
                if client.has_later_writes {
                    client.close(refusals);
                }
            } else {
                return true;
            }
            false
        });
        self.is_holding.store(!state.clients.is_empty(), Ordering::SeqCst);
    }
}
