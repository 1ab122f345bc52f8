//! This host's part of a mesh: its place in the list, its listener, and the messengers that it dials with.

use std::sync::Arc;
use std::time::Duration;

use osd_net::{Config, EntityName, Messenger, Network, Policy};

use super::args::Mesh;
use super::card::promised_rate;
use super::links::{Links, Queue};
use super::protocol::{self, Order, Status, Transport};
use crate::bench::hosts::{self, Host};
use crate::probe::{Fault, Flows, Route, Verdict};

/// Opening a card may take many seconds. The messenger's own deadlines end a failed attempt sooner.
const RDMA_CONNECT_TIMEOUT: Duration = Duration::from_secs(45);

pub(super) struct Node {
    pub(super) hosts: Vec<Host>,
    /// This host's place in `hosts`.
    pub(super) me: usize,
    pub(super) seconds: Duration,
    pub(super) wait: Duration,
    pub(super) links: Arc<Links>,
    /// Whether the options ask for RDMA, so that a host without it is at fault.
    pub(super) requires_rdma: bool,
    pub(super) is_tcp_only: bool,
    /// Why this host cannot use RDMA on its listed address.
    pub(super) why_no_rdma: Option<String>,
    /// The bytes per second that one connection can expect of this host's card, if that is known.
    pub(super) link_rate: Option<f64>,
    network: Network,
    _listener: Arc<dyn Messenger>,
}

impl Node {
    /// Listens on this host's address in the list, and begins to look for the others.
    pub(super) async fn start(
        args: &Mesh,
        config: &Config,
    ) -> anyhow::Result<(Self, Queue<Order>, Queue<Status>)> {
        let hosts = hosts::resolve(&args.hosts.join(",")).await?;
        let is_set = |option, value| config.get(option).is_some_and(|it| it.contains(value));
        let requires_rdma =
            !args.tcp_only && (is_set("ms_type", "rdma") || is_set("ms_public_type", "rdma"));
        let tries_rdma = requires_rdma || cfg!(feature = "rdma") && !args.tcp_only;
        let network = Network::new(&mesh_config(config, tries_rdma)?)?;

        let (links, orders, statuses) = Links::new(
            hosts.clone(),
            hosts::flags_hash(&hosts, args.seconds.as_nanos().to_le_bytes()),
        );
        let listener =
            network.messenger(EntityName::osd(0)).default_policy(Policy::stateless_server());
        let listener = listener.build(links.clone());
        let me = hosts::bind(&*listener, &hosts, config).await?;
        let mut node = Self {
            link_rate: args
                .link_speed
                .map(|bits| bits / 8.0)
                .or_else(|| promised_rate(hosts[me].addr.ip())),
            hosts,
            me,
            seconds: args.seconds,
            wait: args.wait,
            links,
            requires_rdma,
            is_tcp_only: args.tcp_only,
            why_no_rdma: Some("this build has no RDMA".into()),
            network,
            _listener: listener,
        };
        if tries_rdma {
            // A connection to this host itself tries the card, and no part of the network.
            let to_itself = node.connect(me, Transport::Rdma, 1, RDMA_CONNECT_TIMEOUT).await;
            node.why_no_rdma = to_itself.err().map(|fault| fault.detail);
        }
        let dialer = node.network.messenger(client_name()).connect_from(node.hosts[me].addr.ip());
        node.links.start(me, &dialer.on_cluster_network().build(node.links.clone()));
        Ok((node, orders, statuses))
    }

    /// Opens the flows for one measurement.
    pub(super) async fn connect(
        &self,
        to: usize,
        transport: Transport,
        count: u16,
        time_limit: Duration,
    ) -> Result<Flows, Fault> {
        let is_rdma = transport == Transport::Rdma;
        let route = Route {
            network: self.network.clone(),
            name: client_name(),
            source: Some(self.hosts[self.me].addr.ip()),
            addr: self.hosts[to].addr.into(),
            has_cluster_stack: !is_rdma,
            is_rdma,
            request: protocol::probe(),
        };
        let mut flows =
            Flows::open(&route, count, if is_rdma { RDMA_CONNECT_TIMEOUT } else { time_limit })
                .await?;
        flows.set_time_limit(time_limit);
        let connection = &flows.best().connection;
        if is_rdma && connection.transport() == osd_net::Transport::Tcp {
            let why = connection.fallback_reason().unwrap_or("this host measures only TCP".into());
            return Err(Fault::new(Verdict::Fallback, why));
        }
        Ok(flows)
    }
}

fn client_name() -> EntityName {
    EntityName::client(fastrand::i64(1..))
}

/// Gives the public network the RDMA stack, which listens for both transports, and leaves the cluster
/// network the TCP one.
fn mesh_config(config: &Config, tries_rdma: bool) -> anyhow::Result<Config> {
    let config = hosts::config_between_hosts(config)?.with("ms_max_message_size", "1M")?;
    Ok(config.with("ms_public_type", if tries_rdma { "async+rdma" } else { "async+posix" })?)
}
