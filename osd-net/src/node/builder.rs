//! Starts an OSD's network: it builds and binds the messengers, and joins the cluster.

use std::fmt;
use std::io;
use std::sync::Arc;

use osd_net_msgr::runtime::ListenPlan;
use osd_net_msgr::wire::codec::AddrVec;
use parking_lot::Mutex;

use super::osd_network::{Joined, OsdNetwork};
use crate::admin::{self, AdminSocket, TellResponder};
use crate::config::ConfigError;
use crate::heartbeat::{HeartbeatMessenger, MapSharing, PeerEvent, SharedOsdMap};
use crate::membership::{Membership, StoreUsage};
use crate::messages::osd_state::OsdIdentity;
use crate::messages::{ClusterError, OsdAddrs, Uuid};
use crate::monitor::{self, MapQueue, Monitor, Purpose};
use crate::network::Network;
use crate::peers::{
    self, AddrOwnerCheck, AddrResponder, Peer, PeerContext, PeerEventCallback, PeerTable,
    PeerTableSlot,
};
use crate::{EntityName, EntityType, Error, Handler, Messenger, Policy};

/// Builds an [`OsdNetwork`]. The OSD is standalone unless [`join`](Self::join) is called.
#[must_use]
pub struct OsdBuilder {
    network: Network,
    name: EntityName,
    /// This is set if the OSD is to join a cluster.
    uuid: Option<Uuid>,
    is_store_new: bool,
    store: StoreUsage,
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
        OsdBuilder {
            network: self.clone(),
            name: EntityName::osd(id),
            uuid: None,
            is_store_new: false,
            store: StoreUsage::default(),
            on_event,
        }
    }
}

impl OsdBuilder {
    /// Makes the OSD boot into the cluster of `mon_host`, where `ceph osd new` must have made it
    /// with this UUID. Its peers then come from the OSD map, and their failures are reported to the
    /// monitors.
    pub fn join(self, uuid: Uuid) -> Self {
        Self { uuid: Some(uuid), ..self }
    }

    /// Tells the cluster that the store has nothing of what this OSD held before. The monitors then
    /// mark that data as lost, so that no PG waits for it.
    ///
    /// Every write must then pass [`AccessControl`](crate::osd::AccessControl), since a PG that has had
    /// none is reported to other OSDs as empty.
    pub fn with_empty_store(self) -> Self {
        Self { is_store_new: true, ..self }
    }

    /// Gives the store's size and use, for `ceph df`. `used_bytes` is called on a worker every few
    /// seconds, so it must not block.
    pub fn with_store_usage(
        mut self,
        total_bytes: u64,
        used_bytes: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.store.total_bytes = total_bytes;
        self.store.count_used_bytes = Some(Arc::new(used_bytes));
        self
    }

    /// Sets the function that is called for each change in a peer's state. One peer's events come
    /// in order. The function runs on a worker, so it must not block.
    pub fn on_peer_event(
        self,
        on_event: impl Fn(&Peer, PeerEvent) + Send + Sync + 'static,
    ) -> Self {
        Self { on_event: Box::new(on_event), ..self }
    }

