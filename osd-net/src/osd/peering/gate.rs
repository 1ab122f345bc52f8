//! Gives the embedder the events of its PGs and the messages about them in one order.
//!
//! - A message whose map is active goes to the embedder at once, on its connection's worker. Several workers may do so at
//!   the same time, under the read lock.
//! - The events of a map are given under the write lock, so no message is judged by one map and arrives after the next.
//! - Any other message is held, and so is each later one of its sender. None is dropped for want of room, since the
//!   sessions are lossless: the sender's connection is paused instead.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::event::PgEvent;
use super::intervals::Changes;
use crate::osd::handle::OsdHandle;
use crate::osd::refusal::Refusal;
use crate::rados::pg::PgMessage;
use crate::rados::{OsdMap, PgId};
use crate::{Connection, EntityName, EntityType, Message};

/// While the held messages are larger than this, each OSD that adds one is paused. A map takes milliseconds to come,
/// and this is what a link of 25 Gbit/s brings in 20.
const MAX_HELD_BYTES: usize = 64 << 20;

/// What a held message costs beyond its bytes, once it is decoded.
const HELD_OVERHEAD: usize = 2048;

/// So often the monitors are asked whether the maps exist that messages wait for.
const EPOCH_CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) type PgEventCallback = Box<dyn Fn(PgEvent) + Send + Sync>;

pub(crate) struct PgGate {
    osd: OsdHandle,
    on_event: PgEventCallback,
    /// This is locked before `held`.
    current: RwLock<Current>,
    held: Mutex<Held>,
    /// The strays that their primaries have had removed under the active map.
    removed: Mutex<Vec<PgId>>,
}

#[derive(Default)]
struct Current {
    /// The active map. There is none between a map's first event and its activation.
    map: Option<Arc<OsdMap>>,
    /// The epoch in which this process was marked up, unless the map shows it down.
    up_from: Option<u32>,
    /// The first epoch of each PG's interval, where it is known.
    intervals: BTreeMap<PgId, u32>,
}

#[derive(Default)]
struct Held {
    /// The messages, in the order in which they came.
    queue: VecDeque<Received>,
    senders: BTreeSet<EntityName>,
    bytes: usize,
    paused: BTreeMap<u64, Connection>,
}

struct Received {
    connection: Connection,
    from: EntityName,
    message: PgMessage,
    bytes: usize,
}

impl Current {
    fn has_map_for(&self, message: &PgMessage) -> bool {
        self.map.as_ref().is_some_and(|map| message.map_epoch() <= map.epoch())
    }
}

impl Held {
    fn push(&mut self, received: Received) {
        self.bytes += received.bytes;
        self.senders.insert(received.from);
        // The maps come from a monitor, and would wait behind its messages.
        if self.bytes > MAX_HELD_BYTES && received.from.kind() == EntityType::OSD {
            received.connection.pause();
            self.paused.insert(received.connection.id(), received.connection.clone());
        }
        self.queue.push_back(received);
    }
}

impl PgGate {
    pub(crate) fn new(osd: OsdHandle, on_event: PgEventCallback) -> Self {
        Self {
            osd,
            on_event,
            current: RwLock::default(),
            held: Mutex::default(),
            removed: Mutex::default(),
        }
    }

    /// Takes a message for which [`PgMessage::is_kind`] holds.
    pub(crate) fn handle_message(&self, connection: &Connection, message: Message) {
        let (bytes, from) = (message.size() + HELD_OVERHEAD, connection.peer_name());
        let refusals = &self.osd.0.refusals;
        let (from, message) = match (from, PgMessage::decode(message)) {
            (Some(from), Ok(message)) if message.may_come_from(from.kind()) => (from, message),
            (_, Ok(_)) => return refusals.record(Refusal::WrongSender, connection),
            (_, Err(error)) => {
                osd_net_msgr::log_limited!(
                    WARN,
                    "a message from {} about a PG: {error}",
                    connection.peer_addr()
                );
                return refusals.disconnect(Refusal::Malformed, connection);
            }
        };
        let received = Received { connection: connection.clone(), from, message, bytes };
        let (current, mut held) = (self.current.read(), self.held.lock());
        if !current.has_map_for(&received.message) || held.senders.contains(&from) {
            return held.push(received);
        }
        drop(held);
        self.deliver(&current, received);
    }

