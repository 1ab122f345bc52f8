//! [`OsdBuilder`], which assembles an OSD from its parts and starts it.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::sync::Arc;

use super::commands;
use super::dispatch::{FromClients, FromCluster, FromOsds};
use super::epochs::{Epochs, MapCallback, PgInputs};
use super::handle::{OsdHandle, Running};
use super::health::Guarded;
use super::heartbeat::PeerEvent;
use super::listening::{self, Listening, listen};
use super::membership::{Member, Membership, StoreUsage};
use super::network::OsdNetwork;
use super::ops::OpTracker;
use super::peering::{PgEvent, PgEventCallback, PgGate};
use super::peers::{Peer, PeerEventCallback, PeerTable};
use super::pgs::PgTracker;
use super::refusal::Refusals;
use super::requests::{Requests, Rules};
use crate::cluster::{self, MgrClient, MonClient, Purpose};
use crate::process::admin::AdminSocket;
use crate::process::config::{ConfigError, NoAddress};
use crate::process::network::Network;
use crate::rados::osd_state::{OsdIdentity, StoreKind};
use crate::rados::{ClusterError, EncodedMap, OsdMap, PgId, Uuid};
use crate::{Error, Handler};

/// Builds an [`OsdNetwork`]. The OSD is standalone unless [`join`](Self::join) is called.
///
/// If one of the functions or handlers that it is given panics, the OSD [stops](OsdNetwork::must_stop).
#[must_use]
pub struct OsdBuilder {
    network: Network,
    handle: OsdHandle,
    /// This is set if the OSD is to join a cluster.
    uuid: Option<Uuid>,
    store: StoreKind,
    usage: Option<StoreUsage>,
    has_own_peering: bool,
    /// The map from which to go on, and the PGs that the store has.
    stored: (Arc<OsdMap>, BTreeSet<PgId>),
    on_osd_map: MapCallback,
    on_pg_event: Option<PgEventCallback>,
    on_monitor: Box<dyn Handler>,
    on_manager: Box<dyn Handler>,
    on_peer_event: PeerEventCallback,
}

