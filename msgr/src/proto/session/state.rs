//! A session's fields, and its changes of state.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use crate::auth::Principal;
use crate::auth::datagram::LinkSecret;
use crate::proto::backoff::Backoff;
use crate::proto::handshake::Handshake;
use crate::proto::out_queue::OutQueue;
use crate::proto::ready::Ready;
use crate::proto::upgrade::UpgradeDelay;
use crate::proto::{Link, LocalEntity};
use crate::wire::compression::Algorithm;
use crate::wire::control::Ident;
use crate::{EntityAddr, EntityName, EntityType, Error, Event, Mode, Policy};

/// The exchange of messages with one peer, over one link after another.
///
/// Whenever anything has happened, and at the [`deadline`](Self::deadline), the caller does this:
///
/// 1. It passes on what it has for the session: [`send`](Self::send), [`close`](Self::close) and
///    [`handle_accepted_link`](Self::handle_accepted_link).
/// 2. It opens or drops a transport to match [`wanted_link`](Self::wanted_link), and reports with
///    [`handle_connected`](Self::handle_connected) or [`handle_fault`](Self::handle_fault).
/// 3. It feeds the [`link`](Self::link) what it has read, if the session
///    [`wants_input`](Self::wants_input).
/// 4. It carries out each action from [`poll_action`](Self::poll_action), until there is none.
/// 5. It calls [`frame_output`](Self::frame_output) and [`handle_timeout`](Self::handle_timeout).
/// 6. It writes the link's output to the transport, and frees what `take_released` reports.
///
/// It starts again at once if bytes have moved, or if `handle_timeout` has returned `true`.
pub struct Session {
    pub(super) local: Arc<LocalEntity>,
    pub(super) policy: Policy,
    pub(super) peer_type: EntityType,
    pub(super) peer_addr: EntityAddr,
    /// The address that the peer knows us by. The first link fixes it, because the peer finds the
    /// session by it.
    pub(super) our_addr: Option<EntityAddr>,
    /// Whether this side may open links. Otherwise it can only wait for the peer's.
    pub(super) can_connect: bool,
    pub(super) cookies: Cookies,
    pub(super) connect_seq: u64,
    pub(super) state: State,
    /// The name of the state that the log has last shown. It is `None` while an accepted session has
    /// no span to log in.
    pub(super) logged_state: Option<&'static str>,
    pub(super) link: Option<Link>,
    pub(super) out_queue: OutQueue,
    backoff: Backoff,
    upgrade_delay: UpgradeDelay,
    /// This is `None` until the session has been ready once.
    pub(super) peer: Option<PeerInfo>,
    /// The time at which the latest link became ready.
    pub(super) ready_at: Instant,
    /// The value of [`OutQueue::progress`] at that time.
    progress_when_ready: u64,
    /// The event to report when the first link becomes ready.
    pub(super) first_event: Option<Event>,
    pub(super) events: VecDeque<Event>,
    pub(super) connect_attempts: u64,
    /// This is set once the session has been asked to close.
    pub(super) close_deadline: Option<Instant>,
}

/// The two random cookies that tell this session from an earlier or later one with the same peer,
/// and how far their exchange has come.
pub(super) struct Cookies {
    /// This starts as our own cookie, and becomes the peer's if we accept its `CLIENT_IDENT`.
    pub client: u64,
    /// This is `None` until a `SERVER_IDENT` has been sent or received.
    pub server: Option<u64>,
    /// The server cookie that we use if we are the side that sends `SERVER_IDENT`.
    pub ours_as_server: u64,
    /// Whether we have ever sent `CLIENT_IDENT`, which may then still be on its way.
    pub sent_client_ident: bool,
    /// Whether the peer is known to have both cookies. A `SERVER_IDENT` of ours can be lost.
    pub is_confirmed: bool,
}

pub(super) enum State {
    /// The session has no link. It connects at `retry_at` if it has something to send, and
    /// otherwise at `idle_retry_at`.
    Standby {
        since: Instant,
        retry_at: Instant,
        idle_retry_at: Instant,
    },
    /// The caller is connecting a socket.
    StartConnect {
        deadline: Instant,
    },
    /// The link is in its handshake, which has states of its own.
    Handshake {
        deadline: Instant,
        handshake: Handshake,
    },
    /// The session has sent `CLIENT_IDENT` or `SESSION_RECONNECT`, and waits for the answer.
    SessionConnecting {
        deadline: Instant,
    },
    Ready(Ready),
    Closed,
}

