//! [`OsdNetwork`], the handle of a running OSD's network.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::admin::AdminSocket;
use crate::membership::{Membership, MembershipView};
use crate::messages::{ClusterError, OsdAddrs};
use crate::monitor::Monitor;
use crate::network::TaskGuard;
use crate::peers::{Peer, PeerTable};
use crate::{EntityAddr, Messenger};

/// An OSD's four messengers, its peers with their heartbeats, and its admin socket.
/// [`Network::osd`](crate::Network::osd) makes one.
///
/// Dropping it marks all its connections down, and does not tell the monitors. Call
/// [`shutdown`](Self::shutdown) first for an orderly stop.
pub struct OsdNetwork {
    pub(super) admin: Option<AdminSocket>,
    /// This is `None` for a standalone OSD.
    pub(super) cluster: Option<(Monitor, MembershipView)>,
    /// This is `None` for a standalone OSD, and after `shutdown`.
    pub(super) joined: Mutex<Option<Joined>>,
    pub(super) public: Arc<dyn Messenger>,
    pub(super) table: Arc<PeerTable>,
}

/// The tasks that run while an OSD is a member of a cluster.
pub(super) struct Joined {
    pub(super) _failure_reporter: TaskGuard,
    pub(super) membership: Membership,
}

impl OsdNetwork {
    /// Returns the msgr2 addresses that peers are given. Of two families, it is the preferred one.
    pub fn addrs(&self) -> OsdAddrs {
        self.table.my_addrs
    }

    /// Returns the messenger for clients, whose sessions are lossy and throttled.
    pub fn public(&self) -> &dyn Messenger {
        &*self.public
    }

    /// Returns the messenger for other OSDs, whose sessions are lossless.
    pub fn cluster(&self) -> &dyn Messenger {
        &*self.table.cluster_messenger
    }

    /// Returns the admin socket, if the option `admin_socket` is set. An OSD in a cluster always has
    /// its commands, since `ceph tell` reaches them without a socket.
    pub fn admin_socket(&self) -> Option<&AdminSocket> {
        self.admin.as_ref()
    }

    /// Returns the monitor client, if the OSD has joined a cluster.
    pub fn monitor(&self) -> Option<&Monitor> {
        Some(&self.cluster.as_ref()?.0)
    }

    /// Waits until the cluster has no more place for this process, and returns why. The OSD boots no
    /// more, so the daemon should then call [`shutdown`](Self::shutdown) and exit.
    ///
    /// That is when the OSD is stopped, destroyed or purged, when another process takes its id, when
    /// it is marked down more often than `osd_max_markdown_count`, or when the cluster needs a newer
    /// release. For a standalone OSD this waits for ever.
    pub async fn must_stop(&self) -> ClusterError {
        match &self.cluster {
            Some((_, membership)) => membership.must_stop().await,
            None => std::future::pending().await,
        }
    }

    /// Returns the peers that the OSD sends heartbeats to, in the order of their ids.
    pub fn peers(&self) -> Vec<Peer> {
        self.table.all()
    }

    /// Returns the first `count` peers whose ids follow `id`, wrapping around after the highest.
    /// The peer `id` itself is left out, and the list is shorter if there are too few peers.
    ///
    /// Unlike [`peers`](Self::peers), this does not copy the whole table, so it suits a choice of
    /// replicas that is made for every request.
    pub fn peers_after(&self, id: u32, count: usize) -> Vec<Peer> {
        self.table.after(id, count)
    }

    /// Returns the peer with this id, if there is one.
    ///
    /// In a cluster, `id` may be any other OSD of the map. That OSD gets heartbeats from then on,
    /// in addition to those that `osd_heartbeat_min_peers` selects.
    pub fn peer(&self, id: u32) -> Option<Peer> {
        match self.monitor() {
            Some(_) => self.table.request_from_map(id),
            None => self.table.get(id),
        }
    }

    /// Adds the standalone osd-net daemon at this public address as a peer. It replaces a peer that
    /// has the same id at another address.
    ///
    /// The daemon need not be running yet. It is asked for its other addresses until it is up, and
    /// again whenever it goes down.
    ///
    /// # Errors
    /// Fails if `id` is this OSD's own, or if this OSD is in a cluster, whose map gives the peers.
    pub fn add_peer(&self, id: u32, public: EntityAddr) -> Result<Peer, ClusterError> {
        if self.cluster.is_some() {
            return Err(ClusterError(
                "in a cluster the OSD map gives the peers: use `peer`".into(),
            ));
        }
        self.table.add_standalone(id, public).map_err(ClusterError)
    }

    /// Stops the heartbeats to a peer, and marks its cluster session down. This causes no
    /// [`PeerEvent`](crate::PeerEvent). In a cluster, the next OSD map may bring the peer back.
    pub fn remove_peer(&self, id: u32) {
        self.table.remove(id);
    }

    /// Asks the monitors to mark the OSD down, stops the heartbeats, and shuts the messengers down.
    ///
    /// Replies that are already queued are still sent. A request that has not been answered by then
    /// can no longer be.
    ///
    /// # Errors
    /// Fails if no monitor has marked the OSD down within 5 s, so that its peers will have to
    /// report it. The messengers are shut down all the same.
    pub async fn shutdown(&self) -> Result<(), ClusterError> {
        let joined = self.joined.lock().take();
        let marked_down = match joined {
            Some(Joined { membership, .. }) => membership.leave().await,
            None => Ok(()),
        };
        self.table.close();
        let [front, back] = &self.table.context.heartbeat_messengers;
        tokio::join!(
            self.public.shutdown(),
            self.table.cluster_messenger.shutdown(),
            front.messenger.shutdown(),
            back.messenger.shutdown(),
        );
        marked_down
    }
}

impl fmt::Debug for OsdNetwork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OsdNetwork({} at {})", self.public.name(), self.addrs().public)
    }
}
