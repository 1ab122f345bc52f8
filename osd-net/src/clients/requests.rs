//! [`Requests`]: the handler that applies every OSD's rules, and passes what is left to a [`Service`].

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use osd_net_msgr::log_limited;
use parking_lot::Mutex;

use super::caps::Needs;
use super::client_log::WriteId;
use super::dispatch::{drop_for_bad_request, refuse_oversized, send_reply};
use super::limits;
use super::map_waiters::{MapWaiters, Queued};
use super::placement::{Refusal, find_pg};
use super::request::{Request, fingerprint};
use super::service::Service;
use super::session::{Session, Sessions};
use super::write_log::{RunningWrite, WriteLog};
use crate::handle::OsdHandle;
use crate::membership::PgStore;
use crate::messages::{Errno, ObjectId, OsdOp, OsdOpReply, PgId, Pool, Usage};
use crate::monitor::{MonSubscription, View};
use crate::pgs::Support;
use crate::{Connection, EntityType, Event, Handler, Message};

const OBJECT_LOCKS: usize = 256;

/// The [`Handler`] for an OSD's clients. It applies the rules that every OSD must keep, and gives a
/// [`Service`] only the requests that must run. The manual's page on serving clients lists the rules.
///
/// Clones share their state.
pub struct Requests<S>(Arc<Inner<S>>);

struct Inner<S> {
    osd: OsdHandle,
    service: S,
    support: Support,
    sessions: Sessions,
    map_waiters: MapWaiters,
    write_log: Arc<WriteLog>,
    /// One of these is held from a request's checks until the service has it. Otherwise a fenced
    /// client's write, or one from a connection that has been replaced, could overtake on another worker.
    object_locks: [Mutex<()>; OBJECT_LOCKS],
}

impl<S: Service> Requests<S> {
    /// Makes the handler for the clients of `osd`. Call this before the OSD starts.
    pub fn new(osd: &OsdHandle, service: S) -> Self {
        let inner = Arc::new(Inner {
            osd: osd.clone(),
            support: service.support(),
            service,
            sessions: Sessions::new(Some(osd.clone())),
            map_waiters: MapWaiters::default(),
            write_log: Arc::default(),
            object_locks: [const { Mutex::new(()) }; OBJECT_LOCKS],
        });
        *osd.0.store.service.lock() = Some(Arc::downgrade(&inner) as Weak<dyn PgStore>);
        Self(inner)
    }

    fn wait_for_map_and_admit(&self, connection: &Connection, op: OsdOp) {
        // The OSD has not booted, so this client was looking for an earlier process on this port.
        let Some(monitor) = self.0.osd.0.monitor.get() else { return connection.mark_down() };
        let view = monitor.view();
        let our_epoch = view.map.epoch();
        let epoch = op.epoch().max(self.0.osd.died_after(our_epoch).unwrap_or(0));
        match self.0.map_waiters.enqueue(connection, op, (epoch, our_epoch)) {
            Queued::No(op) => self.0.admit(monitor, view, connection, op),
            Queued::Later => {}
            Queued::First => {
                let Some(table) = self.0.osd.0.table.get() else { return connection.mark_down() };
                let (inner, monitor, connection) =
                    (self.0.clone(), monitor.clone(), connection.clone());
                table.context.network.workers.spawn(async move {
                    // A panic drops its request, which marks the connection down.
                    let admit = |op| {
                        _ = catch_unwind(AssertUnwindSafe(|| {
                            inner.admit(&monitor, monitor.view(), &connection, op)
                        }))
                    };
                    inner.map_waiters.pass_on(&connection, monitor.clone(), admit).await;
                });
            }
        }
    }
}

impl<S: Service> Inner<S> {
    /// Works out what the request needs, and marks it if it is a write. Returns `None` if it calls a method
    /// that the service does not know.
    #[inline]
    fn classify(&self, op: &mut OsdOp) -> Option<Needs> {
        let needs = Needs::of(op, |class, method| self.service.class_method(class, method));
        op.is_admitted_as_write = needs.as_ref().is_some_and(Needs::is_write);
        needs
    }

    /// Applies the rules that need no OSD map.
    #[inline]
    fn authorize(
        &self,
        session: &Session,
        op: &OsdOp,
        needs: Option<&Needs>,
        pool: Option<&Pool>,
    ) -> Result<(), Errno> {
        op.check_flags()?;
        let config = self.osd.0.config.get();
        session.check_capabilities(op, needs.ok_or(Errno::NOT_SUPPORTED)?, pool, config)?;
        if let Some(config) = config {
            limits::check_names(op, config)?;
            pool.map_or(Ok(()), |_| limits::check_write_size(op, config))?;
        }
        limits::check_snapshots(op, self.support)
    }

    #[inline]
    fn admit_standalone(&self, connection: &Connection, mut op: OsdOp) {
        let (session, needs) = (self.sessions.of(connection), self.classify(&mut op));
        if let Err(errno) = self.authorize(&session, &op, needs.as_ref(), None) {
            return send_reply(connection, &op, OsdOpReply::failing(&op, errno));
        }
        let Some(id) = write_id(&session, &op) else {
            return self.service.request(Request::new(op, session, None, None));
        };
        // No monitor gives out the names here, so two processes may have one.
        let origin = fingerprint((connection.peer_addr().nonce(), op.modified())) as u32;
        let _in_order = self.object_locks[id.object as usize % OBJECT_LOCKS].lock();
        if let Some(write) = self.begin_write(&session, &op, WriteId { origin, ..id }, 0) {
            self.service.request(Request::new(op, session, None, Some(write)));
        }
    }

