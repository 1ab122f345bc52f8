//! What is known of one client's connection, as in Ceph's `Session`.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, OnceLock};

use dashmap::{DashMap, Entry};
use osd_net_msgr::log_limited;
use osd_net_msgr::messenger::socket_addrs;
use parking_lot::Mutex;

use super::caps::{Capabilities, Needs};
use super::grant::Context;
use super::write_log::Lease;
use crate::config::Config;
use crate::handle::OsdHandle;
use crate::messages::{Errno, OsdMap, OsdOp, Pool, maps_after};
use crate::{Connection, EntityName, Principal};

pub(super) struct Session {
    pub(super) connection: Connection,
    pub(super) name: EntityName,
    /// A client that was let in without a key has none to check, and may do anything.
    capabilities: Option<Capabilities>,
    /// Only monitors assign global ids. A client with a key and no id was authenticated from the local
    /// keyring, as happens in the moment before the monitor client starts.
    pub(super) has_local_ticket: bool,
    /// The newest epoch that the client has been sent.
    shared_epoch: Mutex<u32>,
    /// This is set at the client's first write.
    pub(super) log: OnceLock<Arc<Lease>>,
    /// This is `None` for the sessions of an [`AccessControl`](super::AccessControl).
    pub(super) osd: Option<OsdHandle>,
}

/// The sessions, by the id of the connection.
pub(super) struct Sessions {
    open: DashMap<u64, Arc<Session>>,
    osd: Option<OsdHandle>,
}

impl Sessions {
    pub(super) fn new(osd: Option<OsdHandle>) -> Self {
        Self { open: DashMap::new(), osd }
    }

    #[inline]
    pub(super) fn of(&self, connection: &Connection) -> Arc<Session> {
        match self.open.entry(connection.id()) {
            Entry::Occupied(session) => session.get().clone(),
            // A queued request can outlive its connection, and nothing would remove a new entry.
            Entry::Vacant(_) if connection.is_closed() => self.begin(connection),
            Entry::Vacant(entry) => entry.insert(self.begin(connection)).clone(),
        }
    }

    #[cold]
    fn begin(&self, connection: &Connection) -> Arc<Session> {
        let principal = connection.principal();
        Arc::new(Session {
            connection: connection.clone(),
            name: connection.peer_name().unwrap_or(EntityName::client(-1)),
            capabilities: principal.as_deref().map(parse_capabilities),
            has_local_ticket: principal.is_some_and(|it| it.global_id() == 0),
            shared_epoch: Mutex::new(0),
            log: OnceLock::new(),
            osd: self.osd.clone(),
        })
    }

    pub(super) fn forget(&self, connection: &Connection) {
        self.open.remove(&connection.id());
    }
}

impl Session {
    pub(super) fn check_capabilities(
        &self,
        request: &OsdOp,
        needs: &Needs,
        pool: Option<&Pool>,
        config: Option<&Config>,
    ) -> Result<(), Errno> {
        let Some(capabilities) = &self.capabilities else { return Ok(()) };
        let context = Context {
            pool_name: pool.map(|pool| &*pool.name),
            pool,
            client_ip: Some(&|| client_ip(&self.connection)),
            config,
        };
        capabilities.meet(request, needs, context).then_some(()).ok_or(Errno::NOT_PERMITTED)
    }

    /// Sends the maps after `its_epoch`. Returns whether the client has our map, or soon will.
    #[inline]
    pub(super) fn share_map(&self, map: &OsdMap, its_epoch: u32) -> bool {
        // The epoch 0 is that of a client which keeps no map.
        its_epoch >= map.epoch() || (its_epoch > 0 && self.send_maps(map, its_epoch))
    }

    fn send_maps(&self, map: &OsdMap, its_epoch: u32) -> bool {
        let mut shared = self.shared_epoch.lock();
        if *shared < map.epoch()
            && let Some(maps) =
                maps_after(map, its_epoch.max(*shared), self.connection.features().unwrap_or(0))
            && self.connection.reply(maps).is_ok()
        {
            *shared = map.epoch();
        }
        *shared >= map.epoch()
    }
}

/// Returns the address that the client's socket has. The one that it claims proves nothing.
pub(crate) fn client_ip(connection: &Connection) -> IpAddr {
    socket_addrs(connection)
        .map_or(Ipv4Addr::UNSPECIFIED.into(), |addrs| addrs.remote.ip().to_canonical())
}

/// A string that cannot be interpreted allows nothing, because a part that we skipped might have
/// been a restriction.
pub(crate) fn parse_capabilities(principal: &Principal) -> Capabilities {
    principal.capabilities().parse().unwrap_or_else(|error| {
        log_limited!(WARN, "{} may do nothing: {error}", principal.name());
        Capabilities::default()
    })
}
