//! [`Request`]: a client's request that has been admitted, and awaits its reply.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::session::Session;
use super::write_log::RunningWrite;
use crate::Connection;
use crate::osd::handle::Shared;
use crate::osd::ops::TrackedOp;
use crate::osd::pgs::View;
use crate::osd::refusal::{Refusal, Response};
use crate::rados::{
    Errno, ObjectId, OsdMap, OsdOp, OsdOpReply, Output, PgId, Pool, RequestId, SnapContext,
    TraceContext,
};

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
    op: OsdOp,
    tracked: TrackedOp,
    session: Arc<Session>,
    /// The map and the PGs by which the request was admitted. A standalone OSD has none.
    view: Option<Arc<View>>,
    write: Option<RunningWrite>,
    is_settled: bool,
}

impl Request {
    #[inline]
    pub(super) fn new(
        (op, tracked): (OsdOp, TrackedOp),
        session: Arc<Session>,
        view: Option<Arc<View>>,
        write: Option<RunningWrite>,
    ) -> Self {
        Self { op, tracked, session, view, write, is_settled: false }
    }

    /// Returns the request as the client has sent it. Run it with [`OsdOpReply::performing`].
    pub fn op(&self) -> &OsdOp {
        &self.op
    }

    /// Returns the client's connection.
    pub fn connection(&self) -> &Connection {
        &self.session.connection
    }

    /// Returns the id, which each attempt of a request has. A store that outlasts its process can
    /// keep the ids of its latest writes, to know one that is sent again after a restart.
    pub fn id(&self) -> RequestId {
        self.op.id(self.session.client.name)
    }

    /// Returns when the request's first byte was read. In a simulation that is by tokio's clock.
    pub fn arrived_at(&self) -> Instant {
        self.tracked.first_byte
    }

    /// Returns the client's trace context, if it traces this request.
    pub fn trace_context(&self) -> Option<TraceContext> {
        self.op.trace_context()
    }

    /// Makes a `tracing` span for the work on this request: `request{id, connection, object, traceparent}`, at the
    /// level `DEBUG`. Keep it, since each call makes a new one.
    pub fn span(&self) -> tracing::Span {
        tracing::debug_span!(
            "request",
            id = %self.id(),
            connection = self.connection().id(),
            object = %self.op.object().escape_ascii(),
            traceparent = self.trace_context().map(tracing::field::display),
        )
    }

    /// Records a step, such as `waiting for sub ops`, for `dump_ops_in_flight` and the history. Until the next, the dump
    /// gives it as the request's `flag_point`. Beyond 64 events, each new one replaces the latest.
    pub fn mark_event(&self, name: impl Into<Cow<'static, str>>) {
        self.tracked.mark_event(name.into());
    }

    /// Returns whether the request may change its object.
    pub fn is_write(&self) -> bool {
        self.op.is_write()
    }

    /// Returns whether the request must not run after all. Its client has been fenced, its PG is no longer
    /// served here, or it would overtake an earlier request that has to be sent again.
    ///
    /// [`OsdOpReply::performing`] and [`reply`](Self::reply) check this by themselves. Ask it only to save
    /// the work of preparing for a request, and [`discard`](Self::discard) the request if so.
    #[inline]
    pub fn is_void(&self) -> bool {
        self.op.is_void()
    }

    /// Says whether a write may create its object, or leave it larger than it was. One with `FULL_TRY` is
    /// admitted to a full pool, but must then be undone and fail with this error if it does either.
    ///
    /// # Errors
    /// Returns `ENOSPC`, or `EDQUOT` if the pool has reached its quota.
    pub fn may_grow(&self) -> Result<(), Errno> {
        let is_exempt = self.session.client.may_overfill(&self.op);
        self.pool().and_then(Pool::fullness).filter(|_| !is_exempt).map_or(Ok(()), Err)
    }

    /// Returns the OSD map by which the request was admitted. A standalone OSD has none.
    pub fn osd_map(&self) -> Option<&Arc<OsdMap>> {
        Some(&self.view.as_ref()?.map)
    }

    fn pool(&self) -> Option<&Pool> {
        self.osd_map()?.pool(self.op.pool())
    }

    /// Returns the object's placement group. Each pool of a standalone OSD has just one.
    pub fn pg(&self) -> PgId {
        self.pool().map_or(PgId::new(self.op.pool(), 0), |pool| pool.pg_of(self.op.hash()))
    }

