use std::fmt;
use std::sync::Arc;

use osd_net_msgr::driver::Parts;
use osd_net_msgr::engine::Settings;
use osd_net_msgr::{Policies, PosixStack};
#[cfg(feature = "rdma")]
use osd_net_rdma::RdmaStack;

use super::Network;
use crate::config::StackType;
use crate::{EntityAddr, EntityName, EntityType, Handler, Messenger, Policy};

impl Network {
    /// Begins a messenger that peers will know as `name`.
    pub fn messenger(&self, name: EntityName) -> MessengerBuilder<'_> {
        let policies = Policies::new(Policy::lossy_client());
        let (stack, settings) =
            (self.config.public_stack(), self.config.messenger_settings(self.auth.clone()));
        MessengerBuilder {
            network: self,
            name,
            label: name.to_string(),
            policies,
            stack,
            settings,
            poses_as: None,
        }
    }
}

/// A messenger in the making. By default it is on the public network, and its sessions are lossy.
#[must_use]
pub struct MessengerBuilder<'a> {
    network: &'a Network,
    name: EntityName,
    policies: Policies,
    label: String,
    pub(crate) stack: StackType,
    settings: Settings,
    poses_as: Option<EntityAddr>,
}

impl MessengerBuilder<'_> {
    /// Takes its stack from `ms_cluster_type` instead of `ms_public_type`.
    pub fn on_cluster_network(mut self) -> Self {
        self.stack = self.network.config.cluster_stack();
        self
    }

    /// Sets what `messenger dump` calls it. The default is its name.
    pub fn label(self, label: &str) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Its sessions are lossy, carry only pings, and take no queue pair from an osd-net peer.
    pub(crate) fn for_heartbeats(mut self) -> Self {
        (self.settings.moves_to_fabric, self.settings.require_fabric) = (false, false);
        (self.settings.max_message_bytes, self.settings.send_queue_bytes) = (1 << 20, 64 << 10);
        self.settings.spins = false;
        let longest = self.network.config.options.osd_heartbeat_grace / 10;
        self.settings.redial_timeout = self.settings.redial_timeout.min(longest);
        self.settings.redials_lossy = true;
        self.default_policy(Policy::stateless_server())
    }

    /// A monitor that does not answer must be left far sooner than another peer.
    pub(crate) fn for_monitors(mut self, poses_as: Option<EntityAddr>) -> Self {
        self.settings.handshake_timeout = self.network.config.options.mon_client_hunt_interval;
        self.settings.idle_timeout = self.network.config.options.mon_client_ping_timeout;
        Self { poses_as, ..self.label("monitor") }
    }

    /// Sets the policy for the types of peer that have none of their own.
    pub fn default_policy(mut self, policy: Policy) -> Self {
        self.policies.set_default(policy);
        self
    }

    /// Gives one type of peer its own policy, and with that its own throttle.
    pub fn policy(mut self, peer: EntityType, policy: Policy) -> Self {
        self.policies.set(peer, policy);
        self
    }

    /// The messenger, which hands all that arrives to `handler`.
    pub fn build(self, handler: impl Handler) -> Arc<dyn Messenger> {
        let Self { network, name, label, policies, stack, settings, poses_as } = self;
        let workers = network.workers.clone();
        let parts = Parts { name, settings, policies, handler: Arc::new(handler), workers };
        let messenger: Arc<dyn Messenger> = match stack {
            #[cfg(feature = "rdma")]
            StackType::Rdma => Arc::new(
                RdmaStack::with_fabric(parts, network.dispatcher.clone()).posing_as(poses_as),
            ),
            _ => Arc::new(PosixStack::new(parts).posing_as(poses_as)),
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
