//! Takes each message of an OSD's clients through the rules, and gives the service what is left.

use std::sync::Arc;

use dashmap::{DashMap, Entry};
use parking_lot::Mutex;

use super::caps::Needs;
use super::client_log::WriteId;
use super::decide::{self, Decision, check_client, decide};
use super::map_waiters::{Incoming, MapWaiters, Queued, Waiting};
use super::request::Request;
use super::service::{Requests, Service};
use super::session::{Session, fingerprint};
use super::write_log::{RunningWrite, WriteLog};
use crate::osd::handle::OsdHandle;
use crate::osd::ops::OpTracker;
use crate::osd::pgs::{OwnPg, Support, View};
use crate::osd::refusal::Refusal;
use crate::process::config::Config;
use crate::rados::{Admission, OsdOp, ReplySize};
use crate::{Connection, EntityType, Event, Message};

/// With this many locks, two workers seldom want the same one.
const OBJECT_LOCKS: usize = 256;

/// The service is asked about a reply that may have this many bytes, since the object may be far smaller. Asking takes
/// a thousandth of the time that sending them would.
const ASK_SIZE_FROM: usize = 1 << 20;

pub(crate) struct Rules {
    handle: OsdHandle,
    osd: decide::Osd,
    is_in_cluster: bool,
    service: Arc<dyn Service>,
    /// The sessions, by the id of the connection.
    sessions: DashMap<u64, Arc<Session>>,
    ops: Arc<OpTracker>,
    map_waiters: MapWaiters,
    write_log: Arc<WriteLog>,
    /// One of these is held from a request's checks until the service has it. Otherwise a fenced
    /// client's write, or one from a connection that has been replaced, could overtake on another worker.
    object_locks: [Mutex<()>; OBJECT_LOCKS],
}

