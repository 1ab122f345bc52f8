//! The one object that a process's RDMA messengers share.

mod drain;
mod fleet;
mod poller;
mod setup;
mod site;

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};

use async_trait::async_trait;
use osd_net_msgr::Error;
use osd_net_msgr::driver::{Dialect, Endpoint, Fabric};
use osd_net_msgr::thread::{self, Name, Thread};
use parking_lot::Mutex;

use self::fleet::Fleet;
use self::poller::{Poller, Roster};
pub(crate) use self::setup::Setup;
pub use self::site::Site;
use crate::channel::{Conduit, Needs, Unconnected, WINDOWS};
use crate::datagrams::Carriers;
use crate::device::Device;
use crate::verbs::Verbs;
use crate::{DeviceStatus, Settings};

/// Owns the open devices and the `rdma-polling` thread.
/// Its threads start on first use, and are joined when it is dropped.
pub struct Dispatcher {
    threads: Mutex<Option<Threads>>,
    fleet: Arc<Fleet>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) carriers: Arc<Carriers>,
}

/// The set-up thread stops first, since its last queue pairs need the pollers to drain.
struct Threads {
    setup: Setup,
    _setup_thread: Thread,
    pollers: Vec<Polling>,
}

struct Polling {
    roster: Arc<Roster>,
    _thread: Thread,
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.setup.stop();
    }
}

impl Drop for Polling {
    fn drop(&mut self) {
        self.roster.stop();
    }
}

impl Dispatcher {
    /// A dispatcher over `verbs` that has not touched a device yet.
    pub fn new(verbs: impl Verbs, settings: Settings) -> io::Result<Arc<Self>> {
        let settings = Arc::new(settings);
        let fleet = Arc::new(Fleet::new(Box::new(verbs), settings.clone())?);
        Ok(Arc::new(Self { threads: Mutex::new(None), fleet, settings, carriers: Arc::default() }))
    }

    /// The state of each open device.
    pub fn status(&self) -> Vec<DeviceStatus> {
        self.fleet.devices().iter().map(|device| device.status()).collect()
    }

    /// A queue pair for a link on `local`.
    pub(crate) async fn conduit(
        &self,
        local: IpAddr,
        needs: impl FnOnce(&Device) -> Result<Needs, Error> + Send + 'static,
    ) -> Result<Conduit, Error> {
        let settings = self.settings.clone();
        self.at_site(local, move |device, site, setup| {
            Conduit::new(needs(&device)?, device, site, setup, settings)
        })
        .await
    }

    /// Finds the site for `local`, and does slow work there on the set-up thread.
    pub(crate) async fn at_site<T: Send + 'static>(
        &self,
        local: IpAddr,
        work: impl FnOnce(Arc<Device>, Site, Setup) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (fleet, setup) = (self.fleet.clone(), self.setup()?);
        setup
            .clone()
            .run(move || fleet.locate(local).and_then(|(device, site)| work(device, site, setup)))
            .await
    }

    /// The set-up thread. The first call starts all threads, from whichever thread makes it.
    fn setup(&self) -> Result<Setup, Error> {
        let mut threads = self.threads.lock();
        let cannot_start = |error| Error::Rdma(format!("cannot start the RDMA threads: {error}"));
        let started = threads.take().map_or_else(|| self.start(), Ok).map_err(cannot_start)?;
        Ok(threads.insert(started).setup.clone())
    }

    fn start(&self) -> io::Result<Threads> {
        let ((setup, jobs), fleet) = (Setup::new(), self.fleet.clone());
        let serve = move || setup::serve(&jobs, &fleet);
        let _setup_thread = thread::spawn(Name::Sole("rdma-setup"), "rdma-setup", serve)?;
        let mut threads = Threads { setup, _setup_thread, pollers: Vec::new() };
        let mut cpus = self.settings.poller_cpus.iter().copied().cycle();
        for roster in &self.fleet.rosters {
            let poller = Poller::new(roster.clone(), threads.setup.clone(), self.settings.spin);
            let (cpu, (report, pinned)) = (cpus.next(), mpsc::channel());
            let _thread = thread::spawn(Name::Sole("rdma-polling"), "rdma-poller", move || {
                let _ = report.send(cpu.map_or(Ok(()), thread::pin_to));
                poller.run();
            })?;
            threads.pollers.push(Polling { roster: roster.clone(), _thread });
            if let Ok(Err(error)) = pinned.recv() {
                tracing::warn!("ms_async_rdma_polling_cores: {error}");
            }
        }
        Ok(threads)
    }
}

#[async_trait]
impl Fabric for Dispatcher {
    async fn prepare(&self, local: IpAddr) -> Result<(), Error> {
        self.at_site(local, |_, _, _| Ok(())).await
    }

    async fn open(&self, local: IpAddr) -> Result<Box<dyn Endpoint>, Error> {
        let sends = self.settings.send_queue_depth + 1;
        let conduit = self.conduit(local, move |device| {
            let windows = if device.nic.abilities().windows { WINDOWS } else { 0 };
            Ok(Needs { sends, windows, slots: Vec::new() })
        });
        Ok(Box::new(Unconnected(conduit.await?)))
    }

    fn dialect(&self) -> Option<&dyn Dialect> {
        self.settings.ceph_peers.then_some(self)
    }
}
