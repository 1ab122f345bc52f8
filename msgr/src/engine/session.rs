//! A session's life: it waits, dials, carries traffic, loses its link, and ends.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::backoff::Backoff;
use super::greeting::{Greeting, Role};
use super::incoming::HANDSHAKE_TIMEOUT;
use super::ledger::Ledger;
use super::traffic::Traffic;
use super::{Account, Ends, Link, Local, Permit, Progress};
use crate::auth::Principal;
use crate::auth::datagram::LinkSecret;
use crate::wire::compression::Algorithm;
use crate::wire::upgrade::Upgrade;
use crate::{EntityAddr, EntityName, EntityType, Error, Event, Message, Mode, Policy};

const CLOSE_TIMEOUT: Error =
    Error::TimedOut { during: "sending the last messages", option: "ms_close_timeout" };
const STANDBY_TIMEOUT: Error = Error::TimedOut {
    during: "waiting for the peer to return",
    option: "ms_connection_idle_timeout",
};

/// The exchange of messages with one peer.
///
/// A driver repeats, whenever anything has happened and at the [`deadline`](Self::deadline):
/// 1. Give it the stream that it [`need`](Self::need)s, and report with
///    [`dialled`](Self::dialled) or [`link_failed`](Self::link_failed).
/// 2. Feed its [`link`](Self::link) while it [`wants_input`](Self::wants_input), and
///    [`poll`](Self::poll) until that gives `None`.
/// 3. [`flush`](Self::flush), and write the link's output, until nothing more comes.
pub struct Session {
    pub(super) local: Arc<Local>,
    pub(super) policy: Policy,
    pub(super) peer_type: EntityType,
    pub(super) peer_addr: EntityAddr,
    /// How the peer knows us. It is fixed by the first link, since it names the session there.
    pub(super) our_addr: Option<EntityAddr>,
    pub(super) can_dial: bool,
    pub(super) identity: Identity,
    pub(super) state: State,
    pub(super) link: Option<Link>,
    pub(super) ledger: Ledger,
    pub(super) backoff: Backoff,
    pub(super) peer: Option<Peer>,
    /// When the latest link came into service.
    pub(super) linked_at: Instant,
    crossed_when_linked: u64,
    /// What the embedder is told when the first link comes into service.
    first_event: Option<Event>,
    events: VecDeque<Event>,
    dials: u64,
    close_by: Option<Instant>,
}

/// What tells this session from an earlier or later one with the same peer.
pub(super) struct Identity {
    pub client_cookie: u64,
    /// `None` until one side has granted the session to the other.
    pub server_cookie: Option<u64>,
    /// The cookie that we use if we are the one to grant it.
    pub our_server_cookie: u64,
    /// Whether a request of ours for a new session may be on its way.
    pub asked: bool,
    /// Whether the peer has shown that it knows the session began.
    pub confirmed: bool,
    pub connect_seq: u64,
}

pub(super) enum State {
    /// No link. With something to send it dials at `retry_at`; on standby, at `probe_at`.
    Waiting {
        since: Instant,
        retry_at: Instant,
        probe_at: Instant,
    },
    Dialling {
        deadline: Instant,
    },
    Greeting {
        deadline: Instant,
        greeting: Greeting,
    },
    /// It has asked for the session, and awaits the answer.
    Asking {
        deadline: Instant,
    },
    Open(Traffic),
    Ended,
}

/// What the handshake taught about the peer.
#[derive(Clone, Debug)]
pub struct Peer {
    /// Its name.
    pub name: EntityName,
    /// Ceph's feature bits that both sides have.
    pub features: u64,
    /// Whether the session ends at its first fault.
    pub lossy: bool,
    /// Who it has proved to be, on a link that it dialled.
    pub principal: Option<Arc<Principal>>,
    /// The mode of the latest link.
    pub mode: Mode,
    /// The compression of the latest link.
    pub compression: Option<Algorithm>,
    /// The secret of the latest link.
    pub secret: LinkSecret,
}

/// Which byte stream a session needs now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// None: drop any that it had.
    Nothing,
    /// A new one to its peer. The number differs for each attempt.
    Dial(u64),
    /// The one that it has.
    Keep,
}

/// Something that a driver must do for a session.
#[derive(Debug)]
pub enum Action {
    /// A message of this size has arrived. Call [`Session::admit`] once there is room for it.
    Announce(usize),
    /// Hand this to the embedder.
    Deliver(Message),
    /// Tell this to the embedder. After a final event the session is over.
    Event(Event),
    /// The peer took a step towards moving the link to a fabric.
    Upgrade(Upgrade),
}

