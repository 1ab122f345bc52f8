//! An accepted link, from its banner until a session takes it.
//!
//! 1. Feed the link of a [`ServerHandshake`], [`advance`](ServerHandshake::advance) it, and write
//!    its output.
//! 2. Once the peer has authenticated and sent `CLIENT_IDENT` or `SESSION_RECONNECT`,
//!    [`finish`](ServerHandshake::finish) returns an [`AcceptedLink`].
//! 3. Pass that to [`Registry::route`](super::Registry::route). If the answer is `SESSION_RESET` or
//!    `WAIT`, the handshake comes back, and the peer may ask again on the same link.

use std::time::Instant;

use super::handshake::{HANDSHAKE_TIMEOUT, Handshake, Step};
use super::local_entity::REQUIRED_FEATURES;
use super::msgr1_handshake::Msgr1Handshake;
use super::{Link, LocalEntity, Side, SocketAddrs};
use crate::wire::codec::AddrVec;
use crate::wire::control::{ControlFrame, Ident, Reconnect};
use crate::{EntityAddr, EntityName, EntityType, Error};

/// The accepting side of a handshake.
pub struct ServerHandshake {
    /// The bytes to and from the peer.
    pub link: Link,
    handshake: Protocol,
    pub(super) accepted_at: Instant,
    deadline: Instant,
    /// The address that the peer gave as its own, and its request.
    request: Option<(EntityAddr, SessionRequest)>,
}

/// The port that a peer has connected to decides the protocol.
enum Protocol {
    Msgr2(Handshake),
    Msgr1(Msgr1Handshake),
}

/// The session that an authenticated peer asks for.
#[derive(Clone, Copy)]
pub(super) enum SessionRequest {
    /// `CLIENT_IDENT` asks for a new session. `target` is the address that the peer knows us by.
    New { ident: Ident, target: EntityAddr },
    /// `SESSION_RECONNECT` asks to resume a session.
    Reconnect(Reconnect),
}

/// A link whose peer has authenticated, and waits for the answer to its request for a session.
pub struct AcceptedLink {
    pub(super) handshake: Box<ServerHandshake>,
    pub(super) peer_addr: EntityAddr,
    pub(super) request: SessionRequest,
}

impl ServerHandshake {
    /// Begins the handshake of a socket that has just been accepted.
    pub fn new(local: &LocalEntity, addrs: SocketAddrs, now: Instant) -> Box<Self> {
        let link = Link::new(Side::Accepting, addrs, local.banner, local.settings.crc_data);
        Self::begin(link, Protocol::Msgr2(Handshake::accept()), local, now)
    }

    /// Begins the handshake of a socket on the port for msgr1. The policy for clients must be lossy.
    pub fn for_msgr1(local: &LocalEntity, addrs: SocketAddrs, now: Instant) -> Box<Self> {
        let mut link = Link::for_msgr1(addrs);
        let handshake = Msgr1Handshake::accept(&mut link, local);
        Self::begin(link, Protocol::Msgr1(handshake), local, now)
    }

    fn begin(link: Link, handshake: Protocol, local: &LocalEntity, now: Instant) -> Box<Self> {
        Box::new(Self {
            link,
            handshake,
            accepted_at: now,
            deadline: now + local.settings.handshake_timeout,
            request: None,
        })
    }

    /// Returns when [`advance`](Self::advance) must be called even if nothing has arrived.
    pub(crate) fn deadline(&self) -> Instant {
        self.deadline
    }

    pub(crate) fn accepted_at(&self) -> Instant {
        self.accepted_at
    }