/// What the handshakes have established about the peer.
#[derive(Clone, Debug)]
pub struct PeerInfo {
    /// The peer's name.
    pub name: EntityName,
    /// The Ceph feature bits that both sides have.
    pub features: u64,
    /// Whether the session ends at its first fault.
    pub lossy: bool,
    /// The identity that the peer has proved, on the latest link that we accepted from it.
    pub principal: Option<Arc<Principal>>,
    /// The connection mode of the latest link.
    pub mode: Mode,
    /// Whether the link speaks msgr1.
    pub is_msgr1: bool,
    /// The compression of the latest link.
    pub compression: Option<Algorithm>,
    /// The secret of the latest link, from which heartbeats derive their keys.
    pub secret: LinkSecret,
}

impl Session {
    /// Creates a session without a link. Unless it is given an accepted one, it connects at the
    /// first [`handle_timeout`](Self::handle_timeout).
    pub(in crate::proto) fn new(
        local: Arc<LocalEntity>,
        policy: Policy,
        (peer_type, peer_addr): (EntityType, EntityAddr),
        seed: u64,
        now: Instant,
    ) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            local,
            policy,
            peer_type,
            peer_addr,
            our_addr: None,
            can_connect: true,
            cookies: Cookies {
                client: rng.u64(1..),
                server: None,
                ours_as_server: rng.u64(1..),
                sent_client_ident: false,
                is_confirmed: false,
            },
            connect_seq: 0,
            state: State::Standby { since: now, retry_at: now, idle_retry_at: now },
            logged_state: Some("NONE"),
            link: None,
            out_queue: OutQueue::default(),
            backoff: Backoff::new(rng.u64(..)),
            upgrade_delay: UpgradeDelay::default(),
            peer: None,
            ready_at: now,
            progress_when_ready: 0,
            first_event: Some(Event::Connected),
            events: VecDeque::new(),
            connect_attempts: 0,
            close_deadline: None,
        }
    }

    /// Returns the peer's type and address.
    pub fn peer_key(&self) -> (EntityType, EntityAddr) {
        (self.peer_type, self.peer_addr)
    }

    /// Returns what is known of the peer, once the session has begun.
    pub fn peer(&self) -> Option<PeerInfo> {
        self.peer.clone()
    }

    /// Returns the current link, if there is one.
    pub fn link(&mut self) -> Option<&mut Link> {
        self.link.as_mut()
    }

    /// Returns whether the session is in the state `READY`.
    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready(_))
    }

    /// Returns whether the session ends at its first fault. The accepting side decides that, so our
    /// policy counts only until it has answered.
    pub(crate) fn is_lossy(&self) -> bool {
        self.peer.as_ref().map_or(self.policy.lossy, |peer| peer.lossy)
    }

    /// Returns the name that Ceph's `ProtocolV2` has for the current state.
    fn state_name(&self) -> &'static str {
        match &self.state {
            State::Standby { .. } => "STANDBY",
            State::StartConnect { .. } => "START_CONNECT",
            State::Handshake { handshake, .. } => handshake.state_name(),
            State::SessionConnecting { .. } if self.cookies.server.is_none() => {
                "SESSION_CONNECTING"
            }
            State::SessionConnecting { .. } => "SESSION_RECONNECTING",
            State::Ready(_) => "READY",
            State::Closed => "CLOSED",
        }
    }

    /// Every change of state goes through here, so that each is logged.
    pub(super) fn set_state(&mut self, state: State) {
        self.state = state;
        self.log_state();
    }

    /// Logs any change of state, in the span that the caller has entered.
    pub(super) fn log_state(&mut self) {
        let to = self.state_name();
        if let Some(from) = self.logged_state.as_mut().filter(|from| **from != to) {
            tracing::debug!("state {from} -> {to}");
            *from = to;
        }
    }

    /// Begins the log of an accepted session, once the caller has entered its span.
    pub(crate) fn log_accepted(&mut self) {
        self.logged_state = Some("SESSION_ACCEPTING");
        self.log_state();
    }

    /// Reports that the transport has failed, or could not be connected. This is Ceph's `_fault`.
    /// It ends a lossy session, and sends a lossless one to `STANDBY`.
    pub fn handle_fault(&mut self, error: Error, now: Instant) {
        let error = match (&self.state, error) {
            (State::Standby { .. } | State::Closed, _) => return,
            (State::Handshake { .. } | State::SessionConnecting { .. }, Error::PeerClosed) => {
                Error::HandshakeCut
            }
            (_, error) => error,
        };
        if self.is_lossy() {
            self.link = None;
            return self.enter_closed(Event::Closed(error));
        }
        self.events.push_back(Event::Interrupted(error));
        self.enter_standby(now);
    }

    /// Drops the link, and sets the time of the next attempt to connect.
    pub(super) fn enter_standby(&mut self, now: Instant) {
        self.update_confirmed();
        let settings = &self.local.settings;
        if let State::Ready(Ready { upgrade: Some(upgrade), .. }) = &self.state {
            self.upgrade_delay.on_link_lost(upgrade, settings, now);
        }
        // Only a link that was of some use resets the backoff. Otherwise we would reconnect in a
        // tight loop to a peer that accepts every link and drops it at once.
        let was_useful = self.out_queue.progress() != self.progress_when_ready
            || now >= self.ready_at + settings.initial_backoff
                && self.link.as_ref().is_some_and(|link| !link.must_upgrade);
        match self.state {
            State::Ready(_) if was_useful => self.backoff.reset(),
            State::Ready(_) => {}
            _ => self.backoff.skip_immediate_retry(settings),
        }
        self.link = None;
        let retry_at = now + self.backoff.next_delay(settings);
        let idle_retry_at = now + self.backoff.jitter(settings.max_backoff);
        self.set_state(State::Standby { since: now, retry_at, idle_retry_at });
    }

    pub(super) fn enter_start_connect(&mut self, now: Instant) {
        self.connect_attempts += 1;
        let deadline = now + self.local.settings.handshake_timeout;
        self.set_state(State::StartConnect { deadline });
    }

    /// Begins to carry messages on the link. The peer has all of ours up to `peer_in_seq`.
    pub(super) fn enter_ready(&mut self, peer_in_seq: u64, now: Instant) {
        let (Some(link), Some(peer)) = (&mut self.link, &mut self.peer) else { return };
        // Ceph 18 charges a compressed message to its throttle at one size, releases it at another,
        // and aborts. Its sessions with a throttle are all lossy, and the accepting side decides that.
        if peer.lossy {
            link.writer.compression = None;
        }
        (peer.mode, peer.compression) = (link.mode, link.compression());
        (peer.secret, peer.is_msgr1) = (link.secret.clone(), link.writer.msgr1.is_some());
        peer.principal = link.principal.clone().or(peer.principal.take());
        self.progress_when_ready = self.out_queue.progress();
        self.out_queue.requeue_sent(peer_in_seq);
        self.ready_at = now;
        let ready = Ready::new(
            peer.lossy,
            &self.policy,
            link,
            &self.local.settings,
            &self.upgrade_delay,
            now,
        );
        self.set_state(State::Ready(ready));
        self.events.push_back(self.first_event.take().unwrap_or(Event::Resumed));
    }

    /// Ends the session with its final event. The link stays, so that the caller can shut it down
    /// in an orderly way.
    pub(super) fn enter_closed(&mut self, event: Event) {
        if !matches!(self.state, State::Closed) {
            self.set_state(State::Closed);
            self.events.push_back(event);
        }
    }

    /// Marks the cookies as confirmed once the peer has sent a frame in `READY`. It does that only
    /// after it has read our `SERVER_IDENT`.
    pub(super) fn update_confirmed(&mut self) {
        self.cookies.is_confirmed |=
            matches!(&self.state, State::Ready(ready) if ready.frames_read > 0);
    }

    /// Records the peer's `CLIENT_IDENT` or `SERVER_IDENT`.
    pub(super) fn set_peer(&mut self, ident: &Ident, lossy: bool) {
        self.peer = Some(PeerInfo {
            name: EntityName::new(self.peer_type, ident.gid),
            features: self.local.settings.features & ident.supported,
            lossy,
            principal: self.peer.take().and_then(|known| known.principal),
            mode: Mode::Crc,
            is_msgr1: false,
            compression: None,
            secret: LinkSecret::default(),
        });
    }
}
