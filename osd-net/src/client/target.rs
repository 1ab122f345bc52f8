//! Finds where a request belongs in one OSD map, and whether that map lets it go there.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use foldhash::fast::FixedState;

use crate::Error;
use crate::rados::{ClusterError, Errno, ObjectId, OsdMap, OsdOp, PgId, Pool};

/// What a request that has no reply yet is waiting for. Its text is meant for an operator.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Wait {
    /// The OSD with this id has the request, or gets it next.
    #[error("osd.{0} has not answered")]
    Reply(u32),
    /// The latest connection to the OSD with this id has failed.
    #[error("osd.{0} cannot be reached: {1}")]
    Connection(u32, Error),
    /// The OSD has asked the client to hold its requests, as it does while a PG peers.
    #[error("osd.{0} holds back the requests for PG {1}: see `ceph pg {1} query`")]
    Backoff(u32, PgId),
    /// `ceph osd pause` is in effect.
    #[error("the cluster is paused: `ceph osd unpause` ends that")]
    Pause,
    /// The request is a write, and its pool is full or has reached its quota.
    #[error("the pool is full, or has reached its quota: see `ceph df detail`")]
    Room,
    /// No OSD of this PG is up.
    #[error("no OSD of PG {0} is up")]
    Primary(PgId),
    /// The map places the request's PG in a way that this release does not know.
    #[error("{0}")]
    Placement(ClusterError),
    /// The client's map has no pool with this id, but a newer one may.
    #[error("the map has no pool {0} yet")]
    Map(i64),
}

/// Where the requests for one PG go. If any of this changes, an OSD may have dropped them.
#[derive(PartialEq)]
pub(super) struct Target {
    pub(super) osd: u32,
    pub(super) pg: PgId,
    /// The primary's shard, in an erasure-coded pool.
    pub(super) shard: Option<u8>,
    /// The objects of the PG, which change when it splits or merges.
    objects: Range<ObjectId>,
    acting: Vec<Option<u32>>,
    /// The pool's `size` and `min_size`, and its `last_force_op_resend`.
    pool: (u8, u8, u32),
}

/// What a map says about one request.
pub(super) enum Route {
    /// The request goes to this target, with this hash.
    To(Arc<Target>, u32),
    Wait(Wait),
    Fail(Errno),
}

/// An OSD map, with the targets that have been computed from it. CRUSH takes longer than all the rest of a request.
#[derive(Default)]
pub(super) struct Targets {
    pub(super) map: Arc<OsdMap>,
    known: HashMap<PgId, Result<Arc<Target>, Wait>, FixedState>,
}

impl Targets {
    pub(super) fn new(map: Arc<OsdMap>) -> Self {
        Self { map, known: HashMap::default() }
    }

    pub(super) fn route(&mut self, op: &OsdOp) -> Route {
        let map = &*self.map;
        let Some(base) = map.pool(op.pool()) else {
            // No pool id is given twice, so only a higher one can be that of a pool which is new to us.
            let may_come = op.pool() > map.pool_max;
            return if may_come {
                Route::Wait(Wait::Map(op.pool()))
            } else {
                Route::Fail(Errno::NO_ENTRY)
            };
        };
        if base.has_eio() {
            return Route::Fail(Errno::IO);
        }
        if op.is_paused_in(map) {
            return Route::Wait(Wait::Pause);
        }
        // A cache tier has the newest data, so a request that went past it would read or overwrite old data.
        let tier = if op.is_write() { base.write_tier } else { base.read_tier };
        let pool =
            tier.filter(|_| op.follows_overlay()).and_then(|id| map.pool(id)).unwrap_or(base);
        if op.waits_when_full() && (base.is_full() || pool.is_full()) {
            return Route::Wait(Wait::Room);
        }
        let hash = op.hash_in(pool);
        let pg = pool.pg_of(hash);
        match self.known.entry(pg).or_insert_with(|| target_of(map, pool, pg)) {
            Ok(target) => Route::To(target.clone(), hash),
            Err(wait) => Route::Wait(wait.clone()),
        }
    }
}

fn target_of(map: &OsdMap, pool: &Pool, pg: PgId) -> Result<Arc<Target>, Wait> {
    let mapping = map.pg_mapping(pg).map_err(Wait::Placement)?;
    let primary = mapping.acting_primary.filter(|osd| map.client_addr(*osd).is_some());
    Ok(Arc::new(Target {
        osd: primary.ok_or(Wait::Primary(pg))?,
        pg,
        shard: pool.primary_shard(&mapping.acting, primary),
        objects: pool.objects_of(pg.seed),
        acting: mapping.acting,
        pool: (pool.size, pool.min_size, pool.resend_epoch),
    }))
}
