//! The peer table: each OSD that this one deals with, once.

mod commands;
mod event;
mod inquiry;
mod liaison;
mod name_check;
mod peer;
mod vigil;

use std::collections::BTreeMap;
use std::sync::Arc;

use osd_net_msgr::driver::WorkerView;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use self::commands::register_commands;
pub use self::event::{Cause, Networks, PeerEvent};
pub(crate) use self::inquiry::Doorman;
pub(crate) use self::liaison::liaise;
#[cfg(feature = "testing")]
pub(crate) use self::liaison::ring;
pub(crate) use self::name_check::NameCheck;
pub use self::peer::Peer;
use crate::cluster::{OsdAddrs, OsdMap};
use crate::heartbeat::{Pulse, Station};
use crate::network::Task;
use crate::{EntityAddr, EntityName, Messenger, Network};

pub(crate) type OnEvent = Box<dyn Fn(&Peer, PeerEvent) + Send + Sync>;

/// What every peer's task needs.
pub(crate) struct Context {
    pub network: Network,
    pub workers: Vec<WorkerView>,
    pub name: EntityName,
    pub stations: [Station; 2],
    pub pulse: Pulse,
    pub fast_fail: bool,
    pub on_event: OnEvent,
    /// Told at each event.
    pub judged: Notify,
}

pub(crate) struct Table {
    pub context: Arc<Context>,
    pub cluster: Arc<dyn Messenger>,
    /// Our own.
    pub addrs: OsdAddrs,
    /// The latest that was followed. It is held while the table is changed to fit it.
    pub map: Mutex<Arc<OsdMap>>,
    pub entries: Mutex<BTreeMap<u32, (Peer, Task)>>,
}

impl Table {
    pub fn own_id(&self) -> u32 {
        self.context.name.id() as u32
    }

    pub fn get(&self, id: u32) -> Option<Peer> {
        Some(self.entries.lock().get(&id)?.0.clone())
    }

    pub fn all(&self) -> Vec<Peer> {
        self.entries.lock().values().map(|(peer, _)| peer.clone()).collect()
    }

    /// The peer with this number, which is asked at `contact` for its addresses, or given them.
    pub fn add(&self, id: u32, contact: Option<EntityAddr>) -> Peer {
        let mut entries = self.entries.lock();
        if let Some((peer, _)) = entries.get(&id).filter(|(peer, _)| peer.0.contact == contact) {
            return peer.clone();
        }
        let peer = Peer::new(id, contact, &self.context.pulse, Arc::downgrade(&self.cluster));
        let task = self.context.network.spawn(vigil::keep(self.context.clone(), peer.clone()));
        entries.insert(id, (peer.clone(), task)).into_iter().for_each(dismiss);
        peer
    }

    pub fn add_standalone(&self, id: u32, public: EntityAddr) -> Result<Peer, String> {
        let peer = (id != self.own_id()).then(|| self.add(id, Some(public)));
        peer.ok_or_else(|| format!("this is osd.{id}: name another"))
    }

    /// Whether a third of the peers that should answer do, as in Ceph. An OSD that booted with a
    /// network cut would only be marked down again.
    pub fn hears_enough(&self) -> bool {
        let peers: Vec<_> = self.all().into_iter().filter(|peer| peer.addrs().is_some()).collect();
        3 * peers.iter().filter(|peer| peer.is_up()).count() >= peers.len()
    }

    /// Empties the table, and leaves the cluster sessions to their messenger.
    pub fn stop_watching(&self) {
        let entries = std::mem::take(&mut *self.entries.lock());
        entries.into_values().for_each(|(peer, _)| peer.0.state.lock().removed = true);
    }

    /// Says whether it was there.
    pub fn remove(&self, id: u32) -> bool {
        let entry = self.entries.lock().remove(&id);
        entry.map(dismiss).is_some()
    }

    /// Stops the heartbeats to a peer that the embedder has no use for. A session that the peer
    /// itself began stays.
    pub fn forget_unwanted(&self, id: u32) {
        let mut entries = self.entries.lock();
        if entries.get(&id).is_some_and(|(peer, _)| !peer.0.state.lock().wanted) {
            entries
                .remove(&id)
                .into_iter()
                .for_each(|(peer, _)| peer.0.state.lock().removed = true);
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.stop_watching();
    }
}

fn dismiss((peer, task): (Peer, Task)) {
    drop(task);
    peer.0.state.lock().removed = true;
    peer.move_to(None);
}
