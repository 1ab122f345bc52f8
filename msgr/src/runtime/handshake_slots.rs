//! Limits the handshakes in progress, in such a way that stalled ones keep no new peer out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Error;
use crate::runtime::clock;

pub(super) struct HandshakeSlots {
    limit: u64,
    option: &'static str,
    /// At the limit, a handshake that is older than this is evicted.
    evict_after: Duration,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    /// The oldest slot comes first. Each has its start time, and the signal that evicts it.
    taken: BTreeMap<u64, (Instant, Arc<Notify>)>,
    serial: u64,
}

impl HandshakeSlots {
    pub(super) fn new(limit: u64, option: &'static str, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { limit, option, evict_after: timeout / 10, slots: Mutex::default() })
    }

    /// Takes a slot, if need be from the oldest handshake. It fails if all handshakes are recent.
    pub(super) fn take(self: &Arc<Self>) -> Result<Slot, Error> {
        let (mut slots, now) = (self.slots.lock(), clock::now());
        if slots.taken.len() as u64 >= self.limit {
            let oldest =
                slots.taken.first_entry().filter(|it| now >= it.get().0 + self.evict_after);
            oldest.ok_or_else(|| self.over_limit())?.remove().1.notify_one();
        }
        slots.serial += 1;
        let (serial, evicted) = (slots.serial, Arc::new(Notify::new()));
        slots.taken.insert(serial, (now, evicted.clone()));
        Ok(Slot { owner: self.clone(), serial, evicted })
    }

    pub(super) fn is_full(&self) -> bool {
        self.slots.lock().taken.len() as u64 >= self.limit
    }

    fn over_limit(&self) -> Error {
        let Self { limit, option, .. } = *self;
        Error::OverLimit { what: "a number of handshakes", found: limit + 1, limit, option }
    }
}

/// One handshake's slot, which is freed on drop.
pub(super) struct Slot {
    owner: Arc<HandshakeSlots>,
    serial: u64,
    evicted: Arc<Notify>,
}

impl Slot {
    /// Runs a step of the handshake. It fails if the handshake is evicted first.
    pub(super) async fn guard<T>(
        &self,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            () = self.evicted.notified() => Err(self.owner.over_limit()),
            outcome = step => outcome,
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.owner.slots.lock().taken.remove(&self.serial);
    }
}
