//! The table of a messenger's sessions, which decides the session that an accepted link is for.
//!
//! The registry holds only ids, because each [`Session`] lives with its own task. A caller that has
//! several threads must hold one lock from [`find`](Registry::find) or [`route`](Registry::route)
//! until [`insert`](Registry::insert), or one peer could get two sessions.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use super::{AcceptedLink, LocalEntity, ServerHandshake, Session};
use crate::{EntityAddr, EntityType, Error, Policies};

/// The caller's number for a session, which is also its connection's id.
pub type SessionId = u64;

/// The key of a peer's session. The type is part of it, or a client could take an OSD's place by
/// claiming its address.
pub type PeerKey = (EntityType, EntityAddr);

/// The destination of an accepted link.
pub enum Route {
    /// The peer has a session. Pass the link to its
    /// [`handle_accepted_link`](Session::handle_accepted_link), which settles any race or restart.
    Existing(SessionId, AcceptedLink),
    /// The link has begun this session. [`insert`](Registry::insert) it, and run it.
    New(Box<Session>),
    /// The peer asked to resume a session that we do not have, and gets `SESSION_RESET`. Go on with
    /// the handshake.
    Reset(Box<ServerHandshake>),
    /// The messenger may have no more sessions. Drop the link.
    Refused(EntityAddr, Error),
}

/// All sessions of one messenger that have not ended.
pub struct Registry {
    local: Arc<LocalEntity>,
    policies: Policies,
    /// The latest session with each peer, which a later link or a later call must find again.
    by_peer: HashMap<PeerKey, SessionId>,
    /// Every session. An address has several if lossy peers share it, or if one is still closing.
    by_addr: HashMap<EntityAddr, BTreeSet<SessionId>>,
    len: u64,
}

impl Registry {
    /// Creates an empty registry.
    pub fn new(local: Arc<LocalEntity>, policies: Policies) -> Self {
        Self { local, policies, by_peer: HashMap::new(), by_addr: HashMap::new(), len: 0 }
    }

    /// Returns the session that a message for this peer should use.
    pub fn find(&self, peer: PeerKey) -> Option<SessionId> {
        self.by_peer.get(&peer).copied()
    }

    /// Returns every session with this address, oldest first.
    pub(crate) fn sessions_at(&self, addr: EntityAddr) -> impl Iterator<Item = SessionId> {
        self.by_addr.get(&addr).into_iter().flatten().copied()
    }

    /// Creates a session that will connect to `peer`. `seed` must be random, because the cookies
    /// come from it.
    pub fn connect(&self, peer: PeerKey, seed: u64, now: Instant) -> Session {
        Session::new(self.local.clone(), *self.policies.get(peer.0), peer, seed, now)
    }

    /// Decides where an accepted link goes. `seed` is for a new session, and must be random.
    pub fn route(&self, link: AcceptedLink, seed: u64, now: Instant) -> Route {
        let (peer_type, peer_addr) = (link.peer_type(), link.peer_addr);
        let policy = *self.policies.get(peer_type);
        // A lossy session has only one link, so each link of a lossy peer begins a new one.
        if let Some(id) = self.find((peer_type, peer_addr)).filter(|_| !policy.lossy) {
            return Route::Existing(id, link);
        }
        let (count, limit) = (self.len + 1, self.local.settings.max_sessions);
        match Error::check_limit("a number of sessions", count, limit, "ms_max_sessions") {
            Err(error) => Route::Refused(peer_addr, error),
            Ok(()) => match Session::accept(self.local.clone(), policy, link, seed, now) {
                Ok(session) => Route::New(Box::new(session)),
                Err(handshake) => Route::Reset(handshake),
            },
        }
    }

    /// Adds a session that has just been created. It replaces any other as its peer's latest,
    /// unless it is a lossy one that the peer began.
    pub fn insert(&mut self, id: SessionId, session: &Session) {
        let peer = session.peer_key();
        // Only an accepted session is ready as soon as it is created.
        let is_accepted = session.is_ready();
        if !(is_accepted && session.is_lossy()) {
            self.by_peer.insert(peer, id);
        }
        self.len += u64::from(self.by_addr.entry(peer.1).or_default().insert(id));
    }

    /// Removes a session that has ended.
    pub fn remove(&mut self, id: SessionId, peer: PeerKey) {
        if self.find(peer) == Some(id) {
            self.by_peer.remove(&peer);
        }
        if let Some(ids) = self.by_addr.get_mut(&peer.1) {
            self.len -= u64::from(ids.remove(&id));
            if ids.is_empty() {
                self.by_addr.remove(&peer.1);
            }
        }
    }
}
