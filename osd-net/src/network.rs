//! Builds messengers from a configuration.

use std::io;
use std::sync::{Arc, Weak};

use osd_net_msgr::auth::Auth;
use osd_net_msgr::driver::{DatagramFabric, Parts};
use osd_net_msgr::engine::Settings;
use osd_net_msgr::thread::{self, Name};
use osd_net_msgr::{Policies, PosixStack, Workers};
#[cfg(feature = "rdma")]
use osd_net_rdma::{Dispatcher, RdmaStack, verbs};

use parking_lot::Mutex;
use tokio::task::AbortHandle;

use crate::config::StackType;
use crate::perf::Perf;
use crate::{Config, EntityAddr, EntityName, EntityType, Handler, Messenger, Policy, Thread};

/// What a process's messengers share: the `msgr-worker-N` threads and the RDMA dispatcher.
///
/// Clones share them. The threads are joined once every clone and all its messengers have been dropped.
#[derive(Clone)]
pub struct Network {
    pub(crate) config: Arc<Config>,
    pub(crate) auth: Auth,
    pub(crate) perf: Arc<Perf>,
    pub(crate) messengers: Arc<Messengers>,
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
        let auth = config.auth().map_err(io::Error::other)?;
        let workers = Workers::start(count as usize, cpus)?;
        #[cfg(feature = "rdma")]
        let dispatcher = Dispatcher::new(verbs::Libibverbs, config.rdma_settings())?;
        Ok(Self {
            config: Arc::new(config.clone()),
            auth,
            perf: Arc::new(Perf::new(
                workers.views(),
                #[cfg(feature = "rdma")]
                Arc::downgrade(&dispatcher),
            )),
            messengers: Arc::default(),
            workers,
            #[cfg(feature = "rdma")]
            dispatcher,
        })
    }

    /// Hands every count to the recorder of the `metrics` facade. Call it about once a second, and
    /// before a scrape. It holds no worker up.
    pub fn export_metrics(&self) {
        self.perf.export();
    }

    /// The options that it was made from.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Runs a task on a worker, for as long as the result is kept.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Task {
        Task(self.workers.spawn(task).abort_handle())
    }

    pub(crate) fn datagram_fabric(&self) -> Option<Arc<dyn DatagramFabric>> {
        #[cfg(feature = "rdma")]
        return Some(self.dispatcher.clone());
        #[cfg(not(feature = "rdma"))]
        None
    }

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

/// The messengers that have been built, each with its label.
#[derive(Default)]
pub(crate) struct Messengers(Mutex<Vec<(String, Weak<dyn Messenger>)>>);

impl Messengers {
    fn add(&self, label: String, messenger: &Arc<dyn Messenger>) {
        let mut all = self.0.lock();
        all.retain(|(_, it)| it.strong_count() > 0);
        all.push((label, Arc::downgrade(messenger)));
    }

    pub fn all(&self) -> Vec<(String, Arc<dyn Messenger>)> {
        self.0
            .lock()
            .iter()
            .filter_map(|(label, it)| Some((label.clone(), it.upgrade()?)))
            .collect()
    }
}

/// Stops a task on drop.
pub(crate) struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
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
