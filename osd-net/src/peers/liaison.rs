//! In a cluster: fills the table from the OSD map, and reports failures to the monitors.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Peer, Table};
use crate::cluster::messages::{self, Testimony};
use crate::cluster::{Feed, OsdMap};
use crate::heartbeat::watch::Side;
use crate::{Cause, Connection, EntityAddr};

/// A failure can change its cause without an event.
const REVIEW: Duration = Duration::from_secs(1);

/// What the monitor of one session has been told of each peer.
#[derive(Default)]
struct Told {
    session: u64,
    failures: HashMap<u32, (EntityAddr, Cause)>,
}

pub(crate) async fn liaise(table: Weak<Table>, mut feed: Feed, neighbours: usize) {
    let (mut told, mut epoch) = (Told::default(), 0);
    while let Some(table) = table.upgrade() {
        let (map, monitor) = feed.latest();
        if std::mem::replace(&mut epoch, map.epoch()) != epoch {
            table.follow(&map, neighbours);
        }
        monitor.iter().for_each(|monitor| told.update(&table, &map, monitor));
        let context = Arc::clone(&table.context);
        drop(table);
        tokio::select! {
            () = feed.changed() => {}
            () = context.judged.notified() => {}
            () = tokio::time::sleep(REVIEW) => {}
        }
    }
}

impl Table {
    /// Without placement groups to go by, it picks its peers by their numbers.
    pub(crate) fn follow(&self, map: &Arc<OsdMap>, neighbours: usize) {
        let mut followed = self.map.lock();
        *followed = map.clone();
        self.context.stations.iter().for_each(|it| *it.responder.map.lock() = map.clone());
        let ring = ring(&map.up_osds().collect::<Vec<_>>(), self.own_id(), neighbours);
        ring.iter().for_each(|id| _ = self.add(*id, None));
        for peer in self.all() {
            match map.osd(peer.id()) {
                None => _ = self.remove(peer.id()),
                Some(info) => {
                    peer.move_to(info.addrs.filter(|_| info.up));
                    // One that fails stays until the map shows it down, or its report would be taken back.
                    if peer.is_up() && !ring.contains(&peer.id()) {
                        self.forget_unwanted(peer.id());
                    }
                }
            }
        }
    }

    /// A peer of the map that the embedder has asked for.
    pub(crate) fn adopt(&self, id: u32) -> Option<Peer> {
        let map = self.map.lock();
        let info = map.osd(id).filter(|_| id != self.own_id())?;
        let peer = self.add(id, None);
        let was_wanted = std::mem::replace(&mut peer.0.state.lock().wanted, true);
        if !was_wanted {
            peer.move_to(info.addrs.filter(|_| info.up));
        }
        Some(peer)
    }
}

/// `count` of the `up` OSDs, which are in order. They are the first at or after even steps through
/// the numbers: those that are close are mostly on one host, and the monitors want reports from
/// several. So an OSD that comes or goes changes few others' peers.
pub(crate) fn ring(up: &[u32], us: u32, count: usize) -> BTreeSet<u32> {
    let (mut ring, span) =
        (BTreeSet::new(), u64::from(up.last().map_or(us, |last| us.max(*last))) + 1);
    for step in 0..count.min(up.len()) as u64 {
        let from = (u64::from(us) + 1 + step * span / count as u64) % span;
        let (before, after) = up.split_at(up.partition_point(|id| u64::from(*id) < from));
        let next = after.iter().chain(before).find(|id| **id != us && !ring.contains(*id));
        ring.extend(next.copied());
    }
    ring
}

impl Told {
    fn update(&mut self, table: &Table, map: &OsdMap, monitor: &Connection) {
        if std::mem::replace(&mut self.session, monitor.id()) != monitor.id() {
            self.failures.clear();
        }
        let mut before = std::mem::take(&mut self.failures);
        let testify =
            |osd, addr, word| _ = monitor.try_send(messages::failure(map, osd, addr, word));
        for peer in table.all() {
            let state = peer.0.state.lock();
            let failure = Side::BOTH.into_iter().filter_map(|side| state.watch.failure(side)).max();
            let Some((addrs, (cause, silence))) = peer.addrs().zip(failure) else { continue };
            drop(state);
            let report = (addrs.public, cause);
            if before.remove(&peer.id()) != Some(report) {
                let word = if cause == Cause::Silent {
                    Testimony::Silent(silence)
                } else {
                    Testimony::Refuses
                };
                testify(peer.id(), addrs.public, word);
            }
            self.failures.insert(peer.id(), report);
        }
        // The monitors ignore this for an OSD that is down by now.
        before.into_iter().for_each(|(osd, (addr, _))| testify(osd, addr, Testimony::Alive));
    }
}

#[cfg(test)]
mod tests {
    use super::ring;

    #[test]
    fn the_ring_wraps_and_leaves_us_out() {
        assert_eq!(ring(&[0, 1, 2, 5, 7, 8, 9], 1, 3), [2, 5, 8].into());
        assert_eq!(ring(&[0, 1, 2, 7, 8, 9], 1, 3), [2, 7, 8].into());
        assert_eq!(ring(&[0, 2], 1, 10), [0, 2].into());
        assert_eq!(ring(&[1], 1, 10), [].into());
    }
}
