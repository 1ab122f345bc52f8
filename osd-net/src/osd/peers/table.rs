//! The table of an OSD's peers. Adding a peer starts its heartbeat task, and removing it ends that.
//!
//! A standalone OSD fills the table with `add_standalone`. In a cluster, `change_map` fills it,
//! and `request_from_map` adds the OSDs that the embedder asks for.
//!
//! Locks are taken in this order: `map_update` or `exported_peers`, `entries`, and then a peer's state.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::PeerContext;
use super::heartbeat_task;
use super::peer::Peer;
use super::selection::select_heartbeat_peers;
use crate::osd::pgs::CurrentView;
use crate::process::network::TaskGuard;
use crate::rados::{OsdAddrs, OsdInfo, OsdMap};
use crate::{Connection, EntityAddr, EntityName, Messenger};

pub(crate) struct PeerTable {
    pub(crate) context: Arc<PeerContext>,
    pub(crate) cluster_messenger: Arc<dyn Messenger>,
    /// The addresses with which the OSD has started.
    my_addrs: OsdAddrs,
    view: Arc<CurrentView>,
    /// This is held while peers get addresses from the map, so that an older map's addresses can
    /// never overwrite a newer one's.
    map_update: Mutex<MapUpdate>,
    entries: Mutex<BTreeMap<u32, Entry>>,
    /// The peers that the latest export of the metrics has had.
    pub(super) exported_peers: Mutex<BTreeSet<u32>>,
}

#[derive(Default)]
struct MapUpdate {
    /// This is set at shutdown. A map that arrives later must add no peer.
    is_closed: bool,
}

struct Entry {
    peer: Peer,
    heartbeat_task: TaskGuard,
}

impl Entry {
    /// Stops the heartbeats, and leaves the cluster session as it is.
    fn stop(self) -> Peer {
        drop(self.heartbeat_task);
        self.peer.mark_removed();
        self.peer
    }

    /// Stops the heartbeats, and marks the cluster session down.
    fn stop_and_disconnect(self) {
        self.stop().set_addrs(None);
    }
}

impl PeerTable {
    /// Makes an empty table.
    pub(crate) fn new(
        context: PeerContext,
        cluster_messenger: Arc<dyn Messenger>,
        my_addrs: OsdAddrs,
        view: Arc<CurrentView>,
    ) -> Self {
        Self {
            context: Arc::new(context),
            cluster_messenger,
            my_addrs,
            view,
            map_update: Mutex::default(),
            entries: Mutex::default(),
            exported_peers: Mutex::default(),
        }
    }

    /// Returns this OSD's addresses. The one for the cluster changes each time that the OSD is marked down.
    pub(crate) fn my_addrs(&self) -> OsdAddrs {
        OsdAddrs {
            cluster: self.cluster_messenger.local_addr().unwrap_or(self.my_addrs.cluster),
            ..self.my_addrs
        }
    }

    /// Returns the id of this OSD.
    pub(crate) fn whoami(&self) -> u32 {
        self.context.name.id() as u32
    }

    pub(crate) fn get(&self, id: u32) -> Option<Peer> {
        Some(self.entries.lock().get(&id)?.peer.clone())
    }

    /// Returns all peers, in the order of their ids.
    pub(crate) fn all(&self) -> Vec<Peer> {
        self.entries.lock().values().map(|entry| entry.peer.clone()).collect()
    }

    /// Returns the first `count` peers whose ids follow `id`, wrapping around after the highest.
    pub(crate) fn after(&self, id: u32, count: usize) -> Vec<Peer> {
        let entries = self.entries.lock();
        let ring = entries.range((Excluded(id), Unbounded)).chain(entries.range(..id));
        ring.take(count).map(|(_, entry)| entry.peer.clone()).collect()
    }

    /// Returns the peer with this id, and adds it if necessary. A peer that has the id but another
    /// `lookup_addr` is replaced.
    fn get_or_add(&self, id: u32, lookup_addr: Option<EntityAddr>) -> Peer {
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.get(&id)
            && entry.peer.lookup_addr() == lookup_addr
        {
            return entry.peer.clone();
        }
        let context = &self.context;
        let cluster_messenger = Arc::downgrade(&self.cluster_messenger);
        let peer = Peer::new(id, lookup_addr, &context.config(), cluster_messenger);
        let heartbeat_task =
            context.for_heartbeats.spawn(heartbeat_task::run(context.clone(), peer.clone()));
        if let Some(replaced) = entries.insert(id, Entry { peer: peer.clone(), heartbeat_task }) {
            replaced.stop_and_disconnect();
        }
        peer
    }

    /// Adds a peer that will be asked for its addresses at `public`. This fails for our own id.
    pub(crate) fn add_standalone(&self, id: u32, public: EntityAddr) -> Result<Peer, String> {
        if id == self.whoami() {
            return Err(format!("this is osd.{id}: name another"));
        }
        Ok(self.get_or_add(id, Some(public)))
    }

