//! [`Request`]: a client's request that has been admitted, and awaits its reply.

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::quality::FixedState;

use super::dispatch::send_reply;
use super::limits;
use super::placement::{Refusal, find_pg};
use super::session::Session;
use super::write_log::RunningWrite;
use crate::handle::OsdHandle;
use crate::membership::Hold;
use crate::messages::{
    Errno, ObjectId, OsdMap, OsdOp, OsdOpReply, Output, PgId, Pool, RequestId, SnapContext,
};
use crate::monitor::View;
use crate::{Connection, EntityType};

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
    session: Arc<Session>,
    /// The map and the PGs by which the request was admitted. A standalone OSD has none.
    view: Option<Arc<View>>,
    write: Option<RunningWrite>,
    /// Once a request has been called void it stays so, since its service will not run it.
    was_void: AtomicBool,
    is_settled: bool,
}

/// Returns a hash that tells one of a client's objects or writes from another.
#[inline]
pub(super) fn fingerprint(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl Request {
    #[inline]
    pub(super) fn new(
        op: OsdOp,
        session: Arc<Session>,
        view: Option<Arc<View>>,
        write: Option<RunningWrite>,
    ) -> Self {
        Self { op, session, view, write, was_void: AtomicBool::new(false), is_settled: false }
    }

    fn in_cluster(&self) -> Option<(&OsdHandle, &Arc<View>)> {
        self.session.osd.as_ref().zip(self.view.as_ref())
    }

    /// Returns the request as the client has sent it.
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
        self.op.id(self.session.name)
    }

    /// Returns whether the request may change its object.
    pub fn is_write(&self) -> bool {
        self.op.is_admitted_as_write
    }

    /// Returns whether the request must not run after all. Its client has been fenced, its PG is no longer
    /// served here, or it would overtake an earlier request that has to be sent again.
    ///
    /// A service that queues requests must ask this just before it runs one, and [`discard`](Self::discard)
    /// it if so.
    pub fn is_void(&self) -> bool {
        let Some((osd, view)) = self.in_cluster() else { return false };
        // A client's connection is closed before its hold ends, or its PG is served again. So the
        // connection is looked at last.
        let is_void = self.was_void.load(Ordering::Relaxed)
            || self.is_held(osd)
            || self.check_again(osd, view).is_err()
            || self.connection().is_closed();
        self.was_void.store(is_void, Ordering::Relaxed);
        is_void
    }

    /// Checks that a later map has not changed what admitted the request.
    #[inline]
    fn check_again(&self, osd: &OsdHandle, admitted: &View) -> Result<(), Refusal> {
        let newest = (!admitted.is_current()).then(|| newest_view(osd)).flatten();
        let view = newest.as_deref().unwrap_or(admitted);
        if osd.died_after(view.map.epoch()).is_some() {
            return Err(Refusal::Reconnect);
        }
        // A client that keeps no map is not told by its epoch that the PG has been away.
        if newest.is_some()
            && find_pg(view, osd.id(), &self.session, &self.op)?.1.resend_epoch
                > admitted.map.epoch()
        {
            return Err(Refusal::NotServed);
        }
        Ok(())
    }

    /// Returns whether this write must wait behind one that has not fit.
    fn is_held(&self, osd: &OsdHandle) -> bool {
        let overflow = &osd.0.store.overflow;
        overflow.is_holding()
            && self.may_wait()
            && overflow.stops(self.hold(), limits::frees_room(&self.op))
    }

    fn hold(&self) -> Hold<'_> {
        let Self { op, session, .. } = self;
        Hold {
            connection: &session.connection,
            object: fingerprint((op.pool(), op.namespace(), op.object())),
        }
    }

    /// Returns whether this is a write whose client expects it to wait for space.
    fn may_wait(&self) -> bool {
        let is_mds = self.session.name.kind() == EntityType::MDS;
        self.is_write() && (is_mds || !self.op.tries_and_forces_when_full().0)
    }

    /// Says whether a write may create its object, or leave it larger than it was. One with `FULL_TRY` is
    /// admitted to a full pool, but must then be undone and fail with this error if it does either.
    ///
    /// # Errors
    /// Returns `ENOSPC`, or `EDQUOT` if the pool has reached its quota.
    pub fn may_grow(&self) -> Result<(), Errno> {
        let (_, forces) = self.op.tries_and_forces_when_full();
        let is_exempt = forces || self.session.name.kind() == EntityType::MDS;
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

    /// Sends the reply, which never waits. Answer the requests for one object in their order.
    ///
    /// In a cluster, a write that fails with [`Errno::NO_SPACE`] waits for room instead, as Ceph's clients
    /// expect. It gets the error only if [the store](crate::OsdBuilder::with_store_usage) is not near full,
    /// or if its client goes on to remove the object.
    #[inline]
    pub fn reply(mut self, mut reply: OsdOpReply) {
        self.is_settled = true;
        if let Some((osd, view)) = self.in_cluster() {
            reply.epoch = view.map.epoch();
            if reply.result() == Err(Errno::NO_SPACE) && self.may_wait() {
                osd.0.store.overflow.hold(self.hold(), reply.encode());
                return self.abandon();
            }
            if !view.is_current() && self.is_write() && osd.osd_map().pool(self.op.pool()).is_none()
            {
                osd.0.store.written_after_removal.lock().insert(self.op.pool());
            }
        }
        match &self.write {
            // The client sends such a write again, and it must then run.
            Some(write) if reply.result() == Err(Errno::TRY_AGAIN) => write.abandon(),
            Some(write) => {
                let interruptions = self.view.as_ref().map_or(0, |view| view.pgs.interruptions);
                write.finish(self.connection(), &reply, interruptions);
            }
            None => {}
        }
        send_reply(self.connection(), &self.op, reply);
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
    pub fn discard(self) {
        let refusal = self.in_cluster().and_then(|(osd, view)| match self.check_again(osd, view) {
            Err(refusal) => Some(refusal),
            // The end of the hold, or of the connection, has the request sent again.
            Ok(()) if self.is_held(osd) || self.connection().is_closed() => None,
            Ok(()) if self.was_void.load(Ordering::Relaxed) => Some(Refusal::Reconnect),
            // The service may have seen a map that is not published yet.
            Ok(()) => (self.op.epoch() > 0).then_some(Refusal::NotServed),
        });
        self.settle(refusal);
    }

    pub(super) fn refuse(self, refusal: Refusal) {
        match refusal {
            Refusal::Answer(errno) => self.fail(errno),
            silent => self.settle(Some(silent)),
        }
    }

    fn settle(mut self, refusal: Option<Refusal>) {
        self.is_settled = true;
        self.abandon();
        if let Some((refusal, view)) = refusal.zip(self.session.osd.as_ref().and_then(newest_view))
        {
            refusal.carry_out(&view, &self.session, &self.op);
        }
    }

    fn abandon(&self) {
        self.write.iter().for_each(RunningWrite::abandon);
    }
}

fn newest_view(osd: &OsdHandle) -> Option<Arc<View>> {
    Some(osd.0.monitor.get()?.view())
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.is_settled {
            self.abandon();
            self.connection().mark_down();
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.op).finish()
    }
}
