//! [`Request`]: a client's request that has been admitted, and awaits its reply.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::dispatch::send_reply;
use super::write_log::WriteLog;
use crate::membership::StoreStatus;
use crate::messages::{
    Errno, ObjectId, OsdMap, OsdOp, OsdOpReply, Output, PgId, Pool, RequestId, SnapContext,
};
use crate::{Connection, EntityName};

/// The most objects in one reply. This is the default of Ceph's `osd_max_pgls`.
const MAX_LISTED: u64 = 1024;

/// In a listing, this namespace stands for all of them.
const ALL_NAMESPACES: &[u8] = b"\x01";

/// A client's request that [`Requests`](crate::osd::Requests) has admitted. It can move to another
/// thread, and counts against the clients' throttle until it is answered.
///
/// Dropping it without an answer marks its connection down, so that the client sends it again.
#[must_use]
pub struct Request {
    pub(super) op: OsdOp,
    pub(super) connection: Connection,
    /// This is `None` for a standalone OSD.
    cluster: Option<InCluster>,
    is_settled: bool,
}

pub(super) struct InCluster {
    pub(super) map: Arc<OsdMap>,
    pub(super) store: Arc<StoreStatus>,
    /// The log in which this write is running.
    pub(super) log: Option<Arc<WriteLog>>,
}

impl Request {
    #[inline]
    pub(super) fn new(op: OsdOp, connection: &Connection, cluster: Option<InCluster>) -> Self {
        Self { op, connection: connection.clone(), cluster, is_settled: false }
    }

    /// Returns the request as the client has sent it.
    pub fn op(&self) -> &OsdOp {
        &self.op
    }

    /// Returns the client's connection.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Returns the id, which each attempt of a request has. A store that outlasts its process can
    /// keep the ids of its latest writes, to know one that is sent again after a restart.
    pub fn id(&self) -> RequestId {
        id_of(&self.op, &self.connection)
    }

    /// Returns whether the request may change its object.
    pub fn is_write(&self) -> bool {
        self.op.is_admitted_as_write
    }

    /// Returns whether the request must not run after all, because its client will send it again behind
    /// an earlier one that has not run. A service that queues requests must ask this just before it runs
    /// one, and [`discard`](Self::discard) it if so.
    pub fn is_void(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| {
            // A held connection is closed before it is released, so this order misses neither.
            (self.may_wait() && cluster.store.holds_writes_of(&self.connection))
                || self.connection.is_closed()
        })
    }

    /// Returns whether this is a write whose client expects it to wait for space.
    fn may_wait(&self) -> bool {
        self.is_write() && self.op.tries_and_forces_when_full() == (false, false)
    }

    /// Returns the OSD map by which the request was admitted. A standalone OSD has none.
    pub fn osd_map(&self) -> Option<&Arc<OsdMap>> {
        Some(&self.cluster.as_ref()?.map)
    }

    fn pool(&self) -> Option<&Pool> {
        self.osd_map()?.pool(self.op.pool())
    }

    /// Returns the object's placement group. Each pool of a standalone OSD has just one.
    pub fn pg(&self) -> PgId {
        self.pool().map_or(PgId::new(self.op.pool(), 0), |pool| pool.pg_of(self.op.hash()))
    }

    /// Returns the snapshots that a write must keep the object's old state for: those of the pool, or
    /// else those that the client manages. A store without snapshots must refuse a write that has any.
    pub fn snap_context(&self) -> &SnapContext {
        let of_pool =
            self.pool().map(|pool| &pool.snap_context).filter(|it| !it.snapshots.is_empty());
        of_pool.unwrap_or(self.op.snap_context())
    }

    /// Answers an [`Operation::List`](crate::osd::Operation::List). `first_objects` must return the
    /// store's first objects within a range, in order, and as many as it is asked for if there are.
    pub fn listing(
        &self,
        cursor: ObjectId,
        max: u64,
        first_objects: impl FnOnce(Range<ObjectId>, usize) -> Vec<ObjectId>,
    ) -> Output {
        let PgId { pool, seed } = self.pg();
        let whole_pool = || {
            ObjectId::first_at(pool, 0, false)..ObjectId::first_at(pool.saturating_add(1), 0, false)
        };
        let Range { start, end } =
            self.pool().map_or_else(whole_pool, |pool| pool.objects_of(seed));
        let max = max.clamp(1, MAX_LISTED) as usize;
        let mut objects = first_objects(cursor.clamp(start, end.clone())..end.clone(), max + 1);
        let next = objects.get(max).cloned();
        objects.truncate(max);
        objects.retain(|object| {
            [&object.namespace[..], ALL_NAMESPACES].contains(&self.op.namespace())
        });
        match next {
            Some(next) => Output::objects(objects, &next),
            // The result 1 says that the PG has no more.
            None => Output::objects(objects, &if end.pool == pool { end } else { ObjectId::MAX })
                .with_result(1),
        }
    }

    /// Sends the reply, which never waits. Answer the requests for one object in their order.
    ///
    /// In a cluster whose map calls the store near full, a write that fails with [`Errno::NO_SPACE`] waits
    /// instead, as Ceph's clients expect. The client sends it again once there is room. That needs
    /// [`with_store_usage`](crate::OsdBuilder::with_store_usage).
    #[inline]
    pub fn reply(mut self, mut reply: OsdOpReply) {
        self.is_settled = true;
        if let Some(InCluster { map, store, log }) = &self.cluster {
            if self.may_wait()
                && reply.result() == Err(Errno::NO_SPACE)
                && store.overflow(&self.connection, map)
            {
                return self.abandon();
            }
            log.iter().for_each(|log| log.finish(self.id(), &self.op, &reply));
            reply.epoch = map.epoch();
        }
        send_reply(&self.connection, &self.op, reply);
    }

    /// Answers with an error for the whole request.
    pub fn fail(self, errno: Errno) {
        let reply = OsdOpReply::failing(&self.op, errno);
        self.reply(reply);
    }

    /// Gives no answer, and leaves the connection open. This is for a request that the client will
    /// send again by itself, as after a [`Backoff`](crate::osd::Backoff) or a change of the primary.
    pub fn discard(mut self) {
        self.is_settled = true;
        self.abandon();
    }

    fn abandon(&self) {
        if let Some(InCluster { log: Some(log), .. }) = &self.cluster {
            log.abandon(self.id(), &self.op);
        }
    }
}

pub(super) fn id_of(op: &OsdOp, connection: &Connection) -> RequestId {
    op.id(connection.peer_name().unwrap_or(EntityName::client(-1)))
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.is_settled {
            self.abandon();
            self.connection.mark_down();
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.op).finish()
    }
}
