//! The whole network of one OSD.

mod builder;

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

pub use self::builder::{OsdBuilder, StartError};
use crate::cluster::{ClusterError, Membership, Monitor, OsdAddrs};
use crate::network::Task;
use crate::peers::Table;
use crate::{AdminSocket, EntityAddr, Messenger, Peer};

/// An OSD's four messengers, its peers with their heartbeats, and its admin socket.
/// [`Network::osd`](crate::Network::osd) makes one.
///
/// Dropping it marks its connections down; [`shutdown`](Self::shutdown) flushes them first.
pub struct OsdNetwork {
    admin: Option<AdminSocket>,
    monitor: Option<Monitor>,
    in_cluster: Mutex<Option<(Task, Membership)>>,
    public: Arc<dyn Messenger>,
    table: Arc<Table>,
}

impl OsdNetwork {
    /// The addresses that it listens on.
    pub fn addrs(&self) -> OsdAddrs {
        self.table.addrs
    }

    /// The messenger for clients, whose sessions are lossy and throttled.
    pub fn public(&self) -> &dyn Messenger {
        &*self.public
    }

    /// The messenger for other OSDs, whose sessions are lossless.
    pub fn cluster(&self) -> &dyn Messenger {
        &*self.table.cluster
    }

    /// The socket that `admin_socket` names.
    pub fn admin_socket(&self) -> Option<&AdminSocket> {
        self.admin.as_ref()
    }

    /// Its monitor client, if it has joined a cluster.
    pub fn monitor(&self) -> Option<&Monitor> {
        self.monitor.as_ref()
    }

    /// The peers that it sends heartbeats to, by number.
    pub fn peers(&self) -> Vec<Peer> {
        self.table.all()
    }

    /// One peer. In a cluster it may be any other OSD of the map, which is watched from now on.
    pub fn peer(&self, id: u32) -> Option<Peer> {
        match self.monitor() {
            Some(_) => self.table.adopt(id),
            None => self.table.get(id),
        }
    }

    /// Watches the standalone osd-net daemon at this public address, in place of any other peer
    /// with that number. It is asked there for its other addresses, and again after a restart.
    ///
    /// It fails for our own number, and in a cluster, whose map gives the peers.
    pub fn add_peer(&self, id: u32, public: EntityAddr) -> Result<Peer, ClusterError> {
        if self.monitor.is_some() {
            return Err(ClusterError(
                "in a cluster the OSD map gives the peers: use `peer`".into(),
            ));
        }
        self.table.add_standalone(id, public).map_err(ClusterError)
    }

    /// Stops watching a peer, and ends the session with it. There is no event for that.
    /// In a cluster, the next map may bring it back.
    pub fn remove_peer(&self, id: u32) {
        self.table.remove(id);
    }

    /// Leaves the cluster, stops the heartbeats, and shuts the messengers down. An error means that
    /// no monitor has marked the OSD down, so that its peers will have to.
    ///
    /// Replies that are queued still go. A request that is not answered by now cannot be.
    pub async fn shutdown(&self) -> Result<(), ClusterError> {
        let in_cluster = self.in_cluster.lock().take();
        let left = match in_cluster {
            Some((_, membership)) => membership.leave().await,
            None => Ok(()),
        };
        self.table.stop_watching();
        let [front, back] =
            self.table.context.stations.each_ref().map(|it| it.messenger.shutdown());
        tokio::join!(self.public.shutdown(), self.table.cluster.shutdown(), front, back);
        left
    }
}

impl fmt::Debug for OsdNetwork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OsdNetwork({} at {})", self.public.name(), self.addrs().public)
    }
}
