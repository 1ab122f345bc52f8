//! A link that a peer dialled, until a session takes it.

use std::time::Instant;

use super::greeting::{Greeting, Role};
use super::local::missing_features;
use super::{Ends, Link, Local};
use crate::wire::codec::AddrList;
use crate::wire::control::{Control, Ident, Resume};
use crate::{EntityAddr, EntityName, EntityType, Error};

pub(crate) const HANDSHAKE_TIMEOUT: Error =
    Error::TimedOut { during: "in the handshake", option: "ms_connection_ready_timeout" };

/// The acceptor's side of a handshake.
pub struct Incoming {
    /// The bytes to and from the peer.
    pub link: Link,
    greeting: Greeting,
    pub(super) accepted_at: Instant,
    deadline: Instant,
    request: Option<(EntityAddr, Request)>,
}

/// What an authenticated peer asks for.
#[derive(Clone, Copy)]
pub(super) enum Request {
    Begin(Begin),
    Resume(Resume),
}

/// A request for a new session.
#[derive(Clone, Copy)]
pub(super) struct Begin {
    pub ident: Ident,
    pub our_addr: EntityAddr,
}

/// A link whose peer has authenticated and named a session.
pub struct Applicant {
    pub(super) incoming: Box<Incoming>,
    pub(super) peer_addr: EntityAddr,
    pub(super) request: Request,
}

impl Incoming {
    /// A link that was just accepted.
    pub fn new(local: &Local, ends: Ends, now: Instant) -> Box<Self> {
        Box::new(Self {
            link: Link::new(ends, local.banner),
            greeting: Greeting::new(Role::Acceptor),
            accepted_at: now,
            deadline: now + local.settings.handshake_timeout,
            request: None,
        })
    }

    /// When [`advance`](Self::advance) must be called even if nothing has arrived.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Takes what has arrived and answers it. After an error, the output may hold a last word.
    pub fn advance(&mut self, local: &Local, now: Instant) -> Result<(), Error> {
        if self.request.is_none()
            && self.greeting.advance(&mut self.link, local)?
            && let Some(frame) = self.link.handshake_frame(&local.settings)?
        {
            self.request = Some(self.read_request(frame, local)?);
        }
        if self.request.is_none() && now >= self.deadline { Err(HANDSHAKE_TIMEOUT) } else { Ok(()) }
    }

    /// The cause to report for a handshake that ended with `error`.
    pub fn cause(&self, error: Error) -> Error {
        match (&self.link.withheld_refusal, error) {
            (None, error) | (_, error @ Error::Auth(_)) => error,
            (Some(refusal), _) => refusal.clone(),
        }
    }

    /// The applicant, or the link itself if its peer has not asked yet.
    pub fn apply(mut self: Box<Self>) -> Result<Applicant, Box<Self>> {
        match self.request.take() {
            Some((peer_addr, request)) => Ok(Applicant { incoming: self, peer_addr, request }),
            None => Err(self),
        }
    }

    fn read_request(
        &mut self,
        frame: Control,
        local: &Local,
    ) -> Result<(EntityAddr, Request), Error> {
        let (addrs, request) = match frame {
            Control::Reconnect { addrs, resume } => (addrs, Request::Resume(resume)),
            Control::ClientIdent { addrs, target: Some(target), mut ident } => {
                ident.id = self.vouched_id(ident.id)?;
                self.check_ident(target, &ident, local)?;
                // The target's IP and port may be a forwarder's. The peer knows us by those.
                (addrs, Request::Begin(Begin { ident, our_addr: target }))
            }
            other => return Err(other.unexpected()),
        };
        let family = self.link.ends.remote.is_ipv4();
        let peer_addr = addrs.0.iter().find(|addr| addr.socket().is_ipv4() == family);
        let peer_addr = peer_addr.or(addrs.0.first());
        Ok((*peer_addr.ok_or_else(|| Error::protocol("the peer gave no address"))?, request))
    }

    /// The peer's number, as far as its key bears out the one that it claims.
    fn vouched_id(&self, claimed: i64) -> Result<i64, Error> {
        let Some(principal) = &self.link.principal else { return Ok(claimed) };
        let claimed = EntityName::new(self.link.peer_type, claimed);
        principal.vouch_for(claimed).map(|name| name.id()).ok_or_else(|| {
            let name = principal.name();
            Error::Auth(format!("{name} claims to be {claimed}: give each OSD its own key"))
        })
    }

    fn check_ident(
        &mut self,
        target: EntityAddr,
        ident: &Ident,
        local: &Local,
    ) -> Result<(), Error> {
        let ours = local.addr_on(self.link.ends.local.ip());
        if target.nonce() != ours.nonce() {
            // Saying who we are lets the dialer name the mistake.
            let (addrs, ident) = (AddrList(vec![ours]), local.ident(true, 0));
            self.link.send(Control::ServerIdent { addrs, ident });
            return Err(Error::WrongPeer(format!("it dialled {target}, and this is {ours}")));
        }
        let features = missing_features(ident);
        if features != 0 {
            self.link.send(Control::MissingFeatures { features });
            let advice = format!("the peer lacks Ceph features {features:#x}: upgrade it");
            return Err(Error::Incompatible(advice));
        }
        Ok(())
    }
}

impl Applicant {
    /// The address that the peer gave as its own, which names its session.
    pub fn peer_addr(&self) -> EntityAddr {
        self.peer_addr
    }

    /// The peer's type.
    pub fn peer_type(&self) -> EntityType {
        self.incoming.link.peer_type
    }

    /// Turns the request down. The peer may ask again on the same link.
    pub(super) fn answer(mut self, frame: Control) -> Box<Incoming> {
        self.incoming.link.send(frame);
        self.incoming
    }
}