    /// Listens on the configured addresses. After [`join`](Self::join), it first fetches the
    /// options that the monitors keep, and then also boots and waits until the OSD map shows it up.
    ///
    /// Messages on the public network go to `clients`, and those on the cluster network to `osds`.
    /// Both handlers may be called before this function returns.
    ///
    /// # Errors
    /// [`StartError`] lists the causes. Without a keyring, an address other than loopback is an
    /// error unless `auth_service_required` is `none`. In a cluster, so is a wildcard address.
    pub async fn start(
        mut self,
        clients: impl Handler,
        osds: impl Handler,
    ) -> Result<OsdNetwork, StartError> {
        let in_cluster = self.uuid.is_some();
        let mut monitors = Vec::new();
        if in_cluster {
            self.network =
                monitor::with_mon_config(&self.network).await.map_err(StartError::Join)?;
            monitors = monitor::find_monitors(&self.network).await.map_err(StartError::Join)?;
        }
        let network = &self.network;
        let plans = network.config().listen_plans(&monitors).map_err(StartError::Config)?;
        let admin_path = network.config().admin_socket();
        let admin = (in_cluster || admin_path.is_some())
            .then(|| AdminSocket::start_at(admin_path, network));
        let admin = admin.transpose().map_err(StartError::AdminSocket)?;

        let (table_slot, osd_map, map_queue) =
            (PeerTableSlot::default(), SharedOsdMap::default(), MapQueue::new());
        let clients = TellResponder::new(clients, admin.as_ref().filter(|_| in_cluster));
        let public = self.public_messenger(clients, &table_slot);
        let cluster = self.cluster_messenger(map_queue.copy_peering_from(osds), &table_slot);
        let [front, back] = self.heartbeat_messengers(&plans, &osd_map, &cluster);
        let messengers = [&public, &cluster, &front.messenger, &back.messenger];
        let addr_vecs = listen(messengers, &plans).await.map_err(StartError::Bind)?;
        let addrs = OsdAddrs::first_of(&addr_vecs).expect("each plan has a msgr2 address");

        let context = PeerContext::new(network, self.name, [front, back], self.on_event);
        let table = Arc::new(PeerTable::new(context, cluster, addrs, osd_map));
        table_slot.set(&table);
        network.perf.add_source(Arc::<PeerTable>::downgrade(&table));
        if let Some(admin) = &admin {
            admin::register_peer_commands(admin, &table, !in_cluster);
        }

        let mut osd = OsdNetwork { admin, cluster: None, joined: Mutex::new(None), public, table };
        if let Some(uuid) = self.uuid {
            let identity = OsdIdentity {
                id: osd.table.whoami(),
                uuid,
                addr_vecs,
                is_store_new: self.is_store_new,
            };
            let monitor =
                Monitor::start(network, monitors, Purpose::Osd(identity.clone()), map_queue).await;
            let monitor = monitor.map_err(StartError::Join)?;
            boot(&mut osd, network, monitor, identity, self.store)
                .await
                .map_err(StartError::Join)?;
        }
        Ok(osd)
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
        [.., front_plan, back_plan]: &[ListenPlan; 4],
        osd_map: &SharedOsdMap,
        cluster: &Arc<dyn Messenger>,
    ) -> [HeartbeatMessenger; 2] {
        let front = self.network.messenger(self.name).label("heartbeat-front");
        let back = self.network.messenger(self.name).label("heartbeat-back").on_cluster_network();
        let map_sharing = MapSharing::new(cluster);
        [(front, front_plan), (back, back_plan)].map(|(builder, plan)| {
            HeartbeatMessenger::new(
                builder,
                plan.addrs[0].socket().ip(),
                osd_map.clone(),
                map_sharing.clone(),
            )
        })
    }
}

/// Has each messenger listen by its plan, and returns their addresses.
async fn listen(
    messengers: [&Arc<dyn Messenger>; 4],
    plans: &[ListenPlan; 4],
) -> Result<[AddrVec; 4], Error> {
    // A messenger whose port is given comes first, so that no other takes that port from the range.
    let mut order = [0, 1, 2, 3];
    order.sort_by_key(|index| plans[*index].addrs[0].socket().port() == 0);
    let mut bound = <[AddrVec; 4]>::default();
    for index in order {
        bound[index] = messengers[index].listen(&plans[index]).await?;
    }
    Ok(bound)
}

/// Boots the OSD, and starts to follow the OSD map and to report failures.
async fn boot(
    osd: &mut OsdNetwork,
    network: &Network,
    monitor: Monitor,
    identity: OsdIdentity,
    store: StoreUsage,
) -> Result<(), ClusterError> {
    let weak_table = Arc::downgrade(&osd.table);
    let is_healthy = move || weak_table.upgrade().is_some_and(|table| table.is_healthy());
    let membership = Membership::start(network, &monitor, identity, store, is_healthy).await;
    if let Some(admin) = &osd.admin {
        admin::register_membership_commands(admin, &membership.view);
    }
    membership.booted().await?;
    // The first map is applied here, so that the peers exist when `start` returns.
    osd.table.apply_osd_map(&monitor.osd_map());
    let reporter = peers::run_failure_reporter(Arc::downgrade(&osd.table), monitor.subscribe());
    osd.cluster = Some((monitor, membership.view.clone()));
    *osd.joined.get_mut() = Some(Joined { _failure_reporter: network.spawn(reporter), membership });
    Ok(())
}

impl fmt::Debug for OsdBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OsdBuilder({})", self.name)
    }
}