    /// Holds all messages until a map is active again. Returns the strays that have been removed under the last one.
    pub(crate) fn close(&self) -> Vec<PgId> {
        self.current.write().map = None;
        std::mem::take(&mut self.removed.lock())
    }

    /// Gives the events of one epoch.
    pub(crate) fn announce(&self, map: &OsdMap, Changes { events, restarted }: Changes) {
        let mut current = self.current.write();
        debug_assert!(current.map.is_none(), "the gate is closed while a map is announced");
        if !events.is_empty() || !restarted.is_empty() {
            current
                .intervals
                .retain(|pg, _| map.pool(pg.pool).is_some_and(|pool| pg.seed < pool.pg_num));
        }
        current.intervals.extend(restarted.into_iter().map(|pg| (pg, map.epoch())));
        events.into_iter().for_each(|event| self.tell(event));
    }

    /// Makes the last announced map the active one, unless it is that already.
    pub(crate) fn activate(&self, map: &Arc<OsdMap>, is_up: bool) {
        let mut current = self.current.write();
        if current.map.replace(map.clone()).is_none() {
            current.up_from = map.osd(self.osd.id()).filter(|_| is_up).map(|info| info.up_from);
            current.up_from.inspect(|_| self.tell(PgEvent::MapActive(map.clone())));
            self.release(&current, |_| true);
        }
    }

    /// Drops the messages whose maps do not exist, which would hold up their senders for ever. It runs until it is aborted.
    pub(crate) async fn drop_false_epochs(&self) {
        loop {
            let waiting_for =
                |held: &Held| held.queue.iter().map(|it| it.message.map_epoch()).collect();
            let epochs: BTreeSet<_> = waiting_for(&self.held.lock());
            tokio::time::sleep(EPOCH_CHECK_INTERVAL).await;
            // These messages have come before the question, so no map that they name can be newer than the answer.
            if epochs.last() > Some(&self.osd.osd_map().epoch())
                && let Some(monitor) = self.osd.running().and_then(|it| it.monitor.clone())
                && let Ok(newest) = monitor.newest_epoch().await
            {
                self.release(&self.current.write(), |epoch| {
                    epoch <= newest || !epochs.contains(&epoch)
                });
            }
        }
    }

    /// Gives the embedder each held message that can go, and drops those whose epoch does not exist. The caller must have
    /// the write lock.
    fn release(&self, current: &Current, exists: impl Fn(u32) -> bool) {
        let Held { queue, paused, .. } = std::mem::take(&mut *self.held.lock());
        paused.values().for_each(Connection::resume);
        let mut still_held = Held::default();
        for received in queue {
            if !exists(received.message.map_epoch()) {
                self.osd.0.refusals.record(Refusal::FalseEpoch, &received.connection);
            } else if !current.has_map_for(&received.message)
                || still_held.senders.contains(&received.from)
            {
                still_held.push(received);
            } else {
                self.deliver(current, received);
            }
        }
        *self.held.lock() = still_held;
    }

    fn deliver(&self, current: &Current, Received { connection, from, mut message, .. }: Received) {
        if let Some(map) = current.map.as_ref().filter(|_| from.kind() == EntityType::OSD) {
            let sender = from.id() as u32;
            if let Some(running) = self.osd.running() {
                running.map_sharing.share(map, sender, message.map_epoch(), connection.features());
            }
            // Every PG peers again when the OSD comes up, as in Ceph.
            let reset_of =
                |pg| current.intervals.get(&pg).copied().max(current.up_from).unwrap_or(0);
            if current.up_from.is_none() || !message.keep_current(sender, map, reset_of) {
                return self.osd.0.refusals.record(Refusal::Stale, &connection);
            }
            if let PgMessage::Remove(remove) = &message {
                self.removed.lock().extend(remove.pgs.iter().map(|it| it.pg));
            }
        }
        self.tell(PgEvent::Message { from, message });
    }

    fn tell(&self, event: PgEvent) {
        self.osd.0.health.guard("on_pg_event", || (self.on_event)(event));
    }
}