/// The reason why an OSD could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The options give no address for the OSD.
    #[error(transparent)]
    Config(ConfigError),
    /// This host has no working address on one of the OSD's networks. That may pass, so try again later.
    #[error("{0}")]
    NetworkDown(String),
    /// A messenger could not listen, or may not without a keyring.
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
        OsdBuilder {
            network: self.clone(),
            handle: OsdHandle::new(id, self),
            uuid: None,
            store: StoreKind::Kept,
            usage: None,
            has_own_peering: false,
            stored: Default::default(),
            on_osd_map: Box::new(|_, _| ()),
            on_pg_event: None,
            on_monitor: Box::new(()),
            on_manager: Box::new(()),
            on_peer_event: Box::new(|_, _| ()),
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
        Self { usage: Some(StoreUsage { total_bytes, used_bytes: Box::new(used_bytes) }), ..self }
    }

    /// Receives the large payloads of clients and of other OSDs into the store's own memory, as
    /// [`MessengerBuilder::lend_buffers`](crate::MessengerBuilder::lend_buffers) describes.
    pub fn lend_buffers<B: AsRef<[u8]> + AsMut<[u8]> + Send + Sync + 'static>(
        mut self,
        lend: impl Fn(usize) -> Option<B> + Send + Sync + 'static,
    ) -> Self {
        let health = self.handle.0.health.clone();
        let guarded = move |len| health.guard("the function of lend_buffers", || lend(len))?;
        self.network.placement.lend_with(guarded);
        self
    }

    /// Makes each payload's [block checksums](crate::Payload::block_checksums) in the pass that checks its frame. A
    /// store that keeps them then need not read a large payload itself.
    pub fn with_block_checksums(mut self) -> Self {
        self.network.placement.block_checksums = true;
        self
    }

    /// Leaves the PGs to the embedder, which peers and recovers them. Without this, the OSD serves only
    /// PGs of which it is the sole member, and reports those by itself.
    ///
    /// [`Requests`] then admits requests for every PG whose primary this OSD is.
    /// The embedder must hold them until the PG is active, send the monitors each
    /// [`MonRequest`](crate::cluster::MonRequest), and call [`OsdHandle::report_pg`].
    pub fn with_own_peering(self) -> Self {
        Self { has_own_peering: true, ..self }
    }

    /// Sets the function that hears what happens to this OSD's PGs, and gets each message about them. It implies
    /// [`with_own_peering`](Self::with_own_peering), and those messages then reach no other handler.
    ///
    /// It runs on workers, so it must not block. One sender's messages come in order, and different senders' may come at
    /// the same time. Any other event has the function to itself, and comes before the first request that its map admits.
    pub fn on_pg_event(self, on_event: impl Fn(PgEvent) + Send + Sync + 'static) -> Self {
        Self { on_pg_event: Some(Box::new(on_event)), ..self.with_own_peering() }
    }

    /// Goes on from a map that the embedder has stored, instead of the oldest that the monitors have. The callbacks begin
    /// with the next epoch. `pgs` are those of which the store has a copy as of that map. It implies
    /// [`with_own_peering`](Self::with_own_peering).
    pub fn resume_from(self, map: OsdMap, pgs: impl IntoIterator<Item = PgId>) -> Self {
        Self { stored: (map.into(), pgs.into_iter().collect()), ..self.with_own_peering() }
    }

    /// Claims none of these feature bits, such as [`SERVER_TENTACLE`](crate::codec::SERVER_TENTACLE). Other OSDs then
    /// send what an older Ceph would. It is for an embedder that decodes the messages of erasure-coded pools by itself.
    ///
    /// The monitors refuse an OSD that lacks the bit of the cluster's `require_osd_release`.
    pub fn without_features(mut self, bits: u64) -> Self {
        self.network.features &= !bits;
        self
    }

    /// Sets the function that gets every OSD map in order, from the oldest that the monitors have. It
    /// has returned before any request is admitted by that map. It runs on a worker, so it must not block.
    ///
    /// Epochs are skipped only where the monitors have trimmed them, or one cannot be read. The next map is then a full one.
    pub fn on_osd_map(
        self,
        on_map: impl Fn(&Arc<OsdMap>, &EncodedMap) + Send + Sync + 'static,
    ) -> Self {
        Self { on_osd_map: Box::new(on_map), ..self }
    }

    /// Sets the handler for the OSD's sessions with the monitors. It gets their events, and the messages
    /// that this crate has no use for. After `Connected`, send again what the last session may have lost.
    pub fn on_monitor(self, handler: impl Handler) -> Self {
        Self { on_monitor: Box::new(handler), ..self }
    }

    /// Sets the handler for the OSD's sessions with the manager. It gets their events and all their messages.
    pub fn on_manager(self, handler: impl Handler) -> Self {
        Self { on_manager: Box::new(handler), ..self }
    }

    /// Sets the function that is called for each change in a peer's state. One peer's events come
    /// in order. The function runs on the thread `heartbeat`, so it must not block.
    pub fn on_peer_event(
        self,
        on_event: impl Fn(&Peer, PeerEvent) + Send + Sync + 'static,
    ) -> Self {
        Self { on_peer_event: Box::new(on_event), ..self }
    }

    /// Listens on the configured addresses. After [`join`](Self::join), it first fetches the
    /// options that the monitors keep and waits for its networks to be up, and then also boots and waits until the OSD map shows it up.
    ///
    /// The clients' requests go to the service in `clients`. `osds` gets the messages of other OSDs on the
    /// cluster network, and may be `()` if there are none. Both may be called before this function returns.
    ///
    /// # Errors
    /// [`StartError`] lists the causes. Without a keyring, an address other than loopback is an
    /// error unless `auth_service_required` is `none`. In a cluster, so is a wildcard address, and
    /// the id of a stock OSD.
    ///
    /// # Panics
    /// Panics if `clients` was made with the handle of another OSD.
    pub async fn start(
        self,
        clients: Requests,
        osds: impl Handler,
    ) -> Result<OsdNetwork, StartError> {
        let (osd, mut network, is_in_cluster) = (self.handle, self.network, self.uuid.is_some());
        assert!(Arc::ptr_eq(&clients.osd.0, &osd.0), "Requests::new needs this builder's handle");
        let mut monitors = Vec::new();
        if is_in_cluster {
            network = cluster::with_mon_config(&network).await.map_err(StartError::Join)?;
            monitors = cluster::find_monitors(&network).await.map_err(StartError::Join)?;
        }
        let (network, config) = (&network, network.config());
        let plans = listening::plan(network, &monitors).await.map_err(|error| match error {
            NoAddress::Misconfigured(error) => StartError::Config(error),
            NoAddress::NotYet(why) => StartError::NetworkDown(why),
        })?;
        let admin = start_admin(network, is_in_cluster).map_err(StartError::AdminSocket)?;
        let ops = OpTracker::new(osd.id(), network.live_config.clone());

        let guarded = |name, handler| Guarded { name, handler, health: osd.0.health.clone() };
        let (service, support) = (clients.service.clone(), clients.service.support());
        let (pg_inputs, queued_inputs) = PgInputs::new();
        let from_clients = FromClients {
            osd: osd.clone(),
            rules: Rules::new(clients, (config, support), ops.clone(), is_in_cluster),
            tell_queue: admin.as_ref().filter(|_| is_in_cluster).map(|it| it.tell_queue.clone()),
        };
        let embedder = guarded("the handler for OSDs", Box::new(osds));
        let gate = self
            .on_pg_event
            .filter(|_| is_in_cluster)
            .map(|it| Arc::new(PgGate::new(osd.clone(), it)));
        let from_osds = FromOsds {
            osd: osd.clone(),
            pg_inputs: pg_inputs.clone(),
            gate: gate.clone(),
            embedder,
        };
        let listening = listen(network, &plans, (from_clients, from_osds), self.on_peer_event);
        let Listening { public, table, addr_vecs, map_sharing } =
            listening.await.map_err(StartError::Bind)?;
        network.perf.add_source(Arc::<PeerTable>::downgrade(&table));
        network.perf.add_source(Arc::<Refusals>::downgrade(&osd.0.refusals));
        network.perf.add_source(Arc::<OpTracker>::downgrade(&ops));
        if let Some(admin) = &admin {
            commands::register_peer_commands(admin, &table, !is_in_cluster);
            commands::register_op_commands(admin, &ops, &public);
        }
        let Some(uuid) = self.uuid else {
            let running =
                osd.set_running(Running { table, map_sharing, monitor: None, manager: None });
            return Ok(OsdNetwork {
                handle: osd,
                admin,
                membership: None.into(),
                _epochs_task: None,
                public,
                running,
            });
        };

        let (store, has_own_peering, features) =
            (self.store, self.has_own_peering, network.features);
        let identity =
            OsdIdentity { id: osd.id(), uuid, addr_vecs, features, store, has_own_peering };
        let from_cluster = |name, handler| {
            let (osd, pg_inputs, gate) = (osd.clone(), pg_inputs.clone(), gate.clone());
            Box::new(FromCluster { osd, pg_inputs, gate, embedder: guarded(name, handler) })
        };
        let (first_map, stored_pgs) = self.stored;
        let purpose = Purpose::Osd {
            id: identity.id,
            public_addrs: identity.addr_vecs[0].clone(),
            first_map,
            handler: from_cluster("the handler of on_monitor", self.on_monitor),
        };
        let (monitor, follower) = MonClient::start(network, monitors, purpose);
        let manager = MgrClient::new(from_cluster("the handler of on_manager", self.on_manager));
        let tracker = PgTracker::new(identity.clone(), support);
        let epochs = Epochs::new((&osd, &table), follower, tracker, (self.on_osd_map, gate));
        let running = Running {
            table,
            map_sharing,
            monitor: Some(monitor.clone()),
            manager: Some(manager.clone()),
        };
        let running = osd.set_running(running);
        let _epochs_task = Some(network.spawn(epochs.run(queued_inputs, stored_pgs)));

        let member =
            Member::new((osd.clone(), identity), (support, self.usage), monitor, (pg_inputs, ops));
        if let Some(admin) = &admin {
            commands::register_membership_commands(admin, &member);
            commands::register_stock_commands(admin);
        }
        let membership =
            Membership::boot(member, service, manager).await.map_err(StartError::Join)?;
        Ok(OsdNetwork {
            handle: osd,
            admin,
            membership: Some(membership).into(),
            _epochs_task,
            public,
            running,
        })
    }
}

/// An OSD in a cluster always has its commands, for `ceph tell`. Like Ceph's, it boots even if it cannot make their
/// socket, as when a reboot has emptied `/run`. Only a socket that is in use stops it, since that may be its own twin's.
fn start_admin(network: &Network, is_in_cluster: bool) -> io::Result<Option<AdminSocket>> {
    let path = network.config().admin_socket();
    match (is_in_cluster || path.is_some()).then(|| AdminSocket::start_at(path, network)) {
        Some(Err(error)) if is_in_cluster && error.kind() != io::ErrorKind::AddrInUse => {
            tracing::warn!("only `ceph tell` reaches this OSD's commands: {error}");
            AdminSocket::start_at(None, network).map(Some)
        }
        started => started.transpose(),
    }
}

impl fmt::Debug for OsdBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OsdBuilder(osd.{})", self.handle.id())
    }
}
