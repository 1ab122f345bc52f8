//! Decides whether a client's request may be served.

use std::fmt;
use std::sync::OnceLock;

use super::caps::Needs;
use super::placement::find_pool;
use super::session::Sessions;
use crate::messages::{Errno, OsdOp};
use crate::monitor::{MonSubscription, Monitor};
use crate::{Config, Connection};

/// Checks each request against the client's capabilities and, in a cluster, against the OSD
/// map. [`Requests`](crate::osd::Requests) does all this and more, and needs none of these calls.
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
    sessions: Sessions,
    is_in_cluster: bool,
    monitor: OnceLock<(MonSubscription, Config)>,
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
        Self { sessions: Sessions::new(None), is_in_cluster: false, monitor: OnceLock::new() }
    }

    /// Makes the access control of an OSD that [joins](crate::OsdBuilder::join) a cluster. It
    /// admits no request until [`set_monitor`](Self::set_monitor) has been called.
    pub fn in_cluster() -> Self {
        Self { is_in_cluster: true, ..Self::standalone() }
    }

    /// Takes the OSD map from `monitor` from now on, without keeping that monitor client alive.
    /// Only the first call has an effect, and none has on a standalone OSD.
    pub fn set_monitor(&self, monitor: &Monitor) {
        self.monitor.get_or_init(|| (monitor.subscribe(), monitor.network().config().clone()));
    }

    /// Decides whether the client on `connection` may make `request`. A client whose OSD map is older
    /// than ours is sent the newer maps.
    ///
    /// # Errors
    /// Returns the error number with which to answer the request:
    ///
    /// - [`Errno::NOT_PERMITTED`] if the client's capabilities do not allow every operation, or if
    ///   the OSD is in a cluster and the client's ticket is not from a monitor.
    /// - [`Errno::TRY_AGAIN`] if the client's OSD map is newer than ours.
    /// - [`Errno::BLOCKLISTED`] if the OSD map has the client's address on its blocklist.
    /// - [`Errno::NO_ENTRY`] if the OSD map has no such pool.
    pub fn check(&self, connection: &Connection, request: &OsdOp) -> Result<Admitted, Errno> {
        let (session, needs) = (self.sessions.of(connection), Needs::at_most(request));
        if !self.is_in_cluster {
            session.check_capabilities(request, &needs, None, None)?;
            return Ok(Admitted { pool_size: None });
        }
        let (monitor, config) = self.monitor.get().ok_or(Errno::TRY_AGAIN)?;
        let map = monitor.osd_map();
        session.share_map(&map, request.epoch());
        let pool = find_pool(&map, &session, request)?;
        session.check_capabilities(request, &needs, Some(pool), Some(config))?;
        Ok(Admitted { pool_size: Some(pool.size) })
    }

    /// Frees what is cached for a connection that has closed.
    pub fn forget(&self, connection: &Connection) {
        self.sessions.forget(connection);
    }
}

impl fmt::Debug for AccessControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AccessControl")
    }
}
