//! The list of open devices. Its slow calls belong on the set-up thread.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net_msgr::Error;
use parking_lot::Mutex;

use super::Site;
use super::poller::Roster;
use crate::Settings;
use crate::device::Device;
use crate::verbs::{Port, Verbs};

/// Some changes, such as that of an MTU, come with no event.
const LIST_LIFETIME: Duration = Duration::from_secs(5);

pub(super) struct Fleet {
    verbs: Box<dyn Verbs>,
    settings: Arc<Settings>,
    /// One for each polling thread.
    pub rosters: Vec<Arc<Roster>>,
    /// As last listed. Listing opens every device, which is too slow to do for each link.
    ports: Mutex<Vec<Port>>,
    listed_at: Mutex<Instant>,
}

impl Fleet {
    pub fn new(verbs: Box<dyn Verbs>, settings: Arc<Settings>) -> io::Result<Self> {
        let rosters =
            (0..settings.pollers.max(1)).map(|_| Roster::new()).collect::<io::Result<_>>()?;
        Ok(Self {
            verbs,
            settings,
            rosters,
            ports: Mutex::default(),
            listed_at: Mutex::new(Instant::now()),
        })
    }

    pub fn devices(&self) -> Vec<Arc<Device>> {
        self.rosters.iter().flat_map(|roster| roster.devices()).collect()
    }

    /// The site for links on `local`, and its device, which is opened if need be.
    pub fn locate(&self, local: IpAddr) -> Result<(Arc<Device>, Site), Error> {
        let choose = || {
            // Where any device will do, one that is open pins no more memory.
            let mut ports = self.ports.lock();
            ports.sort_by_key(|port| self.find(&port.device).is_none());
            Site::choose(&ports, local, &self.settings).map_err(Error::Rdma)
        };
        // Only an open device tells us of changes, so the list is trusted for no other.
        if self.listed_at.lock().elapsed() < LIST_LIFETIME
            && let Ok(site) = choose()
            && let Some(device) = self.find(&site.device)
        {
            return Ok((device, site));
        }
        self.list_ports().map_err(|error| Error::Rdma(cannot_list(&error)))?;
        let site = choose()?;
        let device = self.find(&site.device).map_or_else(|| self.open(&site.device), Ok)?;
        Ok((device, site))
    }

    fn find(&self, name: &str) -> Option<Arc<Device>> {
        self.devices().into_iter().find(|device| device.name == name && !device.is_lost())
    }

    fn open(&self, name: &str) -> Result<Arc<Device>, Error> {
        let device = Device::open(&*self.verbs, name, &self.settings)
            .map_err(|error| Error::Rdma(format!("cannot use RDMA device {name}: {error}")))?;
        let lightest = self.rosters.iter().min_by_key(|roster| roster.devices().len());
        lightest.into_iter().for_each(|roster| roster.add(device.clone()));
        Ok(device)
    }

    fn list_ports(&self) -> io::Result<()> {
        let listed = self.verbs.ports();
        *self.listed_at.lock() = Instant::now();
        *self.ports.lock() = listed.as_ref().cloned().unwrap_or_default();
        listed.map(drop)
    }

    /// After an event: fails the queue pairs whose port or address has gone.
    pub fn review(&self) {
        // A failure to list, as when files run out, says nothing about the ports.
        if self.list_ports().is_ok() {
            let ports = self.ports.lock();
            for device in self.devices() {
                for inlet in device.inlets.iter().filter(|inlet| !inlet.site.is_among(&ports)) {
                    inlet.fail(format!("port {} went down or lost its address", inlet.site.port));
                }
            }
        }
        self.drop_missing();
    }

    /// Lets go of the devices that have been removed. Their removal may be waiting for that.
    pub fn drop_missing(&self) {
        for device in self.devices().iter().filter(|device| !device.nic.is_present()) {
            device.lose("it was removed");
        }
        self.rosters.iter().for_each(|roster| roster.drop_lost());
    }
}

fn cannot_list(error: &io::Error) -> String {
    let advice = match error.kind() {
        io::ErrorKind::Unsupported => {
            return "there is no RDMA device, since this kernel has no RDMA support: load \
                    ib_uverbs and the card's driver, or set ms_type to async+posix"
                .into();
        }
        io::ErrorKind::PermissionDenied => "give this user access to /dev/infiniband/uverbs*",
        _ => "check `ibv_devinfo`",
    };
    format!("cannot list RDMA devices ({error}): {advice}")
}
