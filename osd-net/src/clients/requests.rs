//! [`Requests`]: the handler that applies every OSD's rules, and passes what is left to a [`Service`].

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::access::{AccessControl, check_against_map};
use super::caps::{ClassMethod, Needs};
use super::dispatch::{drop_for_bad_request, send_reply};
use super::map_waiters::{MapWaiters, Queued};
use super::request::{InCluster, Request, id_of};
use super::write_log::WriteLog;
use crate::handle::OsdHandle;
use crate::messages::{Errno, OsdMap, OsdOp, OsdOpReply, Pool};
use crate::monitor::MonSubscription;
use crate::pgs::PgRole;
use crate::{Connection, EntityType, Event, Handler, Message};

const OBJECT_LOCKS: usize = 256;

/// An embedder's store, as [`Requests`] sees it. Any `Fn(Request)` is a service.
pub trait Service: Send + Sync + 'static {
    /// Takes a request that must be run and answered.
    ///
    /// One client's requests for an object come in the order in which they must run. In a cluster, so do
    /// those of different clients, and two calls for one object never overlap. A call need not wait for
    /// the last one's reply. It may be on a worker, so pass work that blocks to a thread of your own.
    fn request(&self, request: Request);

    /// Describes a method of an object class. A request that calls an unknown one gets `EOPNOTSUPP`.
    fn class_method(&self, class: &[u8], method: &[u8]) -> Option<ClassMethod> {
        let _ = (class, method);
        None
    }

    /// Takes a client's message that is no request, such as its answer to a backoff.
    fn message(&self, connection: &Connection, message: Message) {
        let _ = (connection, message);
    }

    /// Takes a change in a client's connection, which its watches depend on.
    fn event(&self, connection: &Connection, event: Event) {
        let _ = (connection, event);
    }
}

impl<F: Fn(Request) + Send + Sync + 'static> Service for F {
    fn request(&self, request: Request) {
        self(request);
    }
}

/// The [`Handler`] for an OSD's clients. It applies the rules that every OSD must keep, and gives a
/// [`Service`] only the requests that must run. The manual's page on serving clients lists the rules.
///
/// Clones share their state.
pub struct Requests<S>(Arc<Inner<S>>);

struct Inner<S> {
    osd: OsdHandle,
    service: S,
    access: AccessControl,
    map_waiters: MapWaiters,
    write_log: Arc<WriteLog>,
    /// One of these is held from a request's checks until the service has it. Otherwise a fenced
    /// client's write, or one from a connection that has been replaced, could overtake on another worker.
    object_locks: [Mutex<()>; OBJECT_LOCKS],
}

/// Why a request is not run.
enum Refusal {
    Answer(Errno),
    /// The client will send the request again.
    Silent,
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Answer(errno)
    }
}

impl<S: Service> Requests<S> {
    /// Makes the handler for the clients of `osd`.
    pub fn new(osd: &OsdHandle, service: S) -> Self {
        Self(Arc::new(Inner {
            osd: osd.clone(),
            service,
            access: AccessControl::standalone(),
            map_waiters: MapWaiters::default(),
            write_log: Arc::new(WriteLog::new()),
            object_locks: [const { Mutex::new(()) }; OBJECT_LOCKS],
        }))
    }

    fn wait_for_map_and_admit(&self, connection: &Connection, op: OsdOp) {
        // No map has this OSD's address before its monitor client has started.
        let Some(monitor) = self.0.osd.0.monitor.get() else { return connection.mark_down() };
        match self.0.map_waiters.enqueue(
            connection,
            op,
            monitor.read(|state| state.osd_map.epoch()),
        ) {
            Queued::No(op) => self.0.admit(monitor, connection, op),
            Queued::Later => {}
            Queued::First => {
                let Some(table) = self.0.osd.0.table.get() else { return connection.mark_down() };
                let (inner, monitor, connection) =
                    (self.0.clone(), monitor.clone(), connection.clone());
                table.context.network.workers.spawn(async move {
                    // A panic drops its request, which marks the connection down.
                    let admit = |op| {
                        _ = catch_unwind(AssertUnwindSafe(|| {
                            inner.admit(&monitor, &connection, op)
                        }))
                    };
                    inner.map_waiters.pass_on(&connection, monitor.clone(), admit).await;
                });
            }
        }
    }
}

impl<S: Service> Inner<S> {
    /// Checks the client's capabilities. Returns whether the request is a write.
    fn authorize(
        &self,
        connection: &Connection,
        op: &OsdOp,
        pool: Option<&Pool>,
    ) -> Result<bool, Errno> {
        let needs = Needs::of(op, |class, method| self.service.class_method(class, method))
            .ok_or(Errno::NOT_SUPPORTED)?;
        self.access.check_capabilities(connection, op, &needs, pool)?;
        Ok(needs.is_write())
    }

    #[inline]
    fn admit_standalone(&self, mut request: Request) {
        match self.authorize(&request.connection, &request.op, None) {
            Ok(is_write) => {
                request.op.is_admitted_as_write = is_write;
                self.service.request(request);
            }
            Err(errno) => request.fail(errno),
        }
    }

