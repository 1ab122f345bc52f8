//! Starts an OSD's network: it builds and binds the messengers, and joins the cluster.

use std::fmt;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use osd_net_msgr::runtime::ListenPlan;
use osd_net_msgr::wire::codec::AddrVec;
use parking_lot::Mutex;

use super::osd_network::{Joined, OsdNetwork};
use crate::admin::{self, AdminSocket, TellResponder};
use crate::config::ConfigError;
use crate::handle::OsdHandle;
use crate::heartbeat::{HeartbeatMessenger, MapSharing, PeerEvent};
use crate::membership::Membership;
use crate::messages::osd_state::{OsdIdentity, StoreKind};
use crate::messages::{ClusterError, EncodedMap, OsdAddrs, OsdMap, Uuid};
use crate::monitor::{self, MapQueue, MonHooks, Monitor, Purpose};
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
    store: StoreKind,
    has_own_peering: bool,
    handle: OsdHandle,
    mon_hooks: MonHooks,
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
            store: StoreKind::Kept,
            has_own_peering: false,
            handle: OsdHandle::new(id),
            mon_hooks: MonHooks::default(),
            on_event,
        }
    }
}

impl OsdBuilder {
    /// Returns the handle of the OSD that is being built, for its handlers to keep.
    pub fn handle(&self) -> OsdHandle {
        self.handle.clone()
    }

    /// Makes the OSD boot into the cluster of `mon_host`, where `ceph osd new` must have made it
    /// with this UUID. Its peers then come from the OSD map, and their failures are reported to the
    /// monitors.
    pub fn join(self, uuid: Uuid) -> Self {
        Self { uuid: Some(uuid), ..self }
    }

    /// Tells the cluster that the store has nothing of what this OSD held before. The monitors then
    /// mark that data as lost. A PG that had its only copy here is `incomplete`, and serves nothing until
    /// `ceph osd force-create-pg` gives its objects up.
    pub fn with_empty_store(self) -> Self {
        Self { store: StoreKind::New, ..self }
    }

    /// Tells the cluster that the store discards what it is sent, as a benchmark's does. It promises
    /// nothing, so its PGs are never lost, and move wherever they are placed.
    pub fn with_null_store(self) -> Self {
        Self { store: StoreKind::Null, ..self }
    }

