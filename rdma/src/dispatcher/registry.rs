//! The registry of open devices, with a cached list of the host's ports.
//!
//! A device is opened when the first link needs it, and stays open until it is lost or the
//! dispatcher is dropped. Listing ports and opening or closing a device are slow, so only the
//! set-up thread calls the methods that do so.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use osd_net_msgr::{Error, RdmaFault};
use parking_lot::Mutex;

use super::poll_set::PollSet;
use crate::device::{Device, MemlockShare, PortGid, PortQuery, Selector, Settings};
use crate::verbs::{Interface, Port, Verbs};

/// The cached ports expire because some changes, such as a new MTU, raise no event.
const PORT_CACHE_TTL: Duration = Duration::from_secs(5);

pub(super) struct DeviceRegistry {
    verbs: Box<dyn Verbs>,
    settings: Arc<Settings>,
    /// One set for each polling thread. Every open device is in exactly one of them.
    pub(super) poll_sets: Vec<Arc<PollSet>>,
    host: Mutex<HostCache>,
    /// Every device that has not been closed yet, which includes lost ones that still have QPs.
    unclosed: Mutex<Vec<Weak<Device>>>,
}

/// The host as it was last listed. Listing opens every device, which is too slow for each new link.
#[derive(Default)]
struct HostCache {
    ports: Vec<Port>,
    interfaces: HashMap<IpAddr, Interface>,
    /// This is `None` if the ports must be listed again.
    listed_at: Option<Instant>,
    selector: Selector,
}

impl DeviceRegistry {
    pub(super) fn new(verbs: Box<dyn Verbs>, settings: Arc<Settings>) -> io::Result<Self> {
        let poll_sets =
            (0..settings.pollers.max(1)).map(|_| PollSet::new()).collect::<io::Result<_>>()?;
        Ok(Self { verbs, settings, poll_sets, host: Mutex::default(), unclosed: Mutex::default() })
    }

    pub(super) fn devices(&self) -> Vec<Arc<Device>> {
        self.poll_sets.iter().flat_map(|poll_set| poll_set.devices()).collect()
    }

    /// Returns the device, port and GID for `query`. The device is opened if it is not open yet.
    pub(super) fn resolve(&self, query: &PortQuery) -> Result<(Arc<Device>, PortGid), Error> {
        let host = &mut *self.host.lock();
        // Only an open device reports changes to its ports, so the cache is trusted for no other.
        if host.listed_at.is_some_and(|at| at.elapsed() < PORT_CACHE_TTL)
            && let Ok(candidates) = self.candidates(host, query)
            && let Some(device) = self.find_open(&candidates[0].device)
        {
            return Ok((device, candidates[0].clone()));
        }
        self.list_ports(host)?;
        // A card that cannot be opened must not hide the next.
        let mut errors = Vec::new();
        for port_gid in self.candidates(host, query)? {
            match self
                .find_open(&port_gid.device)
                .map_or_else(|| self.open(host, &port_gid, query), Ok)
            {
                Ok(device) => return Ok((device, port_gid)),
                Err(error) => {
                    errors.push(format!("cannot use RDMA device {}: {error}", port_gid.device))
                }
            }
        }
        Err(Error::rdma(errors.join("; ")))
    }

    /// Returns the best port for `query`, and opens no device.
    pub(super) fn choose(&self, query: &PortQuery) -> Result<PortGid, Error> {
        let host = &mut *self.host.lock();
        self.list_ports(host)?;
        Ok(self.candidates(host, query)?.swap_remove(0))
    }

    fn list_ports(&self, host: &mut HostCache) -> Result<(), Error> {
        host.listed_at = None;
        host.ports =
            self.verbs.ports().map_err(|error| Error::rdma(describe_list_error(&error)))?;
        (host.listed_at, host.interfaces) = (Some(Instant::now()), HashMap::new());
        Ok(())
    }

    fn candidates(
        &self,
        host: &mut HostCache,
        query: &PortQuery,
    ) -> Result<Vec<PortGid>, RdmaFault> {
        let HostCache { ports, interfaces, selector, .. } = host;
        let ip = query.local_ip();
        let interface = *interfaces.entry(ip).or_insert_with(|| self.verbs.interface(ip));
        // Among equally good ports an open device's comes first, because it pins no more memory.
        ports.sort_by_key(|port| self.find_open(&port.device).is_none());
        selector.candidates(ports, query, interface, &self.settings)
    }

    fn find_open(&self, name: &str) -> Option<Arc<Device>> {
        self.devices().into_iter().find(|device| device.name == name && !device.is_lost())
    }

    /// Opens a device, and gives it to the polling thread that has the fewest.
    fn open(
        &self,
        host: &mut HostCache,
        port_gid: &PortGid,
        query: &PortQuery,
    ) -> io::Result<Arc<Device>> {
        let budget = self.memlock_share(host, &port_gid.device, query)?;
        let device = Device::open(&*self.verbs, port_gid, budget, &self.settings)?;
        let mut unclosed = self.unclosed.lock();
        unclosed.retain(|device| device.strong_count() > 0);
        unclosed.push(Arc::downgrade(&device));
        if let Some(poll_set) = self.poll_sets.iter().min_by_key(|set| set.devices().len()) {
            poll_set.add(device.clone());
        }
        Ok(device)
    }

    /// Memlock limits the whole process. What the open devices leave of it is shared by this one and the
    /// others that the options name, in proportion to how often their regions will be registered.
    fn memlock_share(
        &self,
        host: &mut HostCache,
        name: &str,
        query: &PortQuery,
    ) -> io::Result<MemlockShare> {
        let registrations = |query: &PortQuery| match query {
            PortQuery::Rail(_) => 1,
            _ => 1 + self.settings.rails.len(),
        };
        let Some(limit) = self.verbs.memlock() else {
            return Ok(MemlockShare { bytes: usize::MAX, registrations: registrations(query) });
        };
        let unclosed: Vec<_> = self.unclosed.lock().iter().filter_map(Weak::upgrade).collect();
        // The device would otherwise stay small for as long as it is open.
        if unclosed.iter().any(|device| device.is_lost()) {
            return Err(io::Error::other(
                "a lost device still pins its memory, until it is closed",
            ));
        }
        let mut to_open = HashMap::from([(name.to_owned(), registrations(query))]);
        let links = self.settings.listen_addrs.iter().copied().map(PortQuery::Check);
        for query in links.chain(self.settings.rails.iter().copied().map(PortQuery::Rail)) {
            if let Ok(candidates) = self.candidates(host, &query)
                && self.find_open(&candidates[0].device).is_none()
            {
                let count = to_open.entry(candidates[0].device.clone()).or_default();
                *count = registrations(&query).max(*count);
            }
        }
        let left = limit.saturating_sub(unclosed.iter().map(|device| device.memlock_bytes).sum());
        let registrations = to_open[name];
        Ok(MemlockShare {
            bytes: left / to_open.values().sum::<usize>() * registrations,
            registrations,
        })
    }

    /// Acts on an asynchronous event: fails each QP whose port or GID has gone.
    pub(super) fn recheck_ports(&self) {
        self.host.lock().listed_at = None;
        self.devices().iter().for_each(|device| device.fail_qps_without_port());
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
