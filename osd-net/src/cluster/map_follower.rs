//! [`MapFollower`], which turns the messages of maps into one map after another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use osd_net_msgr::log_limited;
use tokio::sync::mpsc;

use super::mon_session::{MonSession, ReceivedMaps, request_osd_maps};
use crate::Connection;
use crate::rados::mon::Extent;
use crate::rados::{EncodedMap, EncodedOsdMaps, OsdMap};

/// Gives its owner each OSD map in turn, and asks the monitors for those that are missing.
///
/// The owner awaits [`receive`](Self::receive), and takes each [`next_map`](Self::next_map). If the follower
/// [has caught up](Self::has_caught_up), it then puts the last into effect and calls
/// [`confirm`](Self::confirm).
pub(crate) struct MapFollower {
    session: Arc<MonSession>,
    queue: mpsc::Receiver<ReceivedMaps>,
    received: VecDeque<ReceivedMaps>,
    /// The last map that was given, to which the next change applies.
    map: Arc<OsdMap>,
    /// The oldest and the newest epoch that the monitors are known to have.
    monitors_have: (u32, u32),
    /// The id of the session that brings each new map unasked.
    continuous_session: Option<u64>,
    /// The id of the session that was last asked for one message of maps, and the first epoch asked for.
    requested: Option<(u64, u32)>,
}

impl MapFollower {
    pub(super) fn new(session: Arc<MonSession>, queue: mpsc::Receiver<ReceivedMaps>) -> Self {
        Self {
            map: session.purpose.first_map().cloned().unwrap_or_default(),
            session,
            queue,
            received: VecDeque::new(),
            monitors_have: (0, 0),
            continuous_session: None,
            requested: None,
        }
    }

    /// Waits for messages of maps, and takes all that have arrived. It can be cancelled.
    pub(crate) async fn receive(&mut self) {
        let mut messages = Vec::new();
        self.queue.recv_many(&mut messages, usize::MAX).await;
        self.received.extend(messages);
    }

    /// Returns the last map that was given.
    pub(crate) fn map(&self) -> &Arc<OsdMap> {
        &self.map
    }

    /// Advances to the next map among those received, and returns its encoding. Any that come out of turn
    /// are left, since the subscription brings each epoch in order.
    pub(crate) fn next_map(&mut self) -> Option<EncodedMap> {
        while let Some((monitor, maps)) = self.received.pop_front() {
            let next = match &monitor {
                Some(monitor) => self.next_from_monitor(monitor, &maps),
                // The first maps must come from the monitors.
                None => maps
                    .map_after(&self.map)
                    .ok()
                    .flatten()
                    .filter(|_| self.monitors_have.1 > 0 && self.map.epoch() > 0),
            };
            if let Some((map, encoded)) = next {
                debug_assert!(map.epoch() > self.map.epoch());
                self.session.next_epoch.store(map.epoch().saturating_add(1), Ordering::Relaxed);
                self.map = Arc::new(map);
                self.received.push_front((monitor, maps));
                return Some(encoded);
            }
        }
        None
    }

    fn next_from_monitor(
        &mut self,
        monitor: &Connection,
        maps: &EncodedOsdMaps,
    ) -> Option<(OsdMap, EncodedMap)> {
        self.monitors_have = (maps.oldest, maps.newest);
        match maps.map_after(&self.map) {
            Ok(Some(next)) => return Some(next),
            Ok(None) => self.request_more(monitor),
            Err(error) if maps.has_incremental_after(&self.map) => {
                let epoch = self.map.epoch();
                log_limited!(
                    WARN,
                    "fetching the whole OSD map, since the change after epoch {epoch} is of no use: {error}"
                );
                self.continuous_session = None;
                request_osd_maps(monitor, 0, Extent::OneMessage);
            }
            Err(error) => self.session.fail_session(monitor, &error.into()),
        }
        None
    }

    /// Asks for the maps after ours. A monitor would send a continuous subscriber its whole history at
    /// once, so that subscription waits until we have caught up.
    fn request_more(&mut self, monitor: &Connection) {
        let next_epoch = self.map.epoch().saturating_add(1);
        if self.continuous_session == Some(monitor.id()) {
            return;
        }
        if self.map.epoch() >= self.monitors_have.1 {
            self.continuous_session = Some(monitor.id());
            request_osd_maps(monitor, next_epoch, Extent::Continuous);
        } else if self.requested != Some((monitor.id(), next_epoch)) {
            self.requested = Some((monitor.id(), next_epoch));
            request_osd_maps(monitor, next_epoch, Extent::OneMessage);
        }
    }

    /// Returns whether the last map is the monitors' newest. Nobody may act on an older one.
    pub(crate) fn has_caught_up(&self) -> bool {
        (1..=self.map.epoch()).contains(&self.monitors_have.1)
    }

    /// Tells the monitor client that the last map is in effect.
    pub(crate) fn confirm(&self) {
        self.session.state.update(|state| {
            (state.fsid, state.oldest_epoch) = (Some(self.map.fsid()), self.monitors_have.0);
        });
    }
}
