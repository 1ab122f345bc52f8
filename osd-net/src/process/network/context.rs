//! [`Network`], which a process makes once and builds all its messengers from.

use std::fmt;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use osd_net_msgr::auth::{AuthConfig, Credentials};
use osd_net_msgr::transport::UdProvider;
use osd_net_msgr::{Placement, Worker, Workers};
#[cfg(feature = "rdma")]
use osd_net_rdma::{Dispatcher, verbs};
use tokio::task::AbortHandle;

use super::registry::MessengerRegistry;
use crate::process::config::{Config, ConfigError, LiveConfig};
use crate::process::perf::PerfCollection;

/// The resources that all messengers of a process share: the configuration, the keys, the
/// `msgr-worker-N` threads and the RDMA dispatcher. Ceph keeps the like in its `CephContext` and
/// `NetworkStack`.
///
/// A clone shares the same resources. The threads are joined once every clone and every messenger
/// has been dropped.
#[derive(Clone)]
pub struct Network {
    config: Arc<Config>,
    pub(crate) live_config: Arc<LiveConfig>,
    pub(crate) auth: AuthConfig,
    /// An OSD sets these two for the messengers that it builds.
    pub(crate) placement: Placement,
    pub(crate) features: u64,
    pub(crate) perf: Arc<PerfCollection>,
    pub(crate) messengers: Arc<MessengerRegistry>,
    // Fields are dropped in order, and the workers' connections must release their queue pairs
    // before the dispatcher stops.
    pub(crate) workers: Workers,
    #[cfg(feature = "rdma")]
    pub(super) dispatcher: Arc<Dispatcher>,
}

impl Network {
    /// Reads the keyring and starts the workers. No RDMA device is opened until a messenger needs
    /// one.
    ///
    /// # Errors
    /// Fails with [`io::ErrorKind::Unsupported`] if the options ask for iWARP without the RDMA
    /// connection manager, or for RDMA in a build without it. Also fails if the keyring cannot be
    /// read or lacks this entity's key, if `ms_memory_budget` is too small, or if a thread cannot
    /// be started.
    pub fn new(config: &Config) -> io::Result<Self> {
        let (count, cpus) = (config.options.workers(), &config.options.ms_async_affinity_cores);
        Self::with_workers(config, || Workers::start(count, cpus))
    }

    /// Makes a network whose workers `start` gives, once the options have been checked.
    pub(crate) fn with_workers(
        config: &Config,
        start: impl FnOnce() -> io::Result<Workers>,
    ) -> io::Result<Self> {
        let options = &config.options;
        if config.wants_rdma() {
            let unsupported = |why| Err(io::Error::new(io::ErrorKind::Unsupported, why));
            if options.ms_async_rdma_type == "iwarp" && !options.ms_async_rdma_cm {
                return unsupported(
                    "iWARP needs the RDMA connection manager: set ms_async_rdma_cm",
                );
            }
            if !cfg!(feature = "rdma") {
                return unsupported(
                    "this build has no RDMA: build with the `rdma` feature, or set ms_type to \
                     async+posix",
                );
            }
        }
        let auth = config.auth().map_err(io::Error::other)?;
        let budget = config.memory_budget().map_err(io::Error::other)?;
        let workers = start()?.with_memory_budget(budget);
        #[cfg(feature = "rdma")]
        let dispatcher = Dispatcher::new(verbs::Libibverbs, config.rdma_settings())?;
        let mut placement = Placement::default();
        placement.locator = Some(crate::rados::pg::locate_write);
        Ok(Self {
            config: Arc::new(config.clone()),
            live_config: Arc::new(LiveConfig::new(config)),
            auth,
            placement,
            features: osd_net_msgr::proto::FEATURES,
            perf: Arc::new(PerfCollection::new(
                &workers,
                #[cfg(feature = "rdma")]
                Arc::downgrade(&dispatcher),
            )),
            messengers: Arc::default(),
            workers,
            #[cfg(feature = "rdma")]
            dispatcher,
        })
    }