    /// Adds an OSD of the map at the embedder's request, so that later maps keep it as a peer.
    /// Returns `None` for our own id, for one that the map lacks, and after a shutdown.
    pub(crate) fn request_from_map(&self, id: u32) -> Option<Peer> {
        let update = self.map_update.lock();
        let map = self.view.map();
        let info = map.osd(id).filter(|_| id != self.whoami() && !update.is_closed)?;
        let peer = self.get_or_add(id, None);
        let was_requested = std::mem::replace(&mut peer.state().is_requested, true);
        if !was_requested {
            peer.set_addrs(self.addrs_if_up(info));
        }
        Some(peer)
    }

    /// Chooses the heartbeat peers for a new OSD map, and gives each peer its addresses from it. `publish`
    /// puts the map into effect, and is called here so that nobody can get a peer of the older one afterwards.
    ///
    /// No peers are chosen until the OSD `has_been_up`, since they would only tell it that it is down.
    pub(crate) fn change_map(&self, map: &OsdMap, has_been_up: bool, publish: impl FnOnce()) {
        let (update, old) = (self.map_update.lock(), self.view.map());
        publish();
        if update.is_closed || old.epoch() == map.epoch() {
            return;
        }
        self.close_sessions_of_down_osds(&old, map);

        let up: Vec<_> = map.up_osds().filter(|_| has_been_up).collect();
        let selected = select_heartbeat_peers(&up, self.whoami(), self.context.config().min_peers);
        for id in &selected {
            self.get_or_add(*id, None);
        }
        for peer in self.all() {
            let Some(info) = map.osd(peer.id()) else {
                self.remove(peer.id());
                continue;
            };
            peer.set_addrs(self.addrs_if_up(info));
            // A peer that is failing stays, since removing it would cancel our failure report.
            if peer.is_up() && !selected.contains(&peer.id()) {
                self.remove_unless_requested(peer.id());
            }
        }
    }

    /// The map keeps the last addresses of an OSD that is down, but nothing should be sent there.
    fn addrs_if_up(&self, info: &OsdInfo) -> Option<OsdAddrs> {
        info.addrs_towards(self.my_addrs).filter(|_| info.up)
    }

    /// Ends the cluster session with each process that has gone down between two maps, whether or
    /// not it is a peer. A lossless session would otherwise dial its address for ever.
    fn close_sessions_of_down_osds(&self, old: &OsdMap, new: &OsdMap) {
        let is_same_boot = |a: &OsdInfo, b: &OsdInfo| (a.up, a.up_from) == (b.up, b.up_from);
        // A process that has booted again at its old addresses may already have a new session.
        let is_still_up = |id, info: &OsdInfo| {
            new.osd(id)
                .is_some_and(|now| now.up && now.cluster_addr_vec() == info.cluster_addr_vec())
        };
        let replaced = old.osds().filter(|(id, info)| info.up && !is_still_up(*id, info));
        // Epochs may have been skipped, in which an OSD came and went.
        let came_and_went = new.osds().filter(|(id, info)| {
            !info.up && !old.osd(*id).is_some_and(|was| is_same_boot(was, info))
        });
        for (_, info) in replaced.chain(came_and_went) {
            info.cluster_addr_vec().msgr2().for_each(|addr| self.cluster_messenger.mark_down(addr));
        }
    }

    /// Returns whether the OSD on this connection claims a cluster address that belongs to another peer.
    ///
    /// Lossless sessions are found by the peer's address. cephx proves a peer's name, but the address
    /// is only what the peer claims, so a wrong claim would divert the messages for another OSD.
    pub(crate) fn has_anothers_addr(&self, connection: &Connection) -> bool {
        let mut owners = self.all();
        owners.retain(|peer| peer.addrs().is_some_and(|it| it.cluster == connection.peer_addr()));
        let is_owner = |peer: &Peer| connection.peer_name() == Some(EntityName::osd(peer.id()));
        !owners.is_empty() && !owners.iter().any(is_owner)
    }

    /// Returns whether at least a third of the peers that have addresses are up, which is Ceph's
    /// rule for booting. An OSD that booted with a network cut would only be marked down again.
    pub(crate) fn is_healthy(&self) -> bool {
        let mut peers = self.all();
        peers.retain(|peer| peer.addrs().is_some());
        3 * peers.iter().filter(|peer| peer.is_up()).count() >= peers.len()
    }

    /// Removes a peer, and marks its cluster session down. Returns whether there was such a peer.
    pub(crate) fn remove(&self, id: u32) -> bool {
        let entry = self.entries.lock().remove(&id);
        entry.map(Entry::stop_and_disconnect).is_some()
    }

    /// Removes a peer that the embedder has not asked for. Its cluster session stays, because the
    /// peer may have opened that for its own use.
    fn remove_unless_requested(&self, id: u32) {
        let mut entries = self.entries.lock();
        if entries.get(&id).is_some_and(|entry| !entry.peer.state().is_requested)
            && let Some(entry) = entries.remove(&id)
        {
            entry.stop();
        }
    }

    /// Removes all peers, and stops following the map. The peers' cluster sessions stay, so that the
    /// messenger can flush them.
    pub(crate) fn close(&self) {
        self.map_update.lock().is_closed = true;
        let entries = std::mem::take(&mut *self.entries.lock());
        for entry in entries.into_values() {
            entry.stop();
        }
    }
}

impl Drop for PeerTable {
    fn drop(&mut self) {
        self.close();
    }
}