impl Rules {
    pub(crate) fn new(
        Requests { osd, service }: Requests,
        (config, support): (&Config, Support),
        ops: Arc<OpTracker>,
        is_in_cluster: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            osd: decide::Osd { id: osd.id(), config: config.clone(), support },
            handle: osd,
            is_in_cluster,
            service,
            sessions: DashMap::new(),
            ops,
            map_waiters: MapWaiters::default(),
            write_log: Arc::default(),
            object_locks: [const { Mutex::new(()) }; OBJECT_LOCKS],
        })
    }

    #[inline]
    fn session(&self, connection: &Connection) -> Arc<Session> {
        match self.sessions.entry(connection.id()) {
            Entry::Occupied(session) => session.get().clone(),
            Entry::Vacant(entry) => entry.insert(Session::new(&self.handle, connection)).clone(),
        }
    }

    /// Returns how much room the reply to an `MOSDOp` needs.
    #[inline]
    pub(crate) fn reply_size(&self, message: &Message) -> usize {
        let ReplySize { bytes, is_guess } = ReplySize::of(message);
        if !is_guess && bytes < ASK_SIZE_FROM {
            return bytes;
        }
        let op = OsdOp::decode(message.clone()).ok().filter(|op| !op.has_too_many_keys());
        let ask =
            |op| self.handle.0.health.guard("Service::reply_size", || self.service.reply_size(&op));
        op.and_then(ask).flatten().unwrap_or(bytes)
    }

    /// Takes an `MOSDOp`.
    #[inline]
    pub(crate) fn handle_request(self: &Arc<Self>, connection: &Connection, mut message: Message) {
        let is_oversized = message.discarded_len() > 0;
        if is_oversized {
            // The messenger has discarded the data. Decoding needs its length, so zeros stand in for it.
            let zeros = bytes::Bytes::from(vec![0; 1 << 20]);
            let count = message.discarded_len().div_ceil(zeros.len());
            message.data = std::iter::repeat_n(zeros, count).collect();
        }
        let session = self.session(connection);
        match OsdOp::decode(message) {
            Err(error) => {
                tracing::debug!("{}: bad MOSDOp: {error}", connection.peer_addr());
                self.handle.0.refusals.disconnect(Refusal::Malformed, connection);
            }
            Ok(op) if is_oversized => session.refuse(Refusal::Oversized, &op, 0),
            Ok(op) => {
                let tracked = self.ops.track((session.client.name, session.client.addr), &op);
                match self.is_in_cluster {
                    true => self.wait_for_map(session, (op, tracked)),
                    false => self.admit(None, session, (op, tracked)),
                }
            }
        }
    }

    /// Admits a request once we have its client's map, and that of any peer which has seen us down.
    #[inline]
    fn wait_for_map(self: &Arc<Self>, session: Arc<Session>, op: Incoming) {
        let view = self.handle.0.view.get();
        let our_epoch = view.map.epoch();
        if our_epoch == 0 {
            return session.refuse(Refusal::NotBooted, &op.0, view.serial);
        }
        let epoch = op.0.epoch().max(self.handle.died_after(our_epoch).unwrap_or(0));
        match self.map_waiters.enqueue(&session, op, (epoch > our_epoch).then_some(epoch)) {
            Queued::No(op) => self.admit(Some(view), session, op),
            Queued::Later => {}
            Queued::First => {
                let rules = self.clone();
                // This runs on the connection's worker, and ends with the connection.
                tokio::spawn(async move {
                    let admit = |waiting| match waiting {
                        Waiting::Request(op) => {
                            rules.admit(Some(session.osd.0.view.get()), session.clone(), op)
                        }
                        Waiting::Other(message) => rules.admit_other(&session, message),
                    };
                    rules.map_waiters.pass_on(&session, admit).await;
                });
            }
        }
    }

    #[inline]
    fn admit(
        &self,
        mut view: Option<Arc<View>>,
        session: Arc<Session>,
        (mut op, tracked): Incoming,
    ) {
        let health = &self.handle.0.health;
        let class_method = |class: &[u8], method: &[u8]| self.service.class_method(class, method);
        let Some(needs) = health.guard("Service::class_method", || Needs::of(&op, class_method))
        else {
            return session.refuse(Refusal::Stopped, &op, 0);
        };
        op.writes = Some(needs.as_ref().is_some_and(Needs::is_write));
        let write_id = self.write_id(&session, &op);
        // Only a cluster's clients give an object a hash. A standalone OSD orders just its writes.
        let lock = view.as_ref().map(|_| op.hash()).or(write_id.map(|id| id.object));
        let _in_order = lock.map(|hash| self.object_locks[hash as usize % OBJECT_LOCKS].lock());

        let (refusal, may_repeat) =
            self.decide_by_newest(&mut view, &session, (&op, needs.as_ref()));
        let (serial, interruptions) =
            view.as_ref().map_or((0, 0), |view| (view.serial, view.pgs.interruptions));
        if let Some(refusal) = refusal.filter(|_| !may_repeat) {
            return session.refuse(refusal, &op, serial);
        }
        if let Some(view) = &view {
            session.share_map(&view.map, op.epoch());
            op.admission = Some(Admission::new(session.clone(), view.serial, view.map.epoch()));
        }
        let write = match write_id.map(|id| self.begin_write(&session, &op, id, interruptions)) {
            Some(None) => return,
            write => write.flatten(),
        };
        let request = Request::new((op, tracked), session, view, write);
        match refusal {
            Some(refusal) => request.refuse(refusal),
            None if request.is_void() => request.discard(),
            None => _ = health.guard("Service::request", || self.service.request(request)),
        }
    }

    /// Decides by `view`, and again by the next if that has come meanwhile. Otherwise a PG could be reported
    /// as empty just before a write marks it. Returns the refusal, if there is one, and whether a write that
    /// has run before gets its first result.
    #[inline]
    fn decide_by_newest(
        &self,
        view: &mut Option<Arc<View>>,
        session: &Session,
        request @ (op, _): (&OsdOp, Option<&Needs>),
    ) -> (Option<Refusal>, bool) {
        let current = &self.handle.0.view;
        loop {
            let outcome = match decide(&self.osd, view.as_deref(), &session.client, request) {
                Decision::Run(pg) => {
                    pg.filter(|_| op.is_write()).into_iter().for_each(OwnPg::mark_written);
                    (None, true)
                }
                Decision::OnlyRepeat(refusal) => (Some(refusal), true),
                Decision::Refuse(refusal) => (Some(refusal), false),
            };
            match view {
                Some(view) if !current.is_still(view.serial) => *view = current.get(),
                _ => return outcome,
            }
        }
    }

    /// Returns `None` for a request that cannot come twice: a read may run again, and a client that does not
    /// number its requests cannot be sending one again.
    #[inline]
    fn write_id(&self, session: &Session, op: &OsdOp) -> Option<WriteId> {
        let id = Some(op.id(session.client.name)).filter(|id| op.is_write() && id.tid != 0)?;
        let object =
            fingerprint((id.client, id.incarnation, op.pool(), op.namespace(), op.object()));
        // Without monitors to give out the names, two processes may have one.
        let origin = match self.is_in_cluster {
            true => 0,
            false => fingerprint((session.client.addr.nonce(), op.modified())),
        };
        Some(WriteId { tid: id.tid, object: object as u32, origin: origin as u32 })
    }

    /// Returns `None` if the write has been seen before, and gets the first attempt's reply.
    #[inline]
    fn begin_write(
        &self,
        session: &Arc<Session>,
        op: &OsdOp,
        id: WriteId,
        interruptions: u32,
    ) -> Option<RunningWrite> {
        // A cache tier passes its clients' writes on under their ids, and its primary may change.
        let (sender, owner) = (session.client.name, op.id(session.client.name).client);
        let lease = if owner != sender && sender.kind() == EntityType::OSD {
            self.write_log.lease(owner)
        } else {
            session.log.get_or_init(|| self.write_log.lease(sender)).clone()
        };
        RunningWrite::begin(
            lease,
            id,
            interruptions,
            (&session.connection, op),
            &self.handle.0.refusals,
        )
    }

    /// Takes a message that is no request.
    pub(crate) fn handle_other(&self, connection: &Connection, message: Message) {
        let session = self.session(connection);
        match self.map_waiters.enqueue(&session, message, None) {
            Queued::No(message) => self.admit_other(&session, message),
            queued => {
                debug_assert!(matches!(queued, Queued::Later), "it waits only behind a request")
            }
        }
    }

    /// In a cluster, the message of a fenced client is dropped.
    fn admit_other(&self, Session { connection, client, .. }: &Session, message: Message) {
        let osd = &self.handle.0;
        match self.is_in_cluster.then(|| check_client(&osd.view.map(), client)) {
            Some(Err(refusal)) => osd.refusals.record(refusal, connection),
            _ => {
                _ = osd
                    .health
                    .guard("Service::message", || self.service.message(connection, message))
            }
        }
    }

    pub(crate) fn handle_event(&self, connection: &Connection, event: Event) {
        if event.is_final() {
            self.sessions.remove(&connection.id());
        }
        self.handle.0.health.guard("Service::event", || self.service.event(connection, event));
    }

    /// Returns whether the client on this connection may send admin commands.
    pub(crate) fn may_tell(&self, connection: &Connection) -> bool {
        self.session(connection).client.may_tell()
    }
}