    /// Hands every perf counter to the recorder of the `metrics` facade. Call this about once a
    /// second, and before a scrape. The call never delays a worker.
    pub fn export_metrics(&self) {
        self.perf.export();
    }

    /// Returns the `msgr-worker-N` threads, in their order.
    pub fn workers(&self) -> &[Worker] {
        self.workers.all()
    }

    /// Registers some of your own memory with each RDMA device, for as long as the network lives, and gives it back.
    ///
    /// RDMA then receives straight into the parts of it that you give to `lend_buffers`, and sends a payload that lies in
    /// it without a copy. On TCP that is so for any memory, and this call does nothing.
    ///
    /// The call blocks while open devices pin the memory, and a device that is opened later pins it then. Each counts it
    /// against memlock. One that cannot pin it logs a warning, and copies instead.
    pub fn register_memory(&self, memory: &'static mut [u8]) -> &'static mut [u8] {
        #[cfg(feature = "rdma")]
        let memory = self.dispatcher.register_memory(memory);
        memory
    }

    /// Returns the configuration that the network was made from.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Reads the keyring again, and uses its keys from the next handshake on. Connections that are open stay so. The
    /// call blocks while it reads the file.
    ///
    /// A process in a cluster does this by itself when the monitors refuse its key.
    ///
    /// # Errors
    /// Fails if the keyring cannot be read, or lacks this entity's key. The old keys then stay.
    pub fn reload_keyring(&self) -> Result<(), ConfigError> {
        self.credentials().map_or(Ok(()), |it| self.config.reload_keys(it).map(drop))
    }

    pub(crate) fn credentials(&self) -> Option<&Arc<Credentials>> {
        self.auth.connect_with.as_ref().or(self.auth.accept_with.as_ref())
    }

    /// Returns a network with the same threads, keys and RDMA dispatcher, whose messengers follow
    /// `config`. The options of those shared resources keep their values.
    pub(crate) fn reconfigured(&self, config: &Config) -> Result<Self, ConfigError> {
        let config = config.with_shared_options_of(&self.config);
        // Tickets belong to the credentials, so messengers that the embedder builds must share them.
        let auth = config.auth_with(self.credentials().cloned())?;
        let live_config = Arc::new(LiveConfig::new(&config));
        Ok(Self { config: Arc::new(config), live_config, auth, ..self.clone() })
    }

    /// Returns a network whose messengers and tasks run on a new thread, `heartbeat`.
    pub(crate) fn on_heartbeat_worker(&self) -> io::Result<Self> {
        let workers = self.workers.start_heartbeat_worker()?;
        self.perf.add_heartbeat_worker(&workers);
        Ok(Self { workers, ..self.clone() })
    }

    /// Runs a task on a worker until the returned guard is dropped.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> TaskGuard {
        TaskGuard(self.workers.spawn(task).abort_handle())
    }

    /// Returns the retransmissions of the RDMA port that serves this local address.
    pub(crate) fn rdma_retransmissions(&self, local: IpAddr) -> Option<u64> {
        #[cfg(feature = "rdma")]
        return self
            .dispatcher
            .choose_port(local, false)
            .ok()
            .and_then(|it| crate::process::perf::port_retransmissions(&it.device, it.port));
        #[cfg(not(feature = "rdma"))]
        {
            let _ = local;
            None
        }
    }

    /// Returns the source of RDMA datagram endpoints, or `None` in a build without RDMA.
    pub(crate) fn ud_provider(&self) -> Option<Arc<dyn UdProvider>> {
        #[cfg(feature = "rdma")]
        return Some(self.dispatcher.clone());
        #[cfg(not(feature = "rdma"))]
        None
    }
}

/// Aborts a task when it is dropped.
pub(crate) struct TaskGuard(AbortHandle);

impl Drop for TaskGuard {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Network")
    }
}
