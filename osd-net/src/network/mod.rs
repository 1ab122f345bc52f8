//! What a process makes once, and builds its messengers from.

mod builder;

use std::fmt;
use std::io;
use std::sync::{Arc, Weak};

use osd_net_msgr::Workers;
use osd_net_msgr::auth::Auth;
use osd_net_msgr::driver::DatagramFabric;
use osd_net_msgr::thread::{self, Name};
#[cfg(feature = "rdma")]
use osd_net_rdma::{Dispatcher, verbs};
use parking_lot::Mutex;
use tokio::task::AbortHandle;

pub use self::builder::MessengerBuilder;
use crate::perf::Perf;
use crate::{Config, Messenger, Thread};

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
        let budget = config.memory_budget().map_err(io::Error::other)?;
        let workers = Workers::start(count as usize, cpus)?.with_memory_budget(budget);
        #[cfg(feature = "rdma")]
        let dispatcher = Dispatcher::new(verbs::Libibverbs, config.rdma_settings())?;
        Ok(Self {
            config: Arc::new(config.clone()),
            auth,
            perf: Arc::new(Perf::new(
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

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Network")
    }
}
