//! Holds back the writes that have not fit into the store. Ceph's clients expect a write to wait for
//! room, and a guest's file system does not survive `ENOSPC` from its disk.
//!
//! Such a write is dropped, and so is each later write of its client to the same object, which would
//! overtake it. The hold ends in one of two ways:
//!
//! - The store's use has fallen. The connection is marked down, so the client sends them all again.
//! - Waiting cannot help, because the store is far from full or the client removes the object. The write
//!   gets its `ENOSPC`, and the connection is closed if later ones must be sent again.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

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
    clients: HashMap<u64, Client>,
    last_used_bytes: u64,
}

struct Client {
    connection: Connection,
    since: Instant,
    /// The reply with `ENOSPC` of each write that has not fit, by its object's fingerprint.
    refusals: HashMap<u64, Message>,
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
    fn survives_refusal(&self) -> bool {
        self.connection.peer_type() != EntityType::MDS
    }

    /// Closing keeps the replies that are queued, where marking the connection down would not.
    fn close(&self) {
        // The first poll refuses further messages, and the session then ends by itself.
        let closing = std::pin::pin!(self.connection.close());
        let _ = closing.poll(&mut Context::from_waker(Waker::noop()));
    }
}

impl Overflow {
    /// Holds a write that has not fit. `refusal` is its reply, should it be given up.
    pub(crate) fn hold(&self, Hold { connection, object }: Hold<'_>, refusal: Message) {
        let mut state = self.state.lock();
        self.is_holding.store(true, Ordering::SeqCst);
        let client = state.clients.entry(connection.id()).or_insert_with(|| Client {
            connection: connection.clone(),
            since: Instant::now(),
            refusals: HashMap::new(),
            bytes: 0,
            has_later_writes: false,
        });
        client.bytes += HOLD_OVERHEAD + refusal.size();
        if client.refusals.contains_key(&object) {
            client.has_later_writes = true;
        } else if client.bytes <= MAX_CLIENT_BYTES {
            client.refusals.insert(object, refusal);
        } else {
            connection.mark_down();
        }
    }

    /// Returns whether any write is held. Only then need a write ask [`stops`](Self::stops).
    pub(crate) fn is_holding(&self) -> bool {
        self.is_holding.load(Ordering::SeqCst)
    }

    /// Returns whether a write must be dropped, because an earlier one is held. It is sent again later.
    pub(crate) fn stops(&self, Hold { connection, object }: Hold<'_>, frees_room: bool) -> bool {
        let mut state = self.state.lock();
        let client = state.clients.get_mut(&connection.id());
        let Some(client) = client.filter(|it| it.refusals.contains_key(&object)) else {
            return false;
        };
        client.has_later_writes = true;
        if frees_room && client.survives_refusal() {
            let _ = client.refusals.remove(&object).map(|refusal| connection.reply(refusal));
            client.close();
        }
        true
    }

    /// Takes in how full the store is, and ends the holds that are over. Each connection is closed before
    /// its hold ends, so a write that looks at the hold and then at its connection misses neither.
    pub(super) fn handle_usage(&self, used_bytes: u64, is_near_full: bool) {
        let mut state = self.state.lock();
        let has_fallen = used_bytes < std::mem::replace(&mut state.last_used_bytes, used_bytes);
        state.clients.retain(|_, client| {
            if client.connection.is_closed() {
                return false;
            } else if has_fallen || client.since.elapsed() > RETRY_INTERVAL {
                client.connection.mark_down();
            } else if !is_near_full && client.survives_refusal() {
                client.refusals.drain().for_each(|(_, it)| _ = client.connection.reply(it));
                if client.has_later_writes {
                    client.close();
                }
            } else {
                return true;
            }
            false
        });
        self.is_holding.store(!state.clients.is_empty(), Ordering::SeqCst);
    }
}