    /// Gives the store's size and use, for `ceph df` and for the cluster's full ratios. `used_bytes` is
    /// called on a worker about once a second, so it must not block.
    pub fn with_store_usage(
        self,
        total_bytes: u64,
        used_bytes: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Self {
        *self.handle.0.store.usage.lock() = Some((total_bytes, Box::new(used_bytes)));
        self
    }

    /// Leaves the PGs to the embedder, which peers and recovers them. Without this, the OSD serves only
    /// PGs of which it is the sole member, and reports those by itself.
    ///
    /// [`Requests`](crate::osd::Requests) then admits requests for every PG whose primary this OSD is.
    /// The embedder must hold them until the PG is active, send the monitors each
    /// [`MonRequest`](crate::cluster::MonRequest), and call [`OsdHandle::report_pg`].
    pub fn with_own_peering(self) -> Self {
        Self { has_own_peering: true, ..self }
    }

    /// Sets the function that gets every OSD map in order, from the oldest that the monitors have. It
    /// has returned before any request is admitted by that map. It runs on a worker, so it must not block.
    ///
    /// Epochs are skipped only where the monitors have trimmed them. The next map is then a full one.
    pub fn on_osd_map(
        mut self,
        on_map: impl Fn(&Arc<OsdMap>, &EncodedMap) + Send + Sync + 'static,
    ) -> Self {
        self.mon_hooks.on_osd_map = Some(Box::new(on_map));
        self
    }

    /// Sets the handler for the OSD's sessions with the monitors. It gets their events, and the messages
    /// that this crate has no use for. After `Connected`, send again what the last session may have lost.
    pub fn on_monitor(mut self, handler: impl Handler) -> Self {
        self.mon_hooks.handler = Some(Box::new(handler));
        self
    }

    /// Does the same for the sessions with the manager. Only the first call has an effect.
    pub fn on_manager(self, handler: impl Handler) -> Self {
        let _ = self.handle.0.manager.embedder.set(Box::new(handler));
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
    /// error unless `auth_service_required` is `none`. In a cluster, so is a wildcard address, and
    /// the id of a stock OSD.
    pub async fn start(
        mut self,
        clients: impl Handler,
        osds: impl Handler,
    ) -> Result<OsdNetwork, StartError> {
        let in_cluster = self.uuid.is_some();
        let _ = self.handle.0.is_in_cluster.set(in_cluster);
        let mut monitors = Vec::new();
        if in_cluster {
            self.network =
                monitor::with_mon_config(&self.network).await.map_err(StartError::Join)?;
            monitors = monitor::find_monitors(&self.network).await.map_err(StartError::Join)?;
        }
        let network = &self.network;
        let _ = self.handle.0.config.set(network.config().clone());
        let plans = network.config().listen_plans(&monitors).map_err(StartError::Config)?;
        let admin_path = network.config().admin_socket();
        let admin = (in_cluster || admin_path.is_some())
            .then(|| AdminSocket::start_at(admin_path, network));
        let admin = admin.transpose().map_err(StartError::AdminSocket)?;

        let (table_slot, map_queue) = (self.handle.0.table.clone(), MapQueue::new());
        let osds = self.handle.0.questions.take_answers_from(osds);
        let clients = TellResponder::new(
            clients,
            admin.as_ref().filter(|_| in_cluster).map(|admin| admin.told.clone()),
        );
        let public = self.public_messenger(clients, &table_slot);
        let cluster = self.cluster_messenger(map_queue.copy_peering_from(osds), &table_slot);
        let [front, back] = self.heartbeat_messengers(&plans, &cluster);
        let messengers = [&public, &cluster, &front.messenger, &back.messenger];
        let addr_vecs = listen(messengers, &plans).await.map_err(StartError::Bind)?;
        let addrs = OsdAddrs::first_of(&addr_vecs).expect("each plan has a msgr2 address");

        let context = PeerContext::new(network, self.name, [front, back], self.on_event);
        let table = Arc::new(PeerTable::new(
            context,
            cluster,
            addrs,
            self.handle.0.liveness.osd_map.clone(),
        ));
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
                store: self.store,
                sees_writes: self.handle.0.store.service().is_some(),
                has_own_peering: self.has_own_peering,
            };
            let monitor = Monitor::start(
                network,
                monitors,
                Purpose::Osd(identity.clone(), self.handle.0.store.support(), self.mon_hooks),
                map_queue,
            )
            .await;
            let monitor = monitor.map_err(StartError::Join)?;
            boot(&mut osd, network, monitor, identity, &self.handle)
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
            .default_policy(
                config.client_policy().discard_oversized_data(crate::messages::OsdOp::KIND),
            )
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
        cluster: &Arc<dyn Messenger>,
    ) -> [HeartbeatMessenger; 2] {
        let front = self.network.messenger(self.name).label("heartbeat-front");
        let back = self.network.messenger(self.name).label("heartbeat-back").on_cluster_network();
        let map_sharing = MapSharing::new(cluster);
        [(front, front_plan), (back, back_plan)].map(|(builder, plan)| {
            HeartbeatMessenger::new(
                builder,
                plan.addrs[0].socket().ip(),
                self.handle.0.liveness.clone(),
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
    handle: &OsdHandle,
) -> Result<(), ClusterError> {
    let _ = handle.0.monitor.set(monitor.subscribe());
    let (table, liveness) = (Arc::downgrade(&osd.table), handle.0.liveness.clone());
    // An OSD that has never been up boots whatever its peers do, since they may all be dead.
    let has_booted = Arc::new(AtomicBool::new(false));
    let needs_peers = has_booted.clone();
    let is_healthy = move || {
        let has_peers = || table.upgrade().is_some_and(|table| table.is_healthy());
        liveness.is_healthy.load(Ordering::Relaxed)
            && (!needs_peers.load(Ordering::Relaxed) || has_peers())
    };
    let (store, manager) = (handle.0.store.clone(), handle.0.manager.clone());
    let cluster = Arc::downgrade(&osd.table.cluster_messenger);
    let membership =
        Membership::start(&monitor, identity, store, manager, cluster, is_healthy).await?;
    if let Some(admin) = &osd.admin {
        admin::register_membership_commands(admin, &membership.view);
    }
    membership.booted().await?;
    has_booted.store(true, Ordering::Relaxed);
    // The first map is applied here, so that the peers exist when `start` returns.
    osd.table.apply_osd_map(&monitor.osd_map());
    let reporter = peers::run_failure_reporter(
        Arc::downgrade(&osd.table),
        monitor.subscribe(),
        membership.view.kinds.clone(),
    );
    osd.cluster = Some((monitor, membership.view.clone()));
    *osd.joined.get_mut() = Some(Joined { _failure_reporter: network.spawn(reporter), membership });
    Ok(())
}

impl fmt::Debug for OsdBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OsdBuilder({})", self.name)
    }
}
