//! The public handle on the device registry and the RDMA threads.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use osd_net_msgr::Error;
use parking_lot::Mutex;

use super::registry::DeviceRegistry;
use super::threads::Threads;
use crate::device::{DeviceStatus, Settings};
use crate::transport::ud::UdQpSet;
use crate::transport::{LocalPort, SetupQueue};
use crate::verbs::Verbs;

/// The owner of a process's open RDMA devices, and of the threads that serve them.
///
/// The threads start on first use. Dropping the dispatcher joins them, and so blocks until the
/// queue pairs that are being drained have been destroyed.
pub struct Dispatcher {
    threads: Mutex<Option<Threads>>,
    registry: Arc<DeviceRegistry>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) ud_qps: Arc<UdQpSet>,
}

impl Dispatcher {
    /// Creates a dispatcher. This opens no device and starts no thread.
    ///
    /// # Errors
    /// Fails if the eventfd of a polling thread cannot be created.
    pub fn new(verbs: impl Verbs, settings: Settings) -> io::Result<Arc<Self>> {
        let settings = Arc::new(settings);
        let registry = Arc::new(DeviceRegistry::new(Box::new(verbs), settings.clone())?);
        Ok(Arc::new(Self { threads: Mutex::new(None), registry, settings, ud_qps: Arc::default() }))
    }

    /// Returns the resources and counters of each open device.
    pub fn status(&self) -> Vec<DeviceStatus> {
        self.registry.devices().iter().map(|device| device.status()).collect()
    }

    /// Finds the port for the address `local`, opens its device if necessary, and passes it to
    /// `call`. All of that happens on the set-up thread.
    pub(crate) async fn with_port<T: Send + 'static>(
        &self,
        local: IpAddr,
        call: impl FnOnce(LocalPort) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let queue = self.setup_queue()?;
        let (registry, setup, settings) =
            (self.registry.clone(), queue.clone(), self.settings.clone());
        let job = move || {
            let (device, port_gid) = registry.resolve(local)?;
            call(LocalPort { device, port_gid, setup, settings })
        };
        queue.run(job).await
    }

    /// Returns the set-up thread's queue. The first successful call starts all the threads.
    fn setup_queue(&self) -> Result<SetupQueue, Error> {
        let mut threads = self.threads.lock();
        let running = match threads.take() {
            Some(running) => running,
            None => Threads::start(&self.registry, &self.settings)
                .map_err(|error| Error::Rdma(format!("cannot start the RDMA threads: {error}")))?,
        };
        Ok(threads.insert(running).setup.clone())
    }
}
