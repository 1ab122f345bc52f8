//! What all of one messenger's tasks share, and the registry of its sessions.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use dashmap::{DashMap, Entry};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::accept::{self, Offer};
use super::budget::{Budget, Limits, Quota};
use super::handshakes::Handshakes;
use super::mailbox::Mailbox;
use super::task::{Origin, SessionTask};
use super::workers::Spawner;
use super::{Dialect, Fabric, Parts};
use crate::engine::{Local, Session};
use crate::wire::banner;
use crate::{
    Connection, Counter, Counters, EntityAddr, EntityType, Error, Handler, Policies, Policy,
    log_limited,
};

pub(super) struct Hub {
    pub local: Arc<Local>,
    pub fabric: Option<Arc<dyn Fabric>>,
    pub counters: Counters,
    pub spawner: Spawner,
    pub budget: Arc<Budget>,
    pub handshakes: Arc<Handshakes>,
    pub dialect_handshakes: Arc<Handshakes>,
    pub handshake_bytes: Arc<Quota>,
    /// Turns true at shutdown. Every task holds a receiver, so it also tells when all have ended.
    pub stopping: watch::Sender<bool>,
    policies: Policies<(Policy, Arc<Limits>)>,
    handler: Mutex<Option<Arc<dyn Handler>>>,
    all: DashMap<u64, Connection>,
    /// The sessions that a later link or a later call must find again. That leaves out the
    /// lossy ones that peers began. The type is in the key, or a client could take an OSD's place
    /// by claiming its address.
    by_peer: DashMap<(EntityType, EntityAddr), Connection>,
}

impl Hub {
    pub fn new(parts: Parts, fabric: Option<Arc<dyn Fabric>>) -> Arc<Self> {
        let (settings, budget) = (&parts.settings, &parts.workers.budget);
        let [handshakes, dialect_handshakes] = [
            (settings.max_handshakes, "ms_max_handshakes"),
            (settings.max_dialect_handshakes, "ms_async_rdma_ceph_handshakes"),
        ]
        .map(|(limit, option)| Handshakes::new(limit, option, settings.handshake_timeout));
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let mut local = Local::new(parts.name, parts.settings, random() as u32, clock);
        if fabric.is_some() && local.settings.moves_to_fabric {
            local.banner.supported |= banner::UPGRADE;
            if local.settings.require_fabric {
                local.banner.required |= banner::UPGRADE;
            }
        }
        let hub = Arc::new(Self {
            local: Arc::new(local),
            fabric,
            counters: Counters::default(),
            spawner: parts.workers.spawner.clone(),
            budget: budget.clone(),
            handshakes,
            dialect_handshakes,
            handshake_bytes: budget.handshake_quota(),
            stopping: watch::Sender::new(false),
            policies: parts.policies.map(|policy| (*policy, Limits::new(budget, policy))),
            handler: Mutex::new(Some(parts.handler)),
            all: DashMap::new(),
            by_peer: DashMap::new(),
        });
        budget.register(&hub);
        hub
    }

    pub fn dialect(&self) -> Option<&dyn Dialect> {
        self.fabric.as_ref()?.dialect()
    }

    pub fn connections(&self) -> Vec<Connection> {
        let mut all: Vec<_> = self.all.iter().map(|entry| entry.clone()).collect();
        all.sort_unstable_by_key(Connection::id);
        all
    }

    /// The session with this peer, which is begun if there is none.
    pub fn dial(self: &Arc<Self>, peer: (EntityType, EntityAddr)) -> Connection {
        let entry = self.by_peer.entry(peer);
        let after = match &entry {
            Entry::Occupied(open) if !open.get().is_closed() => return open.get().clone(),
            Entry::Occupied(closing) => Some(closing.get().clone()),
            Entry::Vacant(_) => None,
        };
        let connection = self.new_connection(peer);
        entry.insert(connection.clone());
        let policy = self.policies.get(peer.0).0;
        let session = Session::dial(self.local.clone(), policy, peer, random(), Instant::now());
        self.run(&connection, session, Origin::Dialled { after });
        connection
    }

