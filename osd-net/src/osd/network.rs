//! [`OsdNetwork`], which owns and stops a running OSD.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::handle::{OsdHandle, Running};
use super::membership::Membership;
use super::peers::Peer;
use crate::process::admin::AdminSocket;
use crate::process::network::TaskGuard;
use crate::rados::{ClusterError, ClusterErrorKind, OsdAddrs};
use crate::{EntityAddr, Messenger};

/// Owns a running OSD: its four messengers, its heartbeats and its admin socket.
/// [`Network::osd`](crate::Network::osd) makes one, and its [`handle`](Self::handle) gives its maps and peers.
///
/// Dropping it marks all its connections down, and does not tell the monitors. Call
/// [`shutdown`](Self::shutdown) first for an orderly stop.
pub struct OsdNetwork {
    pub(super) handle: OsdHandle,
    pub(super) admin: Option<AdminSocket>,
    /// This is `None` for a standalone OSD, and after `shutdown`.
    pub(super) membership: Mutex<Option<Membership>>,
    /// In a cluster, this task puts each map into effect.
    pub(super) _epochs_task: Option<TaskGuard>,
    pub(super) public: Arc<dyn Messenger>,
    pub(super) running: Arc<Running>,
}

impl OsdNetwork {
    /// Returns the OSD's handle, which is the one that its builder gave.
    pub fn handle(&self) -> OsdHandle {
        self.handle.clone()
    }

    /// Returns the msgr2 addresses that peers are given. Of two families, it is the preferred one. The cluster
    /// address gets a new nonce each time that the OSD is marked down.
    pub fn addrs(&self) -> OsdAddrs {
        self.running.table.my_addrs()
    }

    /// Returns the admin socket, if the option `admin_socket` is set. An OSD in a cluster always has
    /// its commands, since `ceph tell` reaches them without a socket.
    pub fn admin_socket(&self) -> Option<&AdminSocket> {
        self.admin.as_ref()
    }

    /// Waits until the OSD serves no more, and returns why. The daemon should then call
    /// [`shutdown`](Self::shutdown) and exit.
    ///
    /// - [`ClusterErrorKind::Dismissed`]: the OSD is stopped, destroyed or purged, another process has taken
    ///   its id, it is marked down more often than `osd_max_markdown_count`, or the cluster needs a newer release.
    /// - [`ClusterErrorKind::Panicked`]: the service, a handler or a callback of this OSD has panicked. The
    ///   OSD answers no more requests or heartbeats, and has itself marked down.
    pub async fn must_stop(&self) -> ClusterError {
        self.handle.0.health.must_stop().await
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
        let added = match self.running.monitor {
            Some(_) => {
                Err("in a cluster the OSD map gives the peers: use `OsdHandle::peer`".into())
            }
            None => self.running.table.add_standalone(id, public),
        };
        added.map_err(|why| ClusterErrorKind::Config.because(why))
    }

    /// Stops the heartbeats to a peer, and marks its cluster session down. This causes no
    /// [`PeerEvent`](crate::PeerEvent). In a cluster, the next OSD map may bring the peer back.
    pub fn remove_peer(&self, id: u32) {
        self.running.table.remove(id);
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
        let membership = self.membership.lock().take();
        let marked_down = match membership {
            Some(membership) => membership.leave().await,
            None => Ok(()),
        };
        self.running.table.close();
        let [front, back] = &self.running.table.context.heartbeat_messengers;
        tokio::join!(
            self.public.shutdown(),
            self.running.table.cluster_messenger.shutdown(),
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