    /// Returns the snapshots that a write must keep the object's old state for: those of the pool, or
    /// else those that the client manages. There are none unless the service [supports](crate::osd::Support) them.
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
        let Range { start, end } =
            self.pool().map_or_else(|| ObjectId::all_in(pool), |pool| pool.objects_of(seed));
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

    /// Sends the reply, which never waits. Answer the requests for one object in their order. A request that
    /// has become [void](Self::is_void) without running is [discarded](Self::discard) instead.
    ///
    /// In a cluster, a write that fails with [`Errno::NO_SPACE`] waits for room, as Ceph's clients
    /// expect. It gets the error only if [the store](crate::OsdBuilder::with_store_usage) is not near full,
    /// or if its client goes on to remove the object.
    #[inline]
    pub fn reply(mut self, mut reply: OsdOpReply) {
        // Even an error tells something of the store, which may no longer be the PG's.
        if !self.op.begin() {
            return self.discard();
        }
        self.is_settled = true;
        let Self { op, session, view, write, .. } = &self;
        let Shared { view: current, store, overflow, refusals, .. } = &*session.osd.0;
        if let Some(view) = view {
            reply.epoch = view.map.epoch();
            if reply.result() == Err(Errno::NO_SPACE) && session.waits_for_room(op) {
                overflow.hold(session.hold(op), reply.encode(), refusals);
                return self.abandon();
            }
            let is_pool_gone = || current.map().pool(op.pool()).is_none();
            if !current.is_still(view.serial) && op.is_write() && is_pool_gone() {
                store.written_after_removal.lock().insert(op.pool());
            }
        }
        match write {
            // The client sends such a write again, and it must then run.
            Some(_) if reply.result() == Err(Errno::TRY_AGAIN) => self.abandon(),
            Some(write) => {
                let interruptions = view.as_ref().map_or(0, |view| view.pgs.interruptions);
                write.finish(&session.connection, &reply, interruptions, refusals);
            }
            None => {}
        }
        let mut reply = reply.encode();
        self.tracked.reply(&self.op, &mut reply);
        self.session.reply(&self.op, reply);
    }

    /// Answers with an error for the whole request.
    pub fn fail(self, errno: Errno) {
        let reply = OsdOpReply::failing(&self.op, errno);
        self.reply(reply);
    }

    /// Gives up a request that has not run: one that is void, or one that its client will send again by
    /// itself, as after a [`Backoff`](crate::osd::Backoff).
    ///
    /// The client is told what it needs to go on. That is the newest map, or `EBLOCKLISTED` if it has been
    /// fenced. Its connection is marked down where nothing else would make it send the request again.
    pub fn discard(mut self) {
        let serial = self.session.osd.0.view.get().serial;
        let refusal = match &self.op.admission {
            Some(admission) => match self.session.check_again(&self.op, admission) {
                Err(refusal) => Some(refusal),
                Ok(()) if admission.was_void() => Some(Refusal::Void),
                // The service may have seen a map that is not in effect yet, so the client waits for that.
                Ok(()) => (self.op.epoch() > 0).then_some(Refusal::Discarded),
            },
            None => None,
        };
        self.is_settled = true;
        self.abandon();
        match refusal {
            Some(refusal) => self.session.refuse(refusal, &self.op, serial),
            None => self.session.osd.0.refusals.record(Refusal::Discarded, self.connection()),
        }
    }

    /// Refuses a request that has been entered in the log of results. An error is its result from then on.
    pub(super) fn refuse(mut self, refusal: Refusal) {
        if let Response::Fail(errno) = refusal.response() {
            self.session.osd.0.refusals.record(refusal, self.connection());
            return self.fail(errno);
        }
        self.is_settled = true;
        self.abandon();
        self.session.refuse(refusal, &self.op, self.view.as_ref().map_or(0, |view| view.serial));
    }

    /// Takes a write out of the log of results, so that it runs when it is sent again.
    fn abandon(&self) {
        self.write.iter().for_each(|write| write.abandon(&self.op, &self.session.osd.0.refusals));
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.is_settled {
            // No guard stands around a task or a thread of the store's own.
            if std::thread::panicking() {
                let name = "Service::request, or other code that held a request,";
                self.session.osd.0.health.handle_panic(name);
            }
            self.abandon();
            self.session.osd.0.refusals.disconnect(Refusal::Unanswered, self.connection());
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.op).finish()
    }
}
