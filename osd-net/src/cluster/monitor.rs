//! [`Monitor`], with which a client logs in to a cluster.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use osd_net_msgr::Watched;
use tokio::sync::futures::Notified;

use super::discovery::find_monitors;
use super::map_follower::MapFollower;
use super::map_source::MapSource;
use super::mon_client::MonClient;
use super::mon_session::Purpose;
use crate::EntityName;
use crate::process::network::{Network, TaskGuard};
use crate::rados::{ClusterError, OsdMap};

/// A client of the cluster's monitors, like Ceph's `MonClient`. It keeps a session with one of
/// them, keeps the OSD map current, and renews the tickets that the [`Network`]'s messengers use.
///
/// Clones share the session, which ends when the last of them is dropped. A process needs only one
/// monitor client.
#[derive(Clone)]
pub struct Monitor {
    pub(crate) client: MonClient,
    map: Arc<Watched<Arc<OsdMap>>>,
    _map_task: Arc<TaskGuard>,
}

impl Monitor {
    /// Authenticates as a client with a monitor of `mon_host` or of DNS, and waits for the monitor map and
    /// the OSD map.
    ///
    /// From this call on, the network's messengers accept only tickets that the monitors issued,
    /// and no longer a key that is merely in the local keyring.
    ///
    /// # Errors
    /// Fails if no monitor can be found, if every monitor refuses the key, or if the maps
    /// have not arrived within `client_mount_timeout`.
    pub async fn connect(network: &Network) -> Result<Self, ClusterError> {
        let mon_host = find_monitors(network).await?;
        let (client, follower) = MonClient::start(network, mon_host, Purpose::Client);
        let map = Arc::<Watched<_>>::default();
        let _map_task = Arc::new(network.spawn(publish_maps(follower, map.clone())));
        client.wait_until_ready().await?;
        Ok(Self { client, map, _map_task })
    }

    /// Returns the name that this client's messengers must use towards OSDs: `client.` and the
    /// global id that the monitors assigned.
    ///
    /// Without cephx there is no global id, and each call returns a new random name.
    pub fn client_name(&self) -> EntityName {
        // No OSD checks the name without cephx. It only has to differ from those of other clients.
        let id = self.client.global_id().unwrap_or_else(|| fastrand::u64(1 << 40..1 << 62));
        EntityName::client(id as i64)
    }

    /// Returns whether there is a session with a monitor now. Without one, the map grows stale and the tickets expire.
    pub fn is_connected(&self) -> bool {
        self.client.session().is_some()
    }

    /// Returns the newest OSD map that has arrived.
    pub fn osd_map(&self) -> Arc<OsdMap> {
        self.map.get()
    }

    /// Waits for an OSD map of at least this epoch, and returns the newest. It has no time limit.
    pub async fn wait_for_epoch(&self, epoch: u32) -> Arc<OsdMap> {
        self.map.wait_for(|map| (map.epoch() >= epoch).then(|| map.clone())).await
    }

    /// Runs a monitor command such as `{"prefix": "status", "format": "json"}`, and returns its
    /// output.
    ///
    /// If the session is lost or renewed before the answer arrives, the command is sent again, so
    /// it may run twice.
    ///
    /// # Errors
    /// Fails if the monitor answers with an error, or not within `client_mount_timeout`.
    pub async fn command(&self, json: &str) -> Result<Bytes, ClusterError> {
        self.client.command(json).await
    }
}

impl MapSource for Monitor {
    fn osd_map(&self) -> Arc<OsdMap> {
        self.map.get()
    }

    fn changed(&self) -> Notified<'_> {
        self.map.changed()
    }

    fn mon_client(&self) -> Option<MonClient> {
        Some(self.client.clone())
    }
}

async fn publish_maps(mut follower: MapFollower, newest: Arc<Watched<Arc<OsdMap>>>) {
    loop {
        follower.receive().await;
        while follower.next_map().is_some() {
            // The task shares its worker with connections.
            tokio::task::yield_now().await;
        }
        if follower.has_caught_up() {
            newest.set(follower.map().clone());
            follower.confirm();
        }
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Monitor")
    }
}