    /// Brings a peer's link to its session, which is begun if there is none.
    pub fn route(self: &Arc<Self>, mut offer: Offer) {
        let peer = (offer.applicant.peer_type(), offer.applicant.peer_addr());
        let policy = self.policies.get(peer.0).0;
        let entry = (!policy.lossy).then(|| self.by_peer.entry(peer));
        if let Some(Entry::Occupied(existing)) = &entry {
            let Some(back) = existing.get().0.offer(offer) else { return };
            offer = back;
        }
        let (sessions, limit) = (self.all.len() as u64 + 1, self.local.settings.max_sessions);
        if let Err(error) =
            Error::check_limit("a number of sessions", sessions, limit, "ms_max_sessions")
        {
            return self.report_handshake(peer.1, &error);
        }
        let Offer { applicant, pipe, slot } = offer;
        match Session::accept(self.local.clone(), policy, applicant, random(), Instant::now()) {
            Ok(session) => {
                let connection = self.new_connection(peer);
                drop(entry.map(|entry| entry.insert(connection.clone())));
                self.run(&connection, session, Origin::Accepted(pipe));
            }
            Err(incoming) => accept::go_on(self, incoming, pipe, slot),
        }
    }

    fn new_connection(&self, peer: (EntityType, EntityAddr)) -> Connection {
        let limits = self.policies.get(peer.0).1.clone();
        Connection(Arc::new(Mailbox::new(peer, &self.local.settings, limits)))
    }

    fn run(self: &Arc<Self>, connection: &Connection, session: Session, origin: Origin) {
        self.all.insert(connection.id(), connection.clone());
        // Read after the insert: a shutdown either finds the connection or has taken the handler.
        let handler = self.handler.lock().clone().unwrap_or_else(|| {
            connection.0.abort(Error::Shutdown);
            Arc::new(|_: &Connection, _| ())
        });
        let task = SessionTask::new(self.clone(), connection.clone(), session, handler);
        self.spawner.spawn_session(task.run(origin));
    }

    pub fn forget(&self, connection: &Connection) {
        let peer = (connection.peer_type(), connection.peer_addr());
        self.by_peer.remove_if(&peer, |_, entry| entry == connection);
        self.all.remove(&connection.id());
    }

    /// Stops listening and refuses new sessions. Gives the ones that are left to end.
    pub fn stop(&self) -> Vec<Connection> {
        self.stopping.send_replace(true);
        let handler = self.handler.lock().take();
        drop(handler);
        self.connections()
    }

    /// Logs and counts the fault of a session's link.
    pub fn report(&self, peer: impl Display, error: &Error) {
        if self.count(error) {
            log_limited!(WARN, "{peer}: {error}")
        } else {
            tracing::debug!("{peer}: {error}")
        }
    }

    /// The same before a session begins. The limits are apart, so that strangers hide no peer's fault.
    pub fn report_handshake(&self, peer: impl Display, error: &Error) {
        if self.count(error) {
            log_limited!(WARN, "{peer}: {error}")
        } else {
            log_limited!(DEBUG, "{peer}: {error}")
        }
    }

    /// Says whether it is a fault, as opposed to an everyday end.
    pub fn count(&self, error: &Error) -> bool {
        let counter = match error {
            Error::OverLimit { .. } => Some(Counter::OverLimit),
            Error::TimedOut { .. } => Some(Counter::Timeouts),
            Error::Corrupt(_) | Error::Tampered => Some(Counter::CorruptFrames),
            Error::Auth(_) => Some(Counter::AuthFailures),
            Error::Protocol(_) | Error::Incompatible(_) | Error::WrongPeer(_) => {
                Some(Counter::ProtocolErrors)
            }
            Error::HandlerPanicked => Some(Counter::HandlerPanics),
            Error::Io(_) | Error::Rdma(_) => None,
            _ => return false,
        };
        counter.into_iter().for_each(|counter| self.counters.add(counter));
        true
    }
}

/// Seeded by the kernel, so that two processes which start at once still differ.
fn random() -> u64 {
    RandomState::new().hash_one(())
}
