//! What an OSD's pings and replies say about it, and what those of its peers say about their clocks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::osd::health::Health;
use crate::osd::pgs::CurrentView;
use crate::rados::{ClockBounds, Ping, Sender};
use crate::{Connection, EntityType};

/// A peer repeats `YOU_DIED` for each ping. If it has stopped for ten of them, and the monitors still have
/// not sent its epoch, then that epoch does not exist.
const YOU_DIED_LIFETIME: Duration = Duration::from_secs(60);

pub(crate) struct Liveness {
    whoami: u32,
    pub(super) view: Arc<CurrentView>,
    health: Arc<Health>,
    /// The bounds of each OSD of the map.
    clocks: DashMap<u32, ClockBounds>,
    /// The epoch of the latest `YOU_DIED`, and when that came.
    died_at: AtomicU32,
    told_at: Mutex<Instant>,
}

impl Liveness {
    pub(crate) fn new(whoami: u32, view: Arc<CurrentView>, health: Arc<Health>) -> Self {
        Self {
            whoami,
            view,
            health,
            clocks: DashMap::new(),
            died_at: AtomicU32::new(0),
            told_at: Mutex::new(Instant::now()),
        }
    }

    pub(super) fn record_you_died(&self, epoch: u32) {
        *self.told_at.lock() = Instant::now();
        self.died_at.store(epoch, Ordering::Release);
    }

    /// Returns an epoch after ours in which a peer has seen this OSD down. Its PGs may be another's by
    /// then, so nothing may be served until that map is here.
    pub(crate) fn died_after(
        &self,
        our_epoch: u32,
        has_monitor: impl FnOnce() -> bool,
    ) -> Option<u32> {
        let is_false = || self.told_at.lock().elapsed() >= YOU_DIED_LIFETIME && has_monitor();
        let epoch = self.died_at.load(Ordering::Acquire);
        (epoch > our_epoch && !is_false()).then_some(epoch)
    }

    pub(crate) fn clock_of(&self, osd: u32) -> Option<ClockBounds> {
        Some(*self.clocks.get(&osd)?).filter(|bounds| bounds.up_from == self.up_from(osd))
    }

    fn up_from(&self, osd: u32) -> u32 {
        self.view.map().osd(osd).map_or(0, |info| info.up_from)
    }

    pub(super) fn encode_ping(&self, session: &Connection, len: usize) -> Bytes {
        let bounds = osd_of(session).and_then(|osd| self.clock_of(osd));
        Ping::encode_request(
            &self.view.map(),
            len,
            Sender { up_from: self.up_from(self.whoami), bounds },
        )
    }

    /// Returns the reply, unless the OSD is not healthy.
    pub(super) fn answer(&self, session: &Connection, ping: Ping) -> Option<Bytes> {
        self.record_clock(session, ping.bounds);
        self.health
            .is_healthy()
            .then(|| ping.encode_reply(self.view.map().epoch(), self.up_from(self.whoami)))
    }

    pub(super) fn record_clock(&self, session: &Connection, bounds: ClockBounds) {
        if let Some(osd) = osd_of(session).filter(|osd| self.view.map().is_up(*osd)) {
            self.update_clock(osd, bounds);
        }
    }

    /// Each process has a clock of its own, so a late ping of an earlier one says nothing.
    fn update_clock(&self, osd: u32, bounds: ClockBounds) {
        let mut known = self.clocks.entry(osd).or_insert(bounds);
        if bounds.up_from >= known.up_from {
            let upper = bounds.upper.or(known.upper.filter(|_| bounds.up_from == known.up_from));
            *known = ClockBounds { upper, ..bounds };
        }
    }
}

pub(super) fn osd_of(session: &Connection) -> Option<u32> {
    session.peer_name().filter(|name| name.kind() == EntityType::OSD)?.id().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_is_only_that_of_the_newest_process() {
        let liveness = Liveness::new(1, Arc::default(), Arc::default());
        let after = |up_from, lower, upper| {
            liveness.update_clock(2, ClockBounds { lower, upper, up_from });
            liveness.clocks.get(&2).map(|it| (it.lower, it.upper)).unwrap()
        };
        assert_eq!(after(5, 10, Some(11)), (10, Some(11)));
        assert_eq!(after(5, 9, None), (9, Some(11)));
        assert_eq!(after(8, -70, None), (-70, None));
        assert_eq!(after(5, 10, Some(11)), (-70, None));
    }

    #[test]
    fn only_the_monitors_can_show_that_a_peers_word_of_our_death_is_false() {
        let liveness = Liveness::new(1, Arc::default(), Arc::default());
        liveness.record_you_died(9);
        assert_eq!(liveness.died_after(8, || true), Some(9));
        assert_eq!(liveness.died_after(9, || false), None);
        *liveness.told_at.lock() -= YOU_DIED_LIFETIME;
        assert_eq!(liveness.died_after(8, || false), Some(9));
        assert_eq!(liveness.died_after(8, || true), None);
    }
}
