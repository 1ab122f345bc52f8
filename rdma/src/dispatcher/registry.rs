//! The registry of open devices, with a cached list of the host's ports.
//!
//! A device is opened when the first link needs it, and stays open until it is lost or the
//! dispatcher is dropped. Listing ports and opening or closing a device are slow, so only the
//! set-up thread calls the methods that do so.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net_msgr::Error;
use parking_lot::Mutex;

use super::poll_set::PollSet;
use crate::device::{Device, PortGid, Settings};
use crate::verbs::{Port, Verbs};

/// The cached ports expire because some changes, such as a new MTU, raise no event.
const PORT_CACHE_TTL: Duration = Duration::from_secs(5);

pub(super) struct DeviceRegistry {
    verbs: Box<dyn Verbs>,
    settings: Arc<Settings>,
    /// One set for each polling thread. Every open device is in exactly one of them.
    pub(super) poll_sets: Vec<Arc<PollSet>>,
    /// The ports as last listed. Listing opens every device, which is too slow for each new link.
    ports: Mutex<Vec<Port>>,
    ports_listed_at: Mutex<Instant>,
}

impl DeviceRegistry {
    pub(super) fn new(verbs: Box<dyn Verbs>, settings: Arc<Settings>) -> io::Result<Self> {
        let poll_sets =
            (0..settings.pollers.max(1)).map(|_| PollSet::new()).collect::<io::Result<_>>()?;
        Ok(Self {
            verbs,
            settings,
            poll_sets,
            ports: Mutex::default(),
            ports_listed_at: Mutex::new(Instant::now()),
        })
    }

    pub(super) fn devices(&self) -> Vec<Arc<Device>> {
        self.poll_sets.iter().flat_map(|poll_set| poll_set.devices()).collect()
    }

    /// Returns the device, port and GID for links on the address `local`. The device is opened if
    /// it is not open yet.
    pub(super) fn resolve(&self, local: IpAddr) -> Result<(Arc<Device>, PortGid), Error> {
        // Only an open device reports changes to its ports, so the cache is trusted for no other.
        if self.ports_listed_at.lock().elapsed() < PORT_CACHE_TTL
            && let Ok(port_gid) = self.choose_cached(local)
            && let Some(device) = self.find_open(&port_gid.device)
        {
            return Ok((device, port_gid));
        }
        self.refresh_ports().map_err(|error| Error::Rdma(describe_list_error(&error)))?;
        let port_gid = self.choose_cached(local)?;
        let name = &port_gid.device;
        let device = self.find_open(name).map_or_else(|| self.open(name), Ok)?;
        Ok((device, port_gid))
    }

    fn choose_cached(&self, local: IpAddr) -> Result<PortGid, Error> {
        let mut ports = self.ports.lock();
        // Among equally good ports an open device's comes first, because it pins no more memory.
        ports.sort_by_key(|port| self.find_open(&port.device).is_none());
        PortGid::choose(&ports, local, &self.settings).map_err(Error::Rdma)
    }

    fn find_open(&self, name: &str) -> Option<Arc<Device>> {
        self.devices().into_iter().find(|device| device.name == name && !device.is_lost())
    }

    /// Opens a device, and gives it to the polling thread that has the fewest.
    fn open(&self, name: &str) -> Result<Arc<Device>, Error> {
        let device = Device::open(&*self.verbs, name, &self.settings)
            .map_err(|error| Error::Rdma(format!("cannot use RDMA device {name}: {error}")))?;
        if let Some(poll_set) = self.poll_sets.iter().min_by_key(|set| set.devices().len()) {
            poll_set.add(device.clone());
        }
        Ok(device)
    }

    /// Lists the ports into the cache. A failure empties the cache.
    fn refresh_ports(&self) -> io::Result<()> {
        let listed = self.verbs.ports();
        *self.ports_listed_at.lock() = Instant::now();
        *self.ports.lock() = listed.as_ref().cloned().unwrap_or_default();
        listed.map(drop)
    }

    /// Lists the ports after an asynchronous event, and fails each QP whose port or GID has gone.
    pub(super) fn recheck_ports(&self) {
        // Listing can fail for lack of file descriptors, which says nothing about the ports.
        if self.refresh_ports().is_ok() {
            let ports = self.ports.lock();
            for device in self.devices() {
                device.fail_qps_without_port(&ports);
            }
        }
        self.release_lost_devices();
    }

    /// Drops the registry's references to devices that are lost or have been removed. The kernel
    /// may hold up a device's removal until this process has closed it.
    pub(super) fn release_lost_devices(&self) {
        for device in self.devices().iter().filter(|device| !device.raw.is_present()) {
            device.mark_lost("it was removed");
        }
        self.poll_sets.iter().for_each(|poll_set| poll_set.remove_lost());
    }
}

fn describe_list_error(error: &io::Error) -> String {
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
