//! The state that all tasks of one messenger share: its identity, limits, counters and sessions.

use std::fmt::Display;
use std::sync::Arc;
use std::time::SystemTime;

use dashmap::DashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::budget::{PolicyLimits, Tally};
use super::clock;
use super::dispatch::{Dispatch, DispatchTarget, NewTarget};
use super::handshake_slots::HandshakeSlots;
use super::mailbox::{Mailbox, UNANNOUNCED_REPLIES};
use super::watched::Watched;
use super::worker::Worker;
use super::workers::{Spawner, Workers};
use crate::perf::Counters;
use crate::proto::{LocalEntity, Registry, Session, SessionId, Settings};
use crate::transport::{CephDialect, ConnectionManager, RdmaProvider, SimulatedHost};
use crate::{Counter, EntityAddr, EntityName, Error, Policies, log_limited};

pub(crate) struct MessengerState {
    pub local: Arc<LocalEntity>,
    /// The posix stack has none.
    pub rdma: Option<Arc<dyn RdmaProvider>>,
    /// In a simulation, this gives every link.
    pub(super) simulated_host: Option<Arc<dyn SimulatedHost>>,
    pub counters: Counters,
    pub(super) spawner: Spawner,
    pub(super) handshake_slots: Arc<HandshakeSlots>,
    pub(super) dialect_slots: Arc<HandshakeSlots>,
    pub(super) handshake_tally: Arc<Tally>,
    limits: Policies<Arc<PolicyLimits>>,
    /// This turns true at shutdown.
    pub stopping: Arc<Watched<bool>>,
    /// Every task holds a receiver of this, so it closes when all have ended.
    pub running_tasks: watch::Sender<()>,
    /// This is taken at shutdown, so that the embedder's handler is dropped.
    new_target: Mutex<Option<NewTarget>>,
    pub(super) registry: RwLock<Registry>,
    /// The mailbox of each session in the registry. Both change under the registry's write lock,
    /// but this map can be read without it.
    mailboxes: DashMap<SessionId, Arc<Mailbox>>,
}

impl MessengerState {
    pub(crate) fn new(
        name: EntityName,
        settings: Settings,
        policies: Policies,
        workers: &Workers,
        rdma: Option<Arc<dyn RdmaProvider>>,
        new_target: impl Fn(Arc<Mailbox>) -> Box<dyn DispatchTarget> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let budget = &workers.budget;
        let slots = |limit, option| HandshakeSlots::new(limit, option, settings.handshake_timeout);
        let handshake_slots = slots(settings.max_handshakes, "ms_max_handshakes");
        let dialect_slots = slots(settings.max_dialect_handshakes, "ms_async_rdma_ceph_handshakes");
        let nonce = clock::random_seed() as u32;
        let since_1970 = clock::system_time().duration_since(SystemTime::UNIX_EPOCH);
        let global_seq = since_1970.unwrap_or_default().as_micros() as u64;
        let mut local = LocalEntity::new(name, settings, nonce, global_seq);
        if rdma.is_some() {
            local.enable_rdma();
        }
        let local = Arc::new(local);
        Arc::new(Self {
            local: local.clone(),
            rdma,
            simulated_host: workers.simulated_host.clone(),
            counters: Counters::default(),
            spawner: workers.spawner.clone(),
            handshake_slots,
            dialect_slots,
            handshake_tally: budget.handshake_tally(),
            limits: policies.map(|policy| PolicyLimits::new(budget, policy)),
            stopping: Arc::default(),
            running_tasks: watch::Sender::new(()),
            new_target: Mutex::new(Some(Arc::new(new_target))),
            registry: RwLock::new(Registry::new(local, policies)),
            mailboxes: DashMap::new(),
        })
    }

    pub(super) fn dialect(&self) -> Option<&dyn CephDialect> {
        self.rdma.as_ref()?.dialect()
    }

    pub(super) fn connection_manager(&self) -> Option<&dyn ConnectionManager> {
        self.rdma.as_ref()?.connection_manager()
    }

    pub(super) fn mailbox(&self, id: SessionId) -> Option<Arc<Mailbox>> {
        self.mailboxes.get(&id).map(|entry| entry.clone())
    }

    /// Returns the mailbox of every session, oldest first.
    pub(crate) fn mailboxes(&self) -> Vec<Arc<Mailbox>> {
        let mut all: Vec<_> = self.mailboxes.iter().map(|entry| entry.clone()).collect();
        all.sort_unstable_by_key(|mailbox| mailbox.id);
        all
    }