    /// Returns the name that Ceph has for the current state.
    pub(crate) fn state_name(&self) -> &'static str {
        match &self.handshake {
            Protocol::Msgr2(handshake) => handshake.state_name(),
            Protocol::Msgr1(handshake) => handshake.state_name(),
        }
    }

    /// Reads what has arrived, and answers it.
    ///
    /// # Errors
    ///
    /// Fails if the peer is refused, breaks the protocol or misses the deadline. Drop the link
    /// then, but first write its output, which may tell the peer the cause.
    pub fn advance(&mut self, local: &LocalEntity, now: Instant) -> Result<(), Error> {
        if self.request.is_none() {
            self.request = self.read_request(local)?;
        }
        if self.request.is_none() && now >= self.deadline { Err(HANDSHAKE_TIMEOUT) } else { Ok(()) }
    }

    fn read_request(
        &mut self,
        local: &LocalEntity,
    ) -> Result<Option<(EntityAddr, SessionRequest)>, Error> {
        let handshake = match &mut self.handshake {
            Protocol::Msgr2(handshake) => handshake,
            Protocol::Msgr1(handshake) => {
                let target = local.addr_on(self.link.addrs().local.ip());
                let client = handshake.advance(&mut self.link, local)?;
                return Ok(
                    client.map(|(addr, ident)| (addr, SessionRequest::New { ident, target }))
                );
            }
        };
        let mut step = Step::Advanced;
        while step == Step::Advanced {
            step = handshake.step(&mut self.link, local)?;
        }
        if step == Step::NeedsInput {
            return Ok(None);
        }
        let frame = self.link.read_handshake_frame(&local.settings)?;
        frame.map(|frame| self.handle_request(frame, local)).transpose()
    }

    /// Returns the cause to report for a handshake that ended with `error`. A peer that leaves our
    /// cephx challenge unanswered has failed to authenticate, however the link ended.
    pub(crate) fn cause(&self, error: Error) -> Error {
        match (&self.link.error_if_unanswered, error) {
            (None, error) | (_, error @ Error::Auth(_)) => error,
            (Some(unanswered), _) => unanswered.clone(),
        }
    }

    /// Returns the link with its peer's request.
    ///
    /// # Errors
    ///
    /// Returns the handshake unchanged if the peer has not asked for a session yet.
    pub fn finish(mut self: Box<Self>) -> Result<AcceptedLink, Box<Self>> {
        match self.request.take() {
            Some((peer_addr, request)) => Ok(AcceptedLink { handshake: self, peer_addr, request }),
            None => Err(self),
        }
    }

    fn handle_request(
        &mut self,
        frame: ControlFrame,
        local: &LocalEntity,
    ) -> Result<(EntityAddr, SessionRequest), Error> {
        let (addrs, request) = match frame {
            ControlFrame::SessionReconnect { addrs, reconnect } => {
                (addrs, SessionRequest::Reconnect(reconnect))
            }
            ControlFrame::ClientIdent { addrs, target, mut ident } => {
                let target =
                    target.to_msgr2().ok_or_else(|| Error::protocol("the peer named no target"))?;
                ident.gid = self.verify_gid(ident.gid)?;
                self.check_target(target, local)?;
                self.check_features(&ident)?;
                (addrs, SessionRequest::New { ident, target })
            }
            other => return Err(other.unexpected()),
        };
        let peer_addr = addrs.msgr2_towards(self.link.addrs().remote);
        Ok((peer_addr.ok_or_else(|| Error::protocol("the peer gave no address"))?, request))
    }

    /// Returns the peer's true number. It fails if the peer's key may not use the claimed one.
    fn verify_gid(&self, claimed: i64) -> Result<i64, Error> {
        let Some(principal) = &self.link.principal else { return Ok(claimed) };
        let claimed = EntityName::new(self.link.peer_type, claimed);
        principal.verify_name(claimed).map(|name| name.id()).ok_or_else(|| {
            let name = principal.name();
            Error::auth(format!("{name} claims to be {claimed}: give each OSD its own key"))
        })
    }

    /// Only the nonce is compared, because the target's IP address and port may be a forwarder's.
    fn check_target(&mut self, target: EntityAddr, local: &LocalEntity) -> Result<(), Error> {
        let ours = local.addr_on(self.link.addrs().local.ip());
        if target.nonce() == ours.nonce() {
            return Ok(());
        }
        // With our true address, the peer can name the mistake in its own error.
        let (addrs, ident) = (AddrVec::from(ours), local.ident(true, 0));
        self.link.send(ControlFrame::ServerIdent { addrs, ident });
        Err(Error::WrongPeer(format!("it connected to {target}, and this is {ours}")))
    }

    fn check_features(&mut self, ident: &Ident) -> Result<(), Error> {
        let features = REQUIRED_FEATURES & !ident.supported;
        if features == 0 {
            return Ok(());
        }
        self.link.send(ControlFrame::IdentMissingFeatures { features });
        Err(Error::Incompatible(format!("the peer lacks Ceph features {features:#x}: upgrade it")))
    }
}

impl AcceptedLink {
    pub(super) fn peer_type(&self) -> EntityType {
        self.handshake.link.peer_type
    }

    /// Sends the answer to the peer's request, and returns the handshake with the link in it.
    pub(super) fn answer(mut self, frame: ControlFrame) -> Box<ServerHandshake> {
        let ServerHandshake { handshake, link, .. } = &mut *self.handshake;
        match handshake {
            Protocol::Msgr2(_) => link.send(frame),
            // A lossy peer always gets a new session, so the frame is `SERVER_IDENT`.
            Protocol::Msgr1(handshake) => handshake.open_session(link),
        }
        self.handshake
    }
}
