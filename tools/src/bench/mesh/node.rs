//! This host's part of a mesh: its place in the list, its listener, and the messengers that it dials with.

use std::sync::Arc;
use std::time::Duration;

use osd_net::{Config, EntityName, Messenger, MessengerBuilder, Network, Policy};

use super::args::Mesh;
use super::links::{Links, Queue};
use super::protocol::{self, Order, Status, Transport};
use crate::bench::hosts::{self, Host};
use crate::probe::{Fault, Prober, Verdict};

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
            let to_itself = node.connect(me, Transport::Rdma, RDMA_CONNECT_TIMEOUT).await;
            node.why_no_rdma = to_itself.err().map(|fault| fault.detail);
        }
        node.links.start(me, &node.client(Transport::Tcp).build(node.links.clone()));
        Ok((node, orders, statuses))
    }

    fn client(&self, transport: Transport) -> MessengerBuilder<'_> {
        let name = EntityName::client(fastrand::i64(1..));
        let builder = self.network.messenger(name).connect_from(self.hosts[self.me].addr.ip());
        match transport {
            Transport::Tcp => builder.on_cluster_network(),
            Transport::Rdma => builder,
        }
    }

    /// Opens a connection for one measurement.
    pub(super) async fn connect(
        &self,
        to: usize,
        transport: Transport,
        time_limit: Duration,
    ) -> Result<Prober, Fault> {
        let (client, addr) = (self.client(transport), self.hosts[to].addr.into());
        let connect_limit =
            if transport == Transport::Rdma { RDMA_CONNECT_TIMEOUT } else { time_limit };
        let mut prober =
            Prober::connect(&self.network, client, addr, protocol::probe(), connect_limit).await?;
        prober.set_time_limit(time_limit);
        if transport == Transport::Rdma && prober.connection.transport() == osd_net::Transport::Tcp
        {
            let why = prober.connection.fallback_reason();
            return Err(Fault::new(
                Verdict::Fallback,
                why.unwrap_or("this host measures only TCP".into()),
            ));
        }
        Ok(prober)
    }
}

/// Gives the public network the RDMA stack, which listens for both transports, and leaves the cluster
/// network the TCP one.
fn mesh_config(config: &Config, tries_rdma: bool) -> anyhow::Result<Config> {
    let config = hosts::config_between_hosts(config)?.with("ms_max_message_size", "1M")?;
    Ok(config.with("ms_public_type", if tries_rdma { "async+rdma" } else { "async+posix" })?)
}
