//! Builds a messenger on the stack that the options select.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use osd_net_msgr::messenger::MessengerConfig;
use osd_net_msgr::proto::{PacketMarks, Settings};
use osd_net_msgr::transport::UdProvider;
use osd_net_msgr::wire::codec::AddrVec;
use osd_net_msgr::{Placement, Policies, PosixStack};
#[cfg(feature = "rdma")]
use osd_net_rdma::RdmaStack;

use super::context::Network;
use crate::process::config::StackType;
use crate::{EntityName, EntityType, Handler, Messenger, Policy};

/// A heartbeat messenger carries only pings, so a peer may make it hold very little memory.
const HEARTBEAT_MAX_MESSAGE_BYTES: u64 = 1 << 20;
const HEARTBEAT_SEND_QUEUE_BYTES: u64 = 64 << 10;

/// These are the marks of Ceph's `osd_heartbeat_use_min_delay_socket`: the class CS6, and `SOCKET_PRIORITY_MIN_DELAY`.
const MIN_DELAY: PacketMarks = PacketMarks { dscp: 48, priority: 6 };

impl Network {
    /// Returns a builder for a messenger that peers will know as `name`. It carries messages and applies no
    /// rules to them, so an OSD needs [`osd`](Self::osd) instead.
    pub fn messenger(&self, name: EntityName) -> MessengerBuilder<'_> {
        MessengerBuilder {
            network: self,
            name,
            label: name.to_string(),
            policies: Policies::new(Policy::lossy_client()),
            stack: self.config().public_stack(),
            settings: Settings {
                placement: self.placement.clone(),
                features: self.features,
                ..self.config().messenger_settings(self.auth.clone())
            },
            my_addrs: None,
        }
    }
}

/// Builds a [`Messenger`]. By default the messenger is on the public network, and has the policy
/// [`Policy::lossy_client`] for every peer.
#[must_use]
pub struct MessengerBuilder<'a> {
    network: &'a Network,
    name: EntityName,
    policies: Policies,
    label: String,
    stack: StackType,
    settings: Settings,
    /// The addresses that the messenger announces as its own, although it does not listen there.
    my_addrs: Option<AddrVec>,
}

