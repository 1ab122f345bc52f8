//! Builds messengers from a configuration.

use std::io;
use std::sync::Arc;

use osd_net_msgr::auth::Auth;
use osd_net_msgr::driver::Parts;
use osd_net_msgr::engine::Settings;
use osd_net_msgr::thread::{self, Name};
use osd_net_msgr::{Policies, PosixStack, Workers};
#[cfg(feature = "rdma")]
use osd_net_rdma::{Dispatcher, RdmaStack, verbs};

use crate::config::StackType;
use crate::{Config, EntityAddr, EntityName, EntityType, Handler, Messenger, Policy, Thread};

/// What a process's messengers share: the `msgr-worker-N` threads and the RDMA dispatcher.
///
/// The threads are joined once it and all its messengers have been dropped.
pub struct Network {
    pub(crate) config: Config,
    pub(crate) auth: Auth,
    // Before the dispatcher, whose queue pairs the workers' connections must let go of first.
    pub(crate) workers: Workers,
    #[cfg(feature = "rdma")]
    pub(crate) dispatcher: Arc<Dispatcher>,
}

impl Network {
    /// Reads the keyring and starts the workers. No RDMA device is touched until a messenger needs one.
    pub fn new(config: &Config) -> io::Result<Self> {
        let options = &config.options;
        if config.wants_rdma() {
            let unsupported = |why| Err(io::Error::new(io::ErrorKind::Unsupported, why));
            if options.ms_async_rdma_cm || options.ms_async_rdma_type == "iwarp" {
                return unsupported(
                    "ms_async_rdma_cm and iWARP are not supported: turn them off on every peer",
                );
            }
            if !cfg!(feature = "rdma") {
                return unsupported(
                    "this build has no RDMA: build with the `rdma` feature, or set ms_type to \
                     async+posix",
                );
            }
        }
        let (count, cpus) = (options.ms_async_op_threads.0, &options.ms_async_affinity_cores);
        Ok(Self {
            config: config.clone(),
            auth: config.auth().map_err(io::Error::other)?,
            workers: Workers::start(count as usize, cpus)?,
            #[cfg(feature = "rdma")]
            dispatcher: Dispatcher::new(verbs::Libibverbs, config.rdma_settings())?,
        })
    }

    /// Begins a messenger that peers will know as `name`.
    pub fn messenger(&self, name: EntityName) -> MessengerBuilder<'_> {
        let policies = Policies::new(Policy::lossy_client());
        let (stack, settings) =
            (self.config.public_stack(), self.config.messenger_settings(self.auth.clone()));
        MessengerBuilder { network: self, name, policies, stack, settings, poses_as: None }
    }
}

/// A messenger in the making. By default it is on the public network, and its sessions are lossy.
#[must_use]
pub struct MessengerBuilder<'a> {
    network: &'a Network,
    name: EntityName,
    policies: Policies,
    stack: StackType,
    settings: Settings,
    poses_as: Option<EntityAddr>,
}

impl MessengerBuilder<'_> {
    /// Takes its stack from `ms_cluster_type` instead of `ms_public_type`.
    pub fn on_cluster_network(mut self) -> Self {
        self.stack = self.network.config.cluster_stack();
        self
    }

    /// A monitor that does not answer must be left far sooner than another peer.
    pub(crate) fn for_monitors(mut self, poses_as: Option<EntityAddr>) -> Self {
        self.settings.handshake_timeout = self.network.config.options.mon_client_hunt_interval;
        self.settings.idle_timeout = self.network.config.options.mon_client_ping_timeout;
        Self { poses_as, ..self }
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
        let Self { network, name, policies, stack, settings, poses_as } = self;
        let workers = network.workers.clone();
        let parts = Parts { name, settings, policies, handler: Arc::new(handler), workers };
        match stack {
            #[cfg(feature = "rdma")]
            StackType::Rdma => Arc::new(
                RdmaStack::with_fabric(parts, network.dispatcher.clone()).posing_as(poses_as),
            ),
            _ => Arc::new(PosixStack::new(parts).posing_as(poses_as)),
        }
    }
}

/// Starts a thread as the module starts its own: it returns once the thread has its name, which
/// gets a number if another thread started this way has it. A name has at most 15 bytes.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    thread::spawn(Name::Sole(name), "embedder", work)
}

/// Makes it safe to fork or to run a child while RDMA is in use.
///
/// The module does this itself before it opens a device. Call it at the start of `main` if other
/// code in the process may use libibverbs first. A child must not use the parent's messengers or
/// received payloads, so a daemon that detaches makes its [`Network`] afterwards.
pub fn before_fork() -> io::Result<()> {
    #[cfg(feature = "rdma")]
    verbs::prepare_for_fork()?;
    Ok(())
}
