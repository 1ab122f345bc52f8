//! What an objecter knows about its connection to one OSD. All of it ends with that connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::target::Target;
use crate::rados::{Backoff, BackoffAction, OsdOp, PgId};

/// An OSD may hold this many backoffs at a time. It needs one for each PG, or for each object that has a request
/// in flight, and Ceph's own limit on those requests is a sixty-fourth of this.
const MAX_BACKOFFS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct OsdSession {
    /// The transaction ids of the requests that are ready to be sent. They leave in this order.
    pub(super) unsent: BTreeSet<u64>,
    /// The acknowledgements of backoffs. They leave before any further request.
    pub(super) acks: VecDeque<Backoff>,
    /// The backoffs in effect, by their PG and their id.
    backoffs: BTreeMap<(PgId, u64), Backoff>,
}

impl OsdSession {
    /// Begins a backoff, and queues its acknowledgement. Returns `false` if the OSD has sent too many.
    pub(super) fn block(&mut self, backoff: Backoff) -> bool {
        self.acks.push_back(Backoff { action: BackoffAction::AckBlock, ..backoff.clone() });
        self.backoffs.insert((backoff.pg, backoff.id), backoff);
        self.backoffs.len().max(self.acks.len()) <= MAX_BACKOFFS
    }

    /// Ends a backoff. Returns whether it was in effect.
    pub(super) fn unblock(&mut self, backoff: &Backoff) -> bool {
        self.backoffs.remove(&(backoff.pg, backoff.id)).is_some()
    }

    pub(super) fn holds_back(&self, op: &OsdOp, target: &Target, hash: u32) -> bool {
        let mut of_pg = self.backoffs.range((target.pg, 0)..=(target.pg, u64::MAX));
        of_pg.any(|(_, backoff)| covers(backoff, op, target, hash))
    }
}

/// Returns whether a backoff concerns a request that has this target and this hash.
pub(super) fn covers(backoff: &Backoff, op: &OsdOp, target: &Target, hash: u32) -> bool {
    (backoff.pg, backoff.shard) == (target.pg, target.shard) && {
        let mut object = op.object_id();
        (object.pool, object.hash) = (target.pg.pool, hash);
        backoff.covers(&object)
    }
}
