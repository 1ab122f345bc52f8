//! Decides which requests are served.

use std::sync::{Arc, OnceLock};

use dashmap::DashMap;
use osd_net::cluster::Monitor;
use osd_net::osd::{Capabilities, Errno, Op, OsdOp};
use osd_net::{Connection, LogLimit};

#[derive(Default)]
pub struct Access {
    /// By connection, for the peers that showed a key.
    capabilities: DashMap<u64, Capabilities>,
    /// Set in a daemon that joins a cluster, and filled once it has.
    cluster: Option<Arc<OnceLock<Monitor>>>,
}

impl Access {
    pub fn new(cluster: Option<Arc<OnceLock<Monitor>>>) -> Self {
        Self { cluster, ..Self::default() }
    }

    pub fn forget(&self, connection: &Connection) {
        self.capabilities.remove(&connection.id());
    }

    pub fn check(&self, connection: &Connection, request: &OsdOp) -> Result<(), Errno> {
        let Some(cluster) = &self.cluster else {
            return self.check_capabilities(connection, request, None);
        };
        // Such a peer came in on the keyring's word, before we had turned to the monitors.
        if connection.principal().is_some_and(|it| it.global_id() == 0) {
            return Err(Errno::NOT_PERMITTED);
        }
        // The client may know of a boot or a pool before we do. It then sends the request again.
        let map = cluster.get().map(Monitor::osd_map).filter(|map| map.epoch() >= request.epoch());
        let map = map.ok_or(Errno::TRY_AGAIN)?;
        let pool =
            map.pools().iter().find(|pool| pool.id == request.pool()).ok_or(Errno::NO_ENTRY)?;
        self.check_capabilities(connection, request, Some(&pool.name))?;
        // Nothing would make the other copies, and the client would believe that they exist.
        if pool.size > 1 && request.ops().iter().any(Op::is_write) {
            Err(Errno::NOT_SUPPORTED)
        } else {
            Ok(())
        }
    }

    fn check_capabilities(
        &self,
        connection: &Connection,
        request: &OsdOp,
        pool: Option<&str>,
    ) -> Result<(), Errno> {
        let Some(principal) = connection.principal() else { return Ok(()) };
        let parse = || {
            principal.capabilities().parse().unwrap_or_else(|error| {
                static LIMIT: LogLimit = LogLimit::new();
                if let Some(left_out) = LIMIT.admit() {
                    tracing::warn!("{} may do nothing: {error}{left_out}", principal.name());
                }
                Capabilities::default()
            })
        };
        // A queued request can outlive its connection, whose entry must not come back.
        let allowed = match connection.is_closed() {
            true => parse().allow(request, pool),
            false => {
                self.capabilities.entry(connection.id()).or_insert_with(parse).allow(request, pool)
            }
        };
        if allowed { Ok(()) } else { Err(Errno::NOT_PERMITTED) }
    }
}
