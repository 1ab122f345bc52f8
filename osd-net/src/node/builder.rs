//! Starts an OSD's network: it builds and binds the messengers, and joins the cluster.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::osd_network::{Joined, OsdNetwork};
use crate::admin::{self, AdminSocket};
use crate::config::ConfigError;
use crate::heartbeat::{HeartbeatMessenger, PeerEvent, SharedOsdMap};
use crate::messages::{ClusterError, OsdAddrs, Uuid};
use crate::monitor::Membership;
use crate::network::Network;
use crate::peers::{
    self, AddrOwnerCheck, AddrResponder, Peer, PeerContext, PeerEventCallback, PeerTable,
    PeerTableSlot,
};
use crate::{EntityAddr, EntityName, EntityType, Error, Handler, Messenger, Policy};

/// Builds an [`OsdNetwork`]. The OSD is standalone unless [`join`](Self::join) is called.
#[must_use]
pub struct OsdBuilder {
    network: Network,
    name: EntityName,
    /// This is set if the OSD is to join a cluster.
    uuid: Option<Uuid>,
    on_event: PeerEventCallback,
}

/// The reason why an OSD could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The options give no address that the OSD may listen on.
    #[error(transparent)]
    Config(ConfigError),
    /// A messenger could not listen.
    #[error(transparent)]
    Bind(Error),
    /// The admin socket could not be made.
    #[error(transparent)]
    AdminSocket(io::Error),
    /// The cluster could not be joined.
    #[error(transparent)]
    Join(ClusterError),
}

impl Network {
    /// Returns a builder for the whole network of `osd.id`.
    pub fn osd(&self, id: u32) -> OsdBuilder {
        let on_event = Box::new(|_: &Peer, _| ());
        OsdBuilder { network: self.clone(), name: EntityName::osd(id), uuid: None, on_event }
    }
}

impl OsdBuilder {
    /// Makes the OSD boot into the cluster of `mon_host`, where `ceph osd new` must have made it
    /// with this UUID. Its peers then come from the OSD map, and their failures are reported to the
    /// monitors.
    pub fn join(self, uuid: Uuid) -> Self {
        Self { uuid: Some(uuid), ..self }
    }

    /// Sets the function that is called for each change in a peer's state. One peer's events come
    /// in order. The function runs on a worker, so it must not block.
    pub fn on_peer_event(
        self,
        on_event: impl Fn(&Peer, PeerEvent) + Send + Sync + 'static,
    ) -> Self {
        Self { on_event: Box::new(on_event), ..self }
    }

    /// Listens on the configured addresses. After [`join`](Self::join), it also boots and waits
    /// until the OSD map shows the OSD up.
    ///
    /// Messages on the public network go to `clients`, and those on the cluster network to `osds`.
    /// Both handlers may be called before this function returns.
    ///
    /// # Errors
    /// [`StartError`] lists the causes. Without a keyring, an address other than loopback is an
    /// error unless `auth_service_required` is `none`. In a cluster, so is a wildcard address.
    pub async fn start(
        self,
        clients: impl Handler,
        osds: impl Handler,
    ) -> Result<OsdNetwork, StartError> {
        let network = &self.network;
        let requested = self.addrs_to_bind().map_err(StartError::Config)?;
        let admin = network.config().admin_socket().map(|path| AdminSocket::start(path, network));
        let admin = admin.transpose().map_err(StartError::AdminSocket)?;

        let table_slot = PeerTableSlot::default();
        let osd_map = SharedOsdMap::default();
        let public = self.public_messenger(clients, &table_slot);
        let cluster = self.cluster_messenger(osds, &table_slot);
        let [front, back] = self.heartbeat_messengers(&requested, &osd_map);

        // The public messenger is bound last, since peers ask there for the other addresses.
        let mut bound = requested.to_array();
        let messengers = [&public, &cluster, &front.messenger, &back.messenger];
        for (messenger, addr) in messengers.into_iter().zip(&mut bound).rev() {
            *addr = messenger.bind(*addr).await.map_err(StartError::Bind)?;
        }

        let context = PeerContext::new(network, self.name, [front, back], self.on_event);
        let table =
            Arc::new(PeerTable::new(context, cluster, OsdAddrs::from_array(bound), osd_map));
        table_slot.set(&table);
        network.perf.add_source(Arc::<PeerTable>::downgrade(&table));
        if let Some(admin) = &admin {
            admin::register_peer_commands(admin, &table, self.uuid.is_none());
        }

        let joined = match self.uuid {
            Some(uuid) => {
                Some(join_cluster(network, &table, uuid).await.map_err(StartError::Join)?)
            }
            None => None,
        };
        let monitor = joined.as_ref().map(|joined| joined.membership.monitor().clone());
        Ok(OsdNetwork { admin, monitor, joined: Mutex::new(joined), public, table })
    }

