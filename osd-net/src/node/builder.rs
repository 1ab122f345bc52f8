use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use super::OsdNetwork;
use crate::cluster::{ClusterError, Membership, OsdAddrs, Uuid};
use crate::config::StackType;
use crate::heartbeat::{Datagrams, Responder, Station};
use crate::peers::{self, Context, Doorman, NameCheck, OnEvent, Table};
use crate::{
    AdminSocket, ConfigError, EntityAddr, EntityName, EntityType, Error, Handler, MessengerBuilder,
    Network, Peer, PeerEvent, Policy,
};

/// An [`OsdNetwork`] in the making.
#[must_use]
pub struct OsdBuilder {
    network: Network,
    name: EntityName,
    uuid: Option<Uuid>,
    on_event: OnEvent,
}

/// Why an OSD could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The options name no address that it may serve.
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
    /// Begins the whole network of `osd.id`.
    pub fn osd(&self, id: u32) -> OsdBuilder {
        let on_event = Box::new(|_: &Peer, _| ());
        OsdBuilder { network: self.clone(), name: EntityName::osd(id), uuid: None, on_event }
    }
}

impl OsdBuilder {
    /// Boots into the cluster of `mon_host`, where `ceph osd new` must have made the OSD with this
    /// UUID. Its peers then come from the OSD map, and their failures go to the monitors.
    pub fn join(self, uuid: Uuid) -> Self {
        Self { uuid: Some(uuid), ..self }
    }

    /// Tells `on_event` of each change in a peer, in order. It runs on a worker, and must not block.
    pub fn on_peer_event(
        self,
        on_event: impl Fn(&Peer, PeerEvent) + Send + Sync + 'static,
    ) -> Self {
        Self { on_event: Box::new(on_event), ..self }
    }

    /// Listens on the configured addresses, and joins the cluster if it is to. What arrives on the
    /// public network goes to `clients`, and what arrives on the cluster network to `osds`.
    ///
    /// Without a keyring it listens only on loopback, unless `auth_service_required` is `none`.
    pub async fn start(
        self,
        clients: impl Handler,
        osds: impl Handler,
    ) -> Result<OsdNetwork, StartError> {
        let (network, name, config) = (&self.network, self.name, self.network.config());
        let wanted = self.addrs().map_err(StartError::Config)?;
        let admin = config.admin_socket().map(|path| AdminSocket::start(path, network));
        let admin = admin.transpose().map_err(StartError::AdminSocket)?;

        let own_table = Arc::new(OnceLock::new());
        let serving =
            |label| network.messenger(name).label(label).default_policy(config.client_policy());
        // With a throttle of their own, so that clients hold no inquiry up.
        let public = serving("public").policy(EntityType::OSD, config.client_policy());
        let public = public.build(Doorman { handler: clients, table: own_table.clone() });
        let cluster = serving("cluster").on_cluster_network();
        let cluster = cluster.policy(EntityType::OSD, Policy::lossless_peer());
        let cluster = cluster.build(NameCheck { handler: osds, table: own_table.clone() });
        let stations = [
            self.station(network.messenger(name).label("heartbeat-front"), wanted.heartbeat_front),
            self.station(
                network.messenger(name).label("heartbeat-back").on_cluster_network(),
                wanted.heartbeat_back,
            ),
        ];

        let mut addrs = wanted.all();
        let messengers = [&public, &cluster, &stations[0].messenger, &stations[1].messenger];
        // The public one last, since peers ask there for the others.
        for (messenger, addr) in messengers.into_iter().zip(&mut addrs).rev() {
            *addr = messenger.bind(*addr).await.map_err(StartError::Bind)?;
        }
        let addrs = OsdAddrs::new(addrs);

        let context = Arc::new(Context {
            network: network.clone(),
            workers: network.workers.views(),
            name,
            stations,
            pulse: config.pulse(),
            fast_fail: config.options.osd_fast_fail_on_connection_refused,
            on_event: self.on_event,
            judged: Default::default(),
        });
        let table = Arc::new(Table {
            context,
            cluster,
            addrs,
            map: Default::default(),
            entries: Default::default(),
        });
        network.perf.add_peers(own_table.get_or_init(|| Arc::downgrade(&table)));
        admin.iter().for_each(|admin| peers::register_commands(admin, &table, self.uuid.is_none()));

        let mut in_cluster = None;
        if let Some(uuid) = self.uuid {
            let weak = Arc::downgrade(&table);
            let is_fit = move || weak.upgrade().is_some_and(|table| table.hears_enough());
            let membership = Membership::join(network, table.own_id(), uuid, addrs, is_fit)
                .await
                .map_err(StartError::Join)?;
            let neighbours = config.options.osd_heartbeat_min_peers.0 as usize;
            table.follow(&membership.monitor().osd_map(), neighbours);
            let liaison =
                peers::liaise(Arc::downgrade(&table), membership.monitor().feed(), neighbours);
            in_cluster = Some((network.spawn(liaison), membership));
        }
        let monitor = in_cluster.as_ref().map(|(_, membership)| membership.monitor().clone());
        Ok(OsdNetwork { admin, monitor, in_cluster: in_cluster.into(), public, table })
    }

    /// The nonce tells peers that this is a new process, even if its ports are the old ones. An
    /// address that people type has none.
    fn addrs(&self) -> Result<OsdAddrs, ConfigError> {
        let (config, nonce) = (self.network.config(), fastrand::u32(1..));
        let given = [config.public_addr()?, config.cluster_addr()?];
        if self.uuid.is_some() && given.iter().any(|addr| addr.socket().ip().is_unspecified()) {
            let advice = "set public_addr or public_network";
            return Err(ConfigError(format!(
                "a cluster needs one address to reach this OSD at: {advice}"
            )));
        }
        given.into_iter().try_for_each(|addr| config.check_exposure(addr))?;
        let [front, back] =
            given.map(|it| EntityAddr::new(SocketAddr::new(it.socket().ip(), 0), nonce));
        let [public, cluster] = given
            .map(|it| if self.uuid.is_some() { EntityAddr::new(it.socket(), nonce) } else { it });
        Ok(OsdAddrs::new([public, cluster, front, back]))
    }

    fn station(&self, messenger: MessengerBuilder<'_>, addr: EntityAddr) -> Station {
        let fabric = self.network.datagram_fabric().filter(|_| messenger.stack == StackType::Rdma);
        let datagrams = fabric.map(|fabric| Datagrams { fabric, ip: addr.socket().ip() });
        let responder = Arc::new(Responder::new(datagrams));
        Station { messenger: messenger.for_heartbeats().build(responder.clone()), responder }
    }
}

impl fmt::Debug for OsdBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OsdBuilder({})", self.name)
    }
}
