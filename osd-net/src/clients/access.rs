//! Decides whether a client's request may be served.

use std::fmt;
use std::sync::OnceLock;

use dashmap::{DashMap, Entry};
use osd_net_msgr::log_limited;

use super::caps::Capabilities;
use crate::messages::{Errno, OsdMap, OsdOp, Pool};
use crate::monitor::{MonSubscription, Monitor};
use crate::{Connection, Principal};

/// Checks each request against the client's [`Capabilities`] and, in a cluster, against the OSD
/// map.
///
/// Make it before the OSD starts, since requests can arrive while the OSD boots. Then:
///
/// 1. In a cluster, call [`set_monitor`](Self::set_monitor) once the OSD has started.
/// 2. Call [`check`](Self::check) for each request.
/// 3. Call [`forget`](Self::forget) at each connection's [final event](crate::Event::is_final).
///    Without that, the capabilities of closed connections pile up.
///
/// A client that was let in without a key has no capabilities to check, and may do anything.
pub struct AccessControl {
    /// The parsed capabilities of each authenticated client, by the id of its connection.
    capabilities: DashMap<u64, Capabilities>,
    is_in_cluster: bool,
    monitor: OnceLock<MonSubscription>,
}

/// What [`AccessControl::check`] found out about a request that may be served.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Admitted {
    /// How many copies of each object the request's pool calls for. The client takes a successful
    /// write to mean that they all exist. A standalone OSD has no pools, and gets `None`.
    pub pool_size: Option<u8>,
}

impl AccessControl {
    /// Makes the access control of an OSD without monitors. No pool has a name there, so a grant
    /// that names a pool allows nothing.
    pub fn standalone() -> Self {
        Self { capabilities: DashMap::new(), is_in_cluster: false, monitor: OnceLock::new() }
    }

    /// Makes the access control of an OSD that [joins](crate::OsdBuilder::join) a cluster. It
    /// admits no request until [`set_monitor`](Self::set_monitor) has been called.
    pub fn in_cluster() -> Self {
        Self { is_in_cluster: true, ..Self::standalone() }
    }

    /// Takes the OSD map from `monitor` from now on, without keeping that monitor client alive.
    /// Only the first call has an effect, and none has on a standalone OSD.
    pub fn set_monitor(&self, monitor: &Monitor) {
        self.monitor.get_or_init(|| monitor.subscribe());
    }

    /// Decides whether the client on `connection` may make `request`.
    ///
    /// # Errors
    /// Returns the error number with which to answer the request:
    ///
    /// - [`Errno::NOT_PERMITTED`] if the client's capabilities do not allow every operation, or if
    ///   the OSD is in a cluster and the client's ticket is not from a monitor.
    /// - [`Errno::TRY_AGAIN`] if the client's OSD map is newer than ours.
    /// - [`Errno::NO_ENTRY`] if the OSD map has no such pool.
    pub fn check(&self, connection: &Connection, request: &OsdOp) -> Result<Admitted, Errno> {
        if !self.is_in_cluster {
            self.check_capabilities(connection, request, None)?;
            return Ok(Admitted { pool_size: None });
        }
        // Only monitors assign global ids. A client without one was authenticated from the local
        // keyring, in the moment before the monitor client started.
        if connection.principal().is_some_and(|principal| principal.global_id() == 0) {
            return Err(Errno::NOT_PERMITTED);
        }
        let map = self.monitor.get().and_then(MonSubscription::osd_map);
        let pool = find_pool(map.as_deref(), request)?;
        self.check_capabilities(connection, request, Some(&pool.name))?;
        Ok(Admitted { pool_size: Some(pool.size) })
    }

    /// Frees what is cached for a connection that has closed.
    pub fn forget(&self, connection: &Connection) {
        self.capabilities.remove(&connection.id());
    }

    fn check_capabilities(
        &self,
        connection: &Connection,
        request: &OsdOp,
        pool_name: Option<&str>,
    ) -> Result<(), Errno> {
        let Some(principal) = connection.principal() else { return Ok(()) };
        let is_allowed = match self.capabilities.entry(connection.id()) {
            Entry::Occupied(cached) => cached.get().allow(request, pool_name),
            // A queued request can outlive its connection, and nothing would remove a new entry.
            Entry::Vacant(_) if connection.is_closed() => {
                parse_capabilities(&principal).allow(request, pool_name)
            }
            Entry::Vacant(entry) => {
                entry.insert(parse_capabilities(&principal)).allow(request, pool_name)
            }
        };
        if is_allowed { Ok(()) } else { Err(Errno::NOT_PERMITTED) }
    }
}

/// Finds the request's pool. A client may learn of a new pool, or of this OSD's boot, before this
/// OSD does, so a client with a newer map is told to send the request again.
fn find_pool<'a>(map: Option<&'a OsdMap>, request: &OsdOp) -> Result<&'a Pool, Errno> {
    let map = map.filter(|map| map.epoch() >= request.epoch()).ok_or(Errno::TRY_AGAIN)?;
    map.pools().iter().find(|pool| pool.id == request.pool()).ok_or(Errno::NO_ENTRY)
}

/// A string that cannot be interpreted allows nothing, because a part that we skipped might have
/// been a restriction.
fn parse_capabilities(principal: &Principal) -> Capabilities {
    principal.capabilities().parse().unwrap_or_else(|error| {
        log_limited!(WARN, "{} may do nothing: {error}", principal.name());
        Capabilities::default()
    })
}

impl fmt::Debug for AccessControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AccessControl")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::Op;

    #[test]
    fn a_pool_is_missing_only_in_a_map_as_new_as_the_clients() {
        let map = OsdMap::with_pools(7, vec![Pool { id: 1, name: "images".into(), size: 3 }]);
        let find = |map, pool, epoch| {
            let request = OsdOp::new(pool, "object", Op::Stat).placed(0, 0, epoch);
            find_pool(map, &request).map(|pool| pool.size)
        };
        assert_eq!(find(Some(&map), 1, 6), Ok(3));
        assert_eq!(find(Some(&map), 1, 7), Ok(3));
        assert_eq!(find(Some(&map), 2, 7), Err(Errno::NO_ENTRY));
        assert_eq!(find(Some(&map), 2, 8), Err(Errno::TRY_AGAIN));
        assert_eq!(find(None, 1, 0), Err(Errno::TRY_AGAIN));
    }
}