impl MessengerBuilder<'_> {
    /// Takes the stack from `ms_cluster_type` instead of `ms_public_type`.
    pub fn on_cluster_network(mut self) -> Self {
        self.stack = self.network.config().cluster_stack();
        self
    }

    /// Sets the messenger's label in `messenger dump`. The default is its entity name.
    pub fn label(self, label: &str) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Connects from this address of the host, instead of the one that the route gives. The address
    /// also selects the RDMA card, unless `ms_async_rdma_cm` does. A peer of the other address
    /// family can then not be reached.
    pub fn connect_from(mut self, ip: IpAddr) -> Self {
        self.settings.source_ip = Some(ip);
        self
    }

    /// Connects from this TCP port, so the messenger can have one connection at a time. That is a single flow: if it gets no
    /// answer, no other socket is tried. A tool can so probe one member of a bond. The connection ends with a reset,
    /// which frees the port at once.
    pub fn connect_from_port(mut self, port: u16) -> Self {
        self.settings.source_port = port;
        self
    }

    /// Gives the messenger's TCP packets this DSCP, up to 63, and this `SO_PRIORITY`, up to 6, in place of
    /// `ms_tcp_dscp` and `ms_tcp_priority`.
    pub fn mark_packets(mut self, dscp: u8, priority: u8) -> Self {
        self.settings.marks = PacketMarks { dscp: dscp.min(63), priority: priority.min(6) };
        self
    }

    /// Receives payloads of 32 KiB and more into the embedder's memory, if the peer has proved its key.
    ///
    /// `lend` is asked for up to 256 KiB at a time, on a worker, so it must not block. The whole pages of what it returns
    /// are used, however many those are. If it returns `None`, the messenger uses its own memory for that piece. A
    /// buffer is dropped with the last payload that uses it, on any thread. It counts against `ms_memory_budget` while its message
    /// arrives or is queued for sending, and against the throttle while the message is held.
    pub fn lend_buffers<B: AsRef<[u8]> + AsMut<[u8]> + Send + Sync + 'static>(
        mut self,
        lend: impl Fn(usize) -> Option<B> + Send + Sync + 'static,
    ) -> Self {
        self.settings.placement.lend_with(lend);
        self
    }

    /// Makes each payload's [block checksums](crate::Payload::block_checksums) in the pass that checks its frame.
    pub fn with_block_checksums(mut self) -> Self {
        self.settings.placement.block_checksums = true;
        self
    }

    /// Overrides the stack that the options give.
    pub(crate) fn with_stack(self, stack: StackType) -> Self {
        Self { stack, ..self }
    }

    /// Returns the source of RDMA datagram endpoints, if the messenger's stack is RDMA.
    pub(crate) fn ud_provider(&self) -> Option<Arc<dyn UdProvider>> {
        self.network.ud_provider().filter(|_| self.stack == StackType::Rdma)
    }

    /// Configures a heartbeat messenger. Its sessions are lossy, and are never upgraded to RDMA, so
    /// an osd-net peer's heartbeats cost no RC queue pair.
    pub(crate) fn for_heartbeats(mut self) -> Self {
        self.settings.offers_upgrade = false;
        self.settings.requires_rdma = false;
        self.settings.max_message_bytes = HEARTBEAT_MAX_MESSAGE_BYTES;
        self.settings.send_queue_bytes = HEARTBEAT_SEND_QUEUE_BYTES;
        self.settings.spins = false;
        self.settings.placement = Placement::default();
        if self.network.config().options.osd_heartbeat_use_min_delay_socket {
            self.settings.marks = MIN_DELAY;
        }
        // A stuck link must be replaced well within the grace.
        let max_timeout = self.network.config().options.osd_heartbeat_grace / 10;
        self.settings.tcp_reconnect_timeout = self.settings.tcp_reconnect_timeout.min(max_timeout);
        self.settings.reconnects_lossy = true;
        self.default_policy(Policy::stateless_server())
    }

    /// Configures a messenger towards the monitors or the managers. Its timeouts are short, because
    /// another can take the place of one that does not answer.
    pub(crate) fn for_monitors(mut self, my_addrs: Option<AddrVec>) -> Self {
        self.settings.handshake_timeout = self.network.config().options.mon_client_hunt_interval;
        self.settings.idle_timeout = self.network.config().options.mon_client_ping_timeout;
        self.settings.placement = Placement::default();
        Self { my_addrs, ..self.label("monitor") }
    }

    /// Sets the policy for the types of peer that have no policy of their own.
    pub fn default_policy(mut self, policy: Policy) -> Self {
        self.policies.set_default(policy);
        self
    }

    /// Gives one type of peer its own policy, and so its own throttle.
    pub fn policy(mut self, peer: EntityType, policy: Policy) -> Self {
        self.policies.set(peer, policy);
        self
    }

    /// Builds the messenger, which passes every message and event to `handler`. The messenger does
    /// not listen until [`Messenger::bind`] is called. Without a keyring that takes only loopback, unless
    /// `auth_service_required` is `none`.
    pub fn build(self, handler: impl Handler) -> Arc<dyn Messenger> {
        let Self { network, name, label, policies, stack, settings, my_addrs } = self;
        let workers = network.workers.clone();
        let parts =
            MessengerConfig { name, settings, policies, handler: Arc::new(handler), workers };
        let messenger: Arc<dyn Messenger> = match stack {
            #[cfg(feature = "rdma")]
            StackType::Rdma => Arc::new(
                RdmaStack::with_provider(parts, network.dispatcher.clone()).with_my_addrs(my_addrs),
            ),
            _ => Arc::new(PosixStack::new(parts).with_my_addrs(my_addrs)),
        };
        network.messengers.add(label, &messenger);
        messenger
    }
}

impl fmt::Debug for MessengerBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MessengerBuilder({})", self.name)
    }
}
