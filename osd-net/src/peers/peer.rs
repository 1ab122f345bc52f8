use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::cluster::OsdAddrs;
use crate::heartbeat::watch::{Side, Via, Watch};
use crate::heartbeat::{Pulse, RoundTrips};
use crate::{Cause, Connection, EntityAddr, EntityType, Messenger};

/// Another OSD, which this one sends heartbeats to. It is cheap to clone, and follows the OSD
/// through restarts. Once it has left the table, it is down and has no connection.
#[derive(Clone)]
pub struct Peer(pub(crate) Arc<Entry>);

pub(crate) struct Entry {
    pub id: u32,
    /// The public address at which a standalone peer is asked for its others.
    pub contact: Option<EntityAddr>,
    pub addrs: watch::Sender<Option<OsdAddrs>>,
    pub state: Mutex<State>,
    /// Told when the watch has news.
    pub stirred: Notify,
    /// Told when the peer goes down or shows itself, so that it is asked for its addresses.
    pub roused: Notify,
    cluster: Weak<dyn Messenger>,
}

pub(crate) struct State {
    pub watch: Watch,
    pub paths: [PathNotes; 2],
    /// Why its addresses could not be learnt.
    pub trouble: Option<String>,
    /// How often it has gone down after it was up.
    pub failures: u64,
    /// Whether the embedder has asked for it, so that it stays whatever its place in the map.
    pub wanted: bool,
    pub removed: bool,
}

/// What an operator would want to know of one network.
#[derive(Default)]
pub(crate) struct PathNotes {
    pub round_trips: RoundTrips,
    /// What carried the latest reply.
    pub via: Option<Via>,
    /// Why the latest session ended, until a later one works.
    pub fault: Option<String>,
    /// Why an RDMA network has no datagrams.
    pub no_lane: Option<String>,
}

impl Peer {
    pub(super) fn new(
        id: u32,
        contact: Option<EntityAddr>,
        pulse: &Pulse,
        cluster: Weak<dyn Messenger>,
    ) -> Self {
        let watch = Watch::new(pulse.interval, pulse.grace, fastrand::u64(..), Instant::now());
        let (paths, addrs, stirred, roused) = Default::default();
        let state =
            State { watch, paths, trouble: None, failures: 0, wanted: false, removed: false };
        Self(Arc::new(Entry {
            id,
            contact,
            addrs,
            state: Mutex::new(state),
            stirred,
            roused,
            cluster,
        }))
    }

    /// Its number.
    pub fn id(&self) -> u32 {
        self.0.id
    }

    /// Whether it answers on both networks. A new peer is down until it has.
    pub fn is_up(&self) -> bool {
        let state = self.0.state.lock();
        state.watch.is_up() && !state.removed
    }

    /// The addresses that it publishes, while they are known.
    pub fn addrs(&self) -> Option<OsdAddrs> {
        *self.0.addrs.borrow()
    }

    /// The lossless session with it on the cluster network, which is dialled if there is none.
    /// It outlasts missed heartbeats, and ends when the peer's addresses are withdrawn.
    pub fn connection(&self) -> Option<Connection> {
        if self.0.state.lock().removed {
            return None;
        }
        // Held, so that a withdrawal finds the connection that is made here.
        let addrs = self.0.addrs.borrow();
        let connection =
            self.0.cluster.upgrade()?.connection(EntityType::OSD, addrs.as_ref()?.cluster);
        // Another OSD may have claimed the address before we knew whose it is.
        connection
            .peer_name()
            .is_none_or(|name| name.id() == i64::from(self.id()))
            .then_some(connection)
    }

    /// Ends that session at once, and discards what it had queued.
    pub fn disconnect(&self) {
        self.disconnect_from(self.addrs());
    }

    fn disconnect_from(&self, addrs: Option<OsdAddrs>) {
        if let Some((cluster, addrs)) = self.0.cluster.upgrade().zip(addrs) {
            cluster.mark_down(addrs.cluster);
        }
    }

    /// Follows it to the addresses of a new process, or to none.
    pub(super) fn move_to(&self, addrs: Option<OsdAddrs>) {
        let mut state = self.0.state.lock();
        let before = self.addrs();
        if addrs.is_some() && (before == addrs || state.removed) {
            return;
        }
        // Under the lock, so that nobody takes the old process's failure for the new one's.
        self.0.addrs.send_replace(addrs);
        state.watch.begin_again(Instant::now());
        state.paths = Default::default();
        if addrs.is_none() {
            Side::BOTH.into_iter().for_each(|side| state.watch.fail(side, Cause::Withdrawn));
        }
        drop(state);
        self.0.stirred.notify_one();
        // A standalone peer may keep its cluster address, and be in a new session there already.
        self.disconnect_from(
            before.filter(|old| addrs.is_none_or(|new| new.cluster != old.cluster)),
        );
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.0.state.lock());
        self.0.stirred.notify_one();
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer(osd.{})", self.id())
    }
}