    fn admit(&self, monitor: &MonSubscription, connection: &Connection, mut op: OsdOp) {
        let _in_order = self.object_locks[op.hash() as usize % OBJECT_LOCKS].lock();
        let (map, is_write) = match self.check(monitor, connection, &op) {
            Ok(admitted) => admitted,
            Err(Refusal::Answer(errno)) => {
                return send_reply(connection, &op, OsdOpReply::failing(&op, errno));
            }
            Err(Refusal::Silent) => return,
        };
        op.is_admitted_as_write = is_write;
        // A client that does not number its requests cannot be sending one again.
        let id = id_of(&op, connection);
        let log = (is_write && id.tid != 0).then(|| self.write_log.clone());
        let Some(op) = (match &log {
            Some(log) => log.begin(id, connection, op),
            None => Some(op),
        }) else {
            return;
        };
        let cluster = Some(InCluster { map, store: self.osd.0.store.clone(), log });
        let request = Request::new(op, connection, cluster);
        // This comes after the log, since a write that has run must get its result from a full pool too.
        match self.check_space(&request) {
            Ok(()) if request.is_void() => request.discard(),
            Ok(()) => self.service.request(request),
            Err(Refusal::Answer(errno)) => request.fail(errno),
            Err(Refusal::Silent) => request.discard(),
        }
    }

    /// Returns the map by which the request may run here, and whether it is a write.
    fn check(
        &self,
        monitor: &MonSubscription,
        connection: &Connection,
        op: &OsdOp,
    ) -> Result<(Arc<OsdMap>, bool), Refusal> {
        let (map, pgs) = monitor.map_and_pgs();
        let has_our_map = self.access.shared_epochs.share(&map, connection, op.epoch());
        let pool = check_against_map(&map, connection, op)?;
        let is_stale = (1..pool.resend_epoch).contains(&op.epoch());
        let pg = pgs
            .by_id
            .get(&pool.pg_of(op.hash()))
            .filter(|pg| !is_stale && !pg.has_changed_since(op.epoch()));
        let may_run = |is_primary| {
            is_primary || (op.allows_replica() && !op.ops().iter().any(|it| it.is_write()))
        };
        match pg.map(|pg| (pg, pg.role)) {
            Some((pg, PgRole::Sole | PgRole::Peered))
                if may_run(pg.mapping.acting_primary == Some(self.osd.id())) =>
            {
                let is_write = self.authorize(connection, op, Some(pool))?;
                if pool.has_eio() {
                    return Err(Errno::IO.into());
                }
                if is_write {
                    pg.mark_written();
                    // The PG may have moved just before that, and have been reported as empty.
                    if !monitor.read(|state| Arc::ptr_eq(&pgs, &state.pgs)) {
                        return self.check(monitor, connection, op);
                    }
                }
                return Ok((map, is_write));
            }
            Some((_, PgRole::Undersized)) => return Err(Errno::NOT_SUPPORTED.into()),
            // The client then asks the primary.
            Some((_, PgRole::Replica)) if has_our_map && op.allows_replica() => {
                return Err(Errno::TRY_AGAIN.into());
            }
            Some((_, PgRole::SharedWith(_))) => pgs.waiters.add(connection),
            // A client that loses its connection asks the monitors for the newest map.
            _ if !has_our_map => connection.mark_down(),
            _ => pgs.waiters.add(connection),
        }
        Err(Refusal::Silent)
    }

    /// Holds back a write to a full pool, or one from before the pool was full, which its client sends
    /// again. CephFS's servers may always write, to free space.
    fn check_space(&self, request: &Request) -> Result<(), Refusal> {
        let Request { op, connection, .. } = request;
        let (wants_error, forces) = op.tries_and_forces_when_full();
        if !request.is_write() || forces || connection.peer_type() == EntityType::MDS {
            return Ok(());
        }
        let Some((map, pool)) = request.osd_map().and_then(|map| Some((map, map.pool(op.pool())?)))
        else {
            return Ok(());
        };
        match pool.fullness() {
            Some(errno) if wants_error => {
                if op.data_len() > 0 {
                    Err(errno.into())
                } else {
                    Ok(())
                }
            }
            None if wants_error || op.epoch() >= pool.full_epoch => Ok(()),
            _ => {
                if !self.access.shared_epochs.share(map, connection, op.epoch()) {
                    connection.mark_down();
                }
                Err(Refusal::Silent)
            }
        }
    }
}

impl<S: Service> Handler for Requests<S> {
    fn message(&self, connection: &Connection, message: Message) {
        if message.kind != OsdOp::KIND {
            return self.0.service.message(connection, message);
        }
        let is_standalone = self.0.osd.0.is_in_cluster.get() == Some(&false);
        match OsdOp::decode(message) {
            Ok(op) if is_standalone => self.0.admit_standalone(Request::new(op, connection, None)),
            Ok(op) => self.wait_for_map_and_admit(connection, op),
            Err(error) => drop_for_bad_request(connection, &error),
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        if event.is_final() {
            self.0.access.forget(connection);
        }
        self.0.service.event(connection, event);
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