    /// Returns the mailbox of every session with this address.
    pub(crate) fn mailboxes_at(&self, addr: EntityAddr) -> Vec<Arc<Mailbox>> {
        self.registry.read().sessions_at(addr).filter_map(|id| self.mailbox(id)).collect()
    }

    /// Adds a new session to the locked registry, and creates its mailbox.
    pub(super) fn insert(
        &self,
        registry: &mut Registry,
        session: &Session,
        worker: Option<&Worker>,
    ) -> Arc<Mailbox> {
        let peer = session.peer_key();
        let limits = self.limits.get(peer.0).clone();
        let worker = worker.unwrap_or_else(|| self.spawner.least_busy()).clone();
        let mailbox = Arc::new(Mailbox::new(peer, &self.local.settings, limits, worker));
        registry.insert(mailbox.id, session);
        self.mailboxes.insert(mailbox.id, mailbox.clone());
        mailbox
    }

    /// Removes a session that has ended. No accepted link reaches its mailbox afterwards.
    pub(super) fn remove(&self, mailbox: &Mailbox) {
        let mut registry = self.registry.write();
        registry.remove(mailbox.id, (mailbox.peer_type, mailbox.peer_addr));
        self.mailboxes.remove(&mailbox.id);
    }

    /// Returns the dispatch for a new session. If the messenger has stopped, the session is aborted.
    ///
    /// Call this after [`insert`](Self::insert). Then either [`stop`](Self::stop) finds the session,
    /// or the session learns of the stop here.
    pub(super) fn dispatch_for(&self, mailbox: &Arc<Mailbox>) -> Dispatch {
        let Some(new_target) = self.new_target.lock().clone() else {
            mailbox.abort(Error::Shutdown);
            return Dispatch(None);
        };
        Dispatch(Some(new_target(mailbox.clone())))
    }

    /// Stops the listener and the handshakes, and refuses new sessions. Returns the mailboxes of
    /// the sessions that the caller must still end.
    pub(crate) fn stop(&self) -> Vec<Arc<Mailbox>> {
        self.stopping.set(true);
        // The handler's `Drop` is the embedder's code, so it runs with no lock held.
        let new_target = self.new_target.lock().take();
        drop(new_target);
        self.mailboxes()
    }

    /// Wraps a task so that it is cancelled when the messenger stops.
    pub(super) fn until_stopped<F: Future>(&self, task: F) -> impl Future<Output = ()> + use<F> {
        let (stopping, running) = (self.stopping.clone(), self.running_tasks.subscribe());
        async move {
            tokio::select! {
                biased;
                () = stopping.wait_for(|stopping| stopping.then_some(())) => {}
                _ = task => {}
            }
            drop(running);
        }
    }

    /// Counts and logs the error that ended a session's link.
    pub(super) fn report_link_error(&self, peer: impl Display, error: &Error) {
        if self.count_error(error) {
            log_limited!(WARN, "{peer}: {error}")
        } else {
            tracing::debug!("{peer}: {error}")
        }
    }

    /// Counts and logs the error that ended an accepted handshake. These lines have their own rate
    /// limit, so that unauthenticated peers cannot hide the faults of sessions.
    pub(super) fn report_handshake_error(&self, peer: impl Display, error: &Error) {
        if self.count_error(error) {
            log_limited!(WARN, "{peer}: {error}")
        } else {
            log_limited!(DEBUG, "{peer}: {error}")
        }
    }

    /// Counts an error. Returns `false` if it is an ordinary way for a link to end.
    pub(super) fn count_error(&self, error: &Error) -> bool {
        let counter = match error {
            Error::OverLimit { what: UNANNOUNCED_REPLIES, .. } => {
                self.counters.add(Counter::MemoryDrops);
                Counter::OverLimit
            }
            Error::OverLimit { .. } => Counter::OverLimit,
            Error::TimedOut { .. } => Counter::Timeouts,
            Error::Corrupt(_) | Error::NoChecksum | Error::Tampered => Counter::CorruptFrames,
            Error::Auth(_) => Counter::AuthFailures,
            Error::Protocol(_) | Error::Incompatible(_) | Error::WrongPeer(_) => {
                Counter::ProtocolErrors
            }
            Error::HandlerPanicked => Counter::HandlerPanics,
            Error::Io(_) | Error::Rdma(_) => return true,
            _ => return false,
        };
        self.counters.add(counter);
        true
    }
}