    fn admit(
        &self,
        monitor: &MonSubscription,
        mut view: Arc<View>,
        connection: &Connection,
        mut op: OsdOp,
    ) {
        let (session, needs) = (self.sessions.of(connection), self.classify(&mut op));
        let _in_order = self.object_locks[op.hash() as usize % OBJECT_LOCKS].lock();
        // A PG that has moved just before the write marked it may have been reported as empty.
        let outcome = loop {
            let outcome = self.check(&view, &session, &op, needs.as_ref());
            if view.is_current() {
                break outcome;
            }
            view = monitor.view();
        };
        if let Err(refusal) = outcome {
            return refusal.carry_out(&view, &session, &op);
        }
        let write = match write_id(&session, &op) {
            Some(id) => match self.begin_write(&session, &op, id, view.pgs.interruptions) {
                None => return,
                write => write,
            },
            None => None,
        };
        // This comes after the log, since a write that has run must get its result from a full pool too.
        let space = self.check_space(&view, &session, &op);
        let request = Request::new(op, session, Some(view), write);
        match space {
            Ok(()) if request.is_void() => request.discard(),
            Ok(()) => self.service.request(request),
            Err(refusal) => request.refuse(refusal),
        }
    }

    /// Checks that the request may run here.
    #[inline]
    fn check(
        &self,
        view: &View,
        session: &Session,
        op: &OsdOp,
        needs: Option<&Needs>,
    ) -> Result<(), Refusal> {
        let has_our_map = session.share_map(&view.map, op.epoch());
        // The clients keep a pause themselves, so one that we cannot send the map must fetch it.
        if !has_our_map && op.epoch() > 0 && view.map.pauses(op.is_admitted_as_write) {
            return Err(Refusal::Reconnect);
        }
        let (pool, pg) = find_pg(view, self.osd.id(), session, op)?;
        let is_of_cephfs = session.connection.peer_type() == EntityType::MDS
            || (pool.belongs_to_cephfs() && limits::is_file_io(op));
        if is_of_cephfs && !self.support.cephfs {
            log_limited!(
                WARN,
                "{} gets no answer, since this OSD does not support CephFS",
                session.name
            );
            return Err(Refusal::NotServed);
        }
        self.authorize(session, op, needs, Some(pool))?;
        if op.is_admitted_as_write {
            pg.mark_written();
        }
        Ok(())
    }

    /// Returns `None` if the write has been seen before, and has been dealt with.
    #[inline]
    fn begin_write(
        &self,
        session: &Session,
        op: &OsdOp,
        id: WriteId,
        interruptions: u32,
    ) -> Option<RunningWrite> {
        // A cache tier passes its clients' writes on under their ids, and its primary may change.
        let owner = op.id(session.name).client;
        let lease = if owner != session.name && session.name.kind() == EntityType::OSD {
            self.write_log.lease(owner)
        } else {
            session.log.get_or_init(|| self.write_log.lease(session.name)).clone()
        };
        RunningWrite::begin(lease, id, interruptions, &session.connection, op)
    }

    /// Holds back a write to a full pool, or one from before the pool was full, which its client sends
    /// again. CephFS's servers may always write, to free space.
    #[inline]
    fn check_space(&self, view: &View, session: &Session, op: &OsdOp) -> Result<(), Refusal> {
        let (wants_error, forces) = op.tries_and_forces_when_full();
        if !op.is_admitted_as_write || forces || session.name.kind() == EntityType::MDS {
            return Ok(());
        }
        let Some(pool) = view.map.pool(op.pool()) else { return Ok(()) };
        match pool.fullness() {
            Some(errno) if wants_error => {
                let may_grow = !self.support.growth_check && limits::writes_data(op);
                if may_grow { Err(errno.into()) } else { Ok(()) }
            }
            None if wants_error || op.epoch() >= pool.full_epoch => Ok(()),
            _ => Err(Refusal::ByMap),
        }
    }
}

/// Returns `None` for a request that cannot come twice: a read may run again, and a client that does not
/// number its requests cannot be sending one again.
#[inline]
fn write_id(session: &Session, op: &OsdOp) -> Option<WriteId> {
    let id = Some(op.id(session.name)).filter(|id| op.is_admitted_as_write && id.tid != 0)?;
    let object = fingerprint((id.client, id.incarnation, op.pool(), op.namespace(), op.object()));
    Some(WriteId { tid: id.tid, object: object as u32, origin: 0 })
}

impl<S: Service> Handler for Requests<S> {
    fn message(&self, connection: &Connection, message: Message) {
        if message.kind != OsdOp::KIND {
            return self.0.service.message(connection, message);
        }
        if message.discarded_len() > 0 {
            return refuse_oversized(connection, message);
        }
        let is_standalone = self.0.osd.0.is_in_cluster.get() == Some(&false);
        match OsdOp::decode(message) {
            Ok(op) if is_standalone => self.0.admit_standalone(connection, op),
            Ok(op) => self.wait_for_map_and_admit(connection, op),
            Err(error) => drop_for_bad_request(connection, &error),
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        if event.is_final() {
            self.0.sessions.forget(connection);
        }
        self.0.service.event(connection, event);
    }
}

impl<S: Service> PgStore for Inner<S> {
    fn support(&self) -> Support {
        self.support
    }

    fn usage(&self, objects: Range<ObjectId>) -> Option<Usage> {
        self.service.usage(objects)
    }

    fn trim_snapshots(&self, objects: Range<ObjectId>, removed: &[Range<u64>]) -> bool {
        self.service.trim_snapshots(objects, removed)
    }

    fn pg_removed(&self, pg: PgId) {
        self.service.pg_removed(pg);
    }

    fn pool_removed(&self, pool: i64) {
        self.service.pool_removed(pool);
    }
}

impl<S> Clone for Requests<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for Requests<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Requests(osd.{})", self.0.osd.id())
    }
}