impl Session {
    /// A session that this side asks for. `seed` must be random: it makes the cookies.
    pub fn dial(
        local: Arc<Local>,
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
            can_dial: true,
            identity: Identity {
                client_cookie: rng.u64(1..),
                server_cookie: None,
                our_server_cookie: rng.u64(1..),
                asked: false,
                confirmed: false,
                connect_seq: 0,
            },
            state: State::Waiting { since: now, retry_at: now, probe_at: now },
            link: None,
            ledger: Ledger::default(),
            backoff: Backoff::new(rng.u64(..)),
            peer: None,
            linked_at: now,
            crossed_when_linked: 0,
            first_event: Some(Event::Connected),
            events: VecDeque::new(),
            dials: 0,
            close_by: None,
        }
    }

    /// Makes it a session that the peer asked for.
    pub(super) fn accepted(mut self) -> Self {
        self.can_dial = !self.policy.server && self.peer_addr.listens();
        self.first_event = Some(Event::Accepted);
        self
    }

    /// What the handshake taught, once the session has begun.
    pub fn peer(&self) -> Option<Peer> {
        self.peer.clone()
    }

    /// Where its messages are.
    pub fn progress(&self) -> Progress {
        self.ledger.progress(self.awaits_admission())
    }

    /// Queues a message. The driver bounds the queue, with [`take_released`](Self::take_released).
    pub fn send(&mut self, message: Message, account: Account) {
        self.ledger.push(message, account);
    }

    /// The cost of the messages that it has let go of since the last call, by [`Account`].
    pub fn take_released(&mut self) -> [usize; 2] {
        std::mem::take(&mut self.ledger.released)
    }

    /// Ends the session once what is queued has been sent, or acknowledged if it is lossless.
    pub fn close(&mut self, now: Instant) {
        self.close_by.get_or_insert(now + self.local.settings.close_timeout);
    }

    /// Which stream it needs.
    pub fn need(&self) -> Need {
        match self.state {
            State::Dialling { .. } => Need::Dial(self.dials),
            _ if self.link.is_some() => Need::Keep,
            _ => Need::Nothing,
        }
    }

    /// The stream that it asked for is connected.
    pub fn dialled(&mut self, ends: Ends) {
        if let State::Dialling { deadline } = self.state {
            self.link = Some(Link::new(ends, self.local.banner));
            let greeting = Greeting::new(Role::Dialer(self.peer_type));
            self.state = State::Greeting { deadline, greeting };
        }
    }

    /// Its end of the stream.
    pub fn link(&mut self) -> Option<&mut Link> {
        self.link.as_mut()
    }

    /// Whether it ends at its first fault.
    pub fn is_lossy(&self) -> bool {
        self.peer.as_ref().map_or(self.policy.lossy, |peer| peer.lossy)
    }

    /// Whether this side would dial again if it gave its link up.
    pub fn can_redial(&self) -> bool {
        self.can_dial && (!self.is_lossy() || self.local.settings.redials_lossy)
    }

    /// Whether its link is past the handshake.
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    /// Whether it can use more bytes. It can't while a message waits to be admitted.
    pub fn wants_input(&self) -> bool {
        match &self.state {
            State::Open(traffic) => traffic.wants_input(),
            _ => self.link.is_some(),
        }
    }

    /// Whether the latest [`Action::Announce`] still stands.
    pub fn awaits_admission(&self) -> bool {
        matches!(&self.state, State::Open(traffic) if traffic.gate.awaits_admission())
    }

    /// Lets the announced message in. It will hold `permit`.
    pub fn admit(&mut self, permit: Permit) {
        if let State::Open(traffic) = &mut self.state {
            traffic.gate.admit(permit);
        }
    }

    /// The next thing that the bytes so far call for.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.events.is_empty() {
            let read = match (&mut self.state, &mut self.link) {
                (State::Open(traffic), Some(link)) => {
                    traffic.read(link, &mut self.ledger, &self.local.settings, now)
                }
                _ => self.advance_handshake(now).map(|()| None),
            };
            match read {
                Ok(None) => {}
                Ok(action) => return action,
                Err(error) => self.link_failed(error, now),
            }
        }
        self.events.pop_front().map(Action::Event)
    }

    /// Tops up the link's output, and acts on the deadlines that have passed.
    /// Says whether [`need`](Self::need) or [`poll`](Self::poll) has news as a result.
    pub fn flush(&mut self, now: Instant) -> bool {
        let need = self.need();
        if let (State::Open(traffic), Some(link)) = (&mut self.state, &mut self.link) {
            traffic.write(link, &mut self.ledger, &self.local.settings, now);
        }
        if let Some(close_by) = self.close_by {
            let unwritten = self.is_open() && self.link().is_some_and(|it| !it.output().is_empty());
            if !unwritten && !self.ledger.owes_messages() {
                self.end(Event::Closed(Error::Shutdown));
            } else if now >= close_by {
                self.end(Event::Closed(CLOSE_TIMEOUT));
            }
        }
        if let Some((_, reason)) = self.expiry().filter(|(at, _)| now >= *at) {
            match (&self.state, reason) {
                (State::Waiting { .. }, Some(reason)) => self.end(Event::Closed(reason.clone())),
                (_, Some(reason)) => self.link_failed(reason.clone(), now),
                (_, None) => self.start_dialling(now),
            }
        }
        need != self.need() || !self.events.is_empty()
    }

    /// When [`flush`](Self::flush) must be called even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        let keepalive = match &self.state {
            State::Ended => return None,
            State::Open(traffic) => Some(traffic.keepalive_due()),
            _ => None,
        };
        [self.expiry().map(|(at, _)| at), keepalive, self.close_by].into_iter().flatten().min()
    }

    /// When the current state ends, and the fault that this is, if it is one.
    fn expiry(&self) -> Option<(Instant, Option<&'static Error>)> {
        let settings = &self.local.settings;
        Some(match &self.state {
            State::Waiting { since, .. } if !self.can_dial => {
                (*since + settings.idle_timeout, Some(const { &STANDBY_TIMEOUT }))
            }
            State::Waiting { probe_at, .. } if self.is_on_standby() => (*probe_at, None),
            State::Waiting { retry_at, .. } => (*retry_at, None),
            State::Dialling { deadline }
            | State::Greeting { deadline, .. }
            | State::Asking { deadline } => (*deadline, Some(const { &HANDSHAKE_TIMEOUT })),
            State::Open(traffic) => {
                let (at, reason) = traffic.expiry(self.link.as_ref()?, &self.ledger, settings);
                (at, Some(reason))
            }
            State::Ended => return None,
        })
    }

    /// With nothing to send there is no hurry. It still dials now and then, or a peer's restart
    /// would go unnoticed.
    fn is_on_standby(&self) -> bool {
        self.policy.standby && self.identity.server_cookie.is_some() && !self.ledger.owes_messages()
    }

    pub(super) fn start_dialling(&mut self, now: Instant) {
        self.dials += 1;
        self.state = State::Dialling { deadline: now + self.local.settings.handshake_timeout };
    }

    /// The stream failed, or could not be made.
    pub fn link_failed(&mut self, error: Error, now: Instant) {
        let error = match (&self.state, error) {
            (State::Waiting { .. } | State::Ended, _) => return,
            (State::Greeting { .. } | State::Asking { .. }, Error::PeerClosed) => {
                Error::HandshakeCut
            }
            (_, error) => error,
        };
        if self.is_lossy() {
            self.link = None;
            return self.end(Event::Closed(error));
        }
        self.events.push_back(Event::Interrupted(error));
        self.drop_link(now);
    }

    /// Goes without a link until the next attempt is due.
    pub(super) fn drop_link(&mut self, now: Instant) {
        self.note_confirmation();
        let settings = &self.local.settings;
        // A peer that takes every link and drops it at once must not be dialled in a tight loop.
        let served = self.ledger.crossed() != self.crossed_when_linked
            || now >= self.linked_at + settings.initial_backoff
                && self.link.as_ref().is_some_and(|link| !link.must_upgrade);
        match self.state {
            State::Open(_) if served => self.backoff.reset(),
            State::Open(_) => {}
            _ => self.backoff.hold_off(settings),
        }
        self.link = None;
        self.state = State::Waiting {
            since: now,
            retry_at: now + self.backoff.pause(settings),
            probe_at: now + self.backoff.jitter(settings.max_backoff),
        };
    }

    pub(super) fn note_confirmation(&mut self) {
        self.identity.confirmed |=
            matches!(&self.state, State::Open(traffic) if traffic.frames > 0);
    }

    /// Puts the link into service. The peer has every message up to `peer_received`.
    pub(super) fn open(&mut self, peer_received: u64, now: Instant) {
        let (Some(link), Some(peer)) = (&self.link, &mut self.peer) else { return };
        (peer.mode, peer.compression) = (link.mode, link.compression());
        peer.secret = link.secret.clone();
        peer.principal = link.principal.clone().or(peer.principal.take());
        self.crossed_when_linked = self.ledger.crossed();
        self.ledger.relink(peer_received);
        self.linked_at = now;
        self.state = State::Open(Traffic::new(peer.lossy, link, &self.local.settings, now));
        self.events.push_back(self.first_event.take().unwrap_or(Event::Resumed));
    }

    pub(super) fn end(&mut self, event: Event) {
        if !matches!(self.state, State::Ended) {
            self.state = State::Ended;
            self.events.push_back(event);
        }
    }
}
