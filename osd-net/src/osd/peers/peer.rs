//! [`Peer`]: one other OSD, with its addresses, its heartbeat state and its cluster session.

use std::fmt;
use std::sync::{Arc, Weak};

use osd_net_msgr::{Watched, clock};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use crate::osd::heartbeat::{
    Cause, FailureDetector, HeartbeatConfig, Networks, PeerEvent, PingTransport, RoundTrips,
};
use crate::rados::OsdAddrs;
use crate::{Connection, EntityAddr, EntityType, Messenger};

/// Another OSD, to which this one sends heartbeats.
///
/// A `Peer` is cheap to clone, and stays valid when that OSD restarts. Once the peer has been
/// removed from its [`OsdNetwork`](crate::OsdNetwork), it is down and has no connection.
#[derive(Clone)]
pub struct Peer(pub(super) Arc<PeerInner>);

pub(super) struct PeerInner {
    id: u32,
    /// The public address at which a standalone peer is asked for its other addresses.
    lookup_addr: Option<EntityAddr>,
    /// The addresses of the peer's present process. They change only while `state` is locked.
    pub(super) addrs: Watched<Option<OsdAddrs>>,
    state: Mutex<PeerState>,
    /// Wakes the task that polls the failure detector.
    pub(super) wake_detector: Notify,
    /// Wakes the address lookup, when the peer's status changes or the peer contacts us.
    pub(super) wake_addr_lookup: Notify,
    cluster_messenger: Weak<dyn Messenger>,
}

pub(crate) struct PeerState {
    pub(crate) detector: FailureDetector,
    /// The front and the back interface.
    pub(crate) interfaces: [InterfaceStats; 2],
    /// Why the latest lookup of a standalone peer's addresses failed.
    pub(crate) lookup_error: Option<String>,
    /// How often the peer has gone from up to down.
    pub(crate) failures: u64,
    /// Whether the embedder has asked for this peer. If so, it stays in the table even when it is
    /// not among the heartbeat peers that the OSD map gives.
    pub(super) is_requested: bool,
    is_removed: bool,
}

/// What the admin commands show about the heartbeats on one interface.
#[derive(Default)]
pub(crate) struct InterfaceStats {
    pub(crate) round_trips: RoundTrips,
    /// How the latest reply arrived.
    pub(crate) transport: Option<PingTransport>,
    /// Why the latest session ended. The next reply clears it.
    pub(crate) session_error: Option<String>,
    /// Why datagrams are not set up, although the network is RDMA.
    pub(crate) datagram_error: Option<String>,
}

impl Peer {
    pub(super) fn new(
        id: u32,
        lookup_addr: Option<EntityAddr>,
        config: &HeartbeatConfig,
        cluster_messenger: Weak<dyn Messenger>,
    ) -> Self {
        let seed = fastrand::u64(..);
        let state = PeerState {
            detector: FailureDetector::new(config.interval, config.grace, seed, clock::now()),
            interfaces: Default::default(),
            lookup_error: None,
            failures: 0,
            is_requested: false,
            is_removed: false,
        };
        Self(Arc::new(PeerInner {
            id,
            lookup_addr,
            addrs: Watched::default(),
            state: Mutex::new(state),
            wake_detector: Notify::new(),
            wake_addr_lookup: Notify::new(),
            cluster_messenger,
        }))
    }

    /// Returns the peer's OSD id.
    pub fn id(&self) -> u32 {
        self.0.id
    }

    /// Returns whether the peer answers heartbeats on both networks. A new peer is down until it
    /// has answered.
    pub fn is_up(&self) -> bool {
        let state = self.state();
        state.detector.is_up() && !state.is_removed
    }

    /// Returns the networks on which the peer has stopped answering heartbeats, unless the map shows it down.
    pub(crate) fn failing_networks(&self) -> Option<Networks> {
        let is_expected = self.addrs().is_some() || self.lookup_addr().is_some();
        match self.state().detector.status() {
            Some(PeerEvent::Down { networks, .. }) if is_expected => Some(networks),
            _ => None,
        }
    }

    /// Returns the peer's addresses. They are `None` until they have been learnt, and while the OSD
    /// map shows the peer down.
    pub fn addrs(&self) -> Option<OsdAddrs> {
        self.0.addrs.get()
    }

    /// Returns the lossless session with the peer on the cluster network, and starts to connect if
    /// there is none.
    ///
    /// The session outlasts missed heartbeats. It ends when the OSD map shows the peer down, or
    /// when the peer comes back at another cluster address.
    ///
    /// Returns `None` if the peer's addresses are unknown, if the peer has been removed, or if
    /// another OSD holds the session at its address.
    pub fn connection(&self) -> Option<Connection> {
        if self.state().is_removed {
            return None;
        }
        // The addresses stay locked while we connect. A concurrent `set_addrs` therefore waits,
        // and then finds this connection and marks it down.
        let messenger = self.0.cluster_messenger.upgrade()?;
        let connection = self
            .0
            .addrs
            .read(|addrs| Some(messenger.connection(EntityType::OSD, (*addrs)?.cluster)))?;
        // Another OSD may have claimed the address before we knew whose it is.
        let is_right_osd =
            connection.peer_name().is_none_or(|name| name.id() == i64::from(self.id()));
        is_right_osd.then_some(connection)
    }

    /// Marks the cluster session down: it ends at once, and its queued messages are discarded.
    pub fn disconnect(&self) {
        if let Some(addrs) = self.addrs() {
            self.mark_down(addrs.cluster);
        }
    }

    fn mark_down(&self, cluster_addr: EntityAddr) {
        if let Some(messenger) = self.0.cluster_messenger.upgrade() {
            messenger.mark_down(cluster_addr);
        }
    }

    /// Returns the public address that a standalone peer was added with.
    pub(crate) fn lookup_addr(&self) -> Option<EntityAddr> {
        self.0.lookup_addr
    }

    /// Locks the state. To give the failure detector input, use `update_state` instead.
    pub(crate) fn state(&self) -> MutexGuard<'_, PeerState> {
        self.0.state.lock()
    }

    /// Changes the state, and has the failure detector polled.
    pub(crate) fn update_state(&self, change: impl FnOnce(&mut PeerState)) {
        change(&mut self.state());
        self.0.wake_detector.notify_one();
    }

    /// Records that the peer has left the table, so that handles which the embedder still has show
    /// it down. The cluster session is not touched.
    pub(super) fn mark_removed(&self) {
        self.state().is_removed = true;
    }

    /// Switches to the addresses of the peer's new process, or to `None` if it has no process. This
    /// restarts the heartbeats, and marks the session with the old process down.
    pub(super) fn set_addrs(&self, new: Option<OsdAddrs>) {
        let mut state = self.state();
        let old = self.addrs();
        if new.is_some() && (old == new || state.is_removed) {
            return;
        }
        // The addresses and the detector change under one lock. Otherwise the failure reporter
        // could report the old process's failure against the new process's address.
        self.0.addrs.set(new);
        state.detector.handle_new_addrs(clock::now());
        state.interfaces = Default::default();
        if new.is_none() {
            state.detector.handle_failure_of_both(Cause::Withdrawn);
        }
        drop(state);
        self.0.wake_detector.notify_one();

        // A standalone peer may restart at the same cluster address. The session there may already
        // be with the new process, so it is kept.
        if let Some(old) = old
            && new.is_none_or(|new| new.cluster != old.cluster)
        {
            self.mark_down(old.cluster);
        }
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer(osd.{})", self.id())
    }
}