    /// Returns the four addresses to bind. Each heartbeat messenger takes any free port.
    ///
    /// A random nonce tells peers that this is a new process, even if it has the old ports. A
    /// standalone OSD's public and cluster addresses get none, because people type those.
    fn addrs_to_bind(&self) -> Result<OsdAddrs, ConfigError> {
        let config = self.network.config();
        let configured = [config.public_addr()?, config.cluster_addr()?];
        let in_cluster = self.uuid.is_some();
        if in_cluster && configured.iter().any(|addr| addr.socket().ip().is_unspecified()) {
            let advice = "set public_addr or public_network";
            return Err(ConfigError(format!(
                "a cluster needs one address to reach this OSD at: {advice}"
            )));
        }
        configured.into_iter().try_for_each(|addr| config.check_exposure(addr))?;

        let nonce = fastrand::u32(1..);
        let [heartbeat_front, heartbeat_back] =
            configured.map(|addr| EntityAddr::new(SocketAddr::new(addr.socket().ip(), 0), nonce));
        let [public, cluster] = configured
            .map(|addr| if in_cluster { EntityAddr::new(addr.socket(), nonce) } else { addr });
        Ok(OsdAddrs { public, cluster, heartbeat_front, heartbeat_back })
    }

    fn public_messenger(&self, handler: impl Handler, table: &PeerTableSlot) -> Arc<dyn Messenger> {
        let config = self.network.config();
        self.network
            .messenger(self.name)
            .label("public")
            .default_policy(config.client_policy())
            // OSDs get a throttle of their own, so that busy clients cannot delay an address
            // lookup.
            .policy(EntityType::OSD, config.client_policy())
            .build(AddrResponder { inner: handler, table: table.clone() })
    }

    fn cluster_messenger(
        &self,
        handler: impl Handler,
        table: &PeerTableSlot,
    ) -> Arc<dyn Messenger> {
        self.network
            .messenger(self.name)
            .label("cluster")
            .on_cluster_network()
            .default_policy(self.network.config().client_policy())
            .policy(EntityType::OSD, Policy::lossless_peer())
            .build(AddrOwnerCheck { inner: handler, table: table.clone() })
    }

    /// Builds the front and the back heartbeat messenger.
    fn heartbeat_messengers(
        &self,
        addrs: &OsdAddrs,
        osd_map: &SharedOsdMap,
    ) -> [HeartbeatMessenger; 2] {
        let front = self.network.messenger(self.name).label("heartbeat-front");
        let back = self.network.messenger(self.name).label("heartbeat-back").on_cluster_network();
        [(front, addrs.heartbeat_front), (back, addrs.heartbeat_back)].map(|(builder, addr)| {
            HeartbeatMessenger::new(builder, addr.socket().ip(), osd_map.clone())
        })
    }
}

/// Boots the OSD, and starts to follow the OSD map and to report failures.
async fn join_cluster(
    network: &Network,
    table: &Arc<PeerTable>,
    uuid: Uuid,
) -> Result<Joined, ClusterError> {
    let weak_table = Arc::downgrade(table);
    let is_healthy = move || weak_table.upgrade().is_some_and(|table| table.is_healthy());
    let membership =
        Membership::join(network, table.whoami(), uuid, table.my_addrs, is_healthy).await?;
    // The first map is applied here, so that the peers exist when `start` returns.
    let monitor = membership.monitor();
    table.apply_osd_map(&monitor.osd_map());
    let reporter = peers::run_failure_reporter(Arc::downgrade(table), monitor.subscribe());
    Ok(Joined { _failure_reporter: network.spawn(reporter), membership })
}

impl fmt::Debug for OsdBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OsdBuilder({})", self.name)
    }
}
