//! The acceptor's side: what becomes of a link that asks for a session.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::incoming::{Begin, Request};
use super::session::{Session, State};
use super::{Applicant, Incoming, Local};
use crate::wire::codec::AddrList;
use crate::wire::control::{Control, Resume};
use crate::{EntityAddr, Event, Policy};

/// What a session did with an [`Applicant`].
pub enum Verdict {
    /// It took the link, in place of any that it had.
    Taken,
    /// It turned the request down. Go on with the handshake.
    Answered(Box<Incoming>),
    /// The peer has given this link up already, or it is not the peer's. Drop it.
    Stale,
    /// The peer has lost the session, which has now ended. Treat the applicant as having none.
    Superseded(Applicant),
}

impl Session {
    /// The session for an applicant that has none. If it asked to go on with one, it is told so,
    /// and the handshake goes on.
    pub fn accept(
        local: Arc<Local>,
        policy: Policy,
        applicant: Applicant,
        seed: u64,
        now: Instant,
    ) -> Result<Self, Box<Incoming>> {
        let Request::Begin(begin) = applicant.request else {
            return Err(applicant.answer(Control::SessionReset { full: true }));
        };
        let peer = (applicant.peer_type(), applicant.peer_addr);
        let mut session = Self::dial(local, policy, peer, seed, now).accepted();
        session.grant(applicant, begin, now);
        Ok(session)
    }

    /// Considers a link from this session's peer.
    pub fn offer(&mut self, applicant: Applicant, now: Instant) -> Verdict {
        self.note_confirmation();
        match applicant.request {
            _ if matches!(self.state, State::Ended) => Verdict::Superseded(applicant),
            _ if self.is_stale(&applicant) || self.is_impostor(&applicant) => Verdict::Stale,
            Request::Begin(begin) if self.identity.server_cookie.is_some() => {
                if begin.ident.cookie == self.identity.client_cookie && !self.identity.confirmed {
                    return self.grant(applicant, begin, now);
                }
                self.end(Event::Reset);
                Verdict::Superseded(applicant)
            }
            // Both sides dialled. The loser takes the winner's cookie, and never the reverse.
            Request::Begin(_) if self.identity.asked && self.wins_races() => {
                if let State::Waiting { .. } = self.state {
                    self.start_dialling(now);
                }
                Verdict::Answered(applicant.answer(Control::Wait {}))
            }
            Request::Begin(begin) => self.grant(applicant, begin, now),
            Request::Resume(resume) => self.resume(applicant, resume, now),
        }
    }

    fn grant(&mut self, applicant: Applicant, begin: Begin, now: Instant) -> Verdict {
        let Begin { ident, our_addr } = begin;
        let lossy = self.policy.lossy;
        let cookie = if lossy { 0 } else { self.identity.our_server_cookie };
        self.identity.client_cookie = ident.cookie;
        self.identity.server_cookie = Some(cookie);
        self.our_addr = Some(our_addr);
        self.meet(&ident, lossy);
        let (addrs, ident) = (AddrList(vec![our_addr]), self.local.ident(lossy, cookie));
        self.take(applicant, Control::ServerIdent { addrs, ident }, 0, now)
    }

    fn resume(&mut self, applicant: Applicant, resume: Resume, now: Instant) -> Verdict {
        let ours = &self.identity;
        if resume.client_cookie != ours.client_cookie
            || ours.server_cookie.is_some_and(|cookie| cookie != resume.server_cookie)
        {
            return Verdict::Answered(applicant.answer(Control::SessionReset { full: true }));
        }
        if ours.server_cookie.is_none() {
            // We say that we never heard the grant, so we must not hear it after all.
            self.drop_link(now);
            return Verdict::Answered(applicant.answer(Control::SessionReset { full: false }));
        }
        if matches!(self.state, State::Asking { .. }) && self.wins_races() {
            return Verdict::Answered(applicant.answer(Control::Wait {}));
        }
        self.identity.confirmed = true;
        self.identity.connect_seq = resume.connect_seq;
        let received = self.ledger.received();
        self.take(applicant, Control::ReconnectOk { received }, resume.received, now)
    }

    fn take(&mut self, applicant: Applicant, yes: Control, received: u64, now: Instant) -> Verdict {
        self.link = Some(applicant.answer(yes).link);
        self.open(received, now);
        Verdict::Taken
    }

    /// Anyone with a key can claim any address, so a session stays with the key that began it.
    /// If we dialled it, and so saw no key, it stays with the name that the peer gave.
    fn is_impostor(&self, applicant: &Applicant) -> bool {
        let claimed = applicant.incoming.link.principal.as_ref();
        applicant.peer_type() != self.peer_type
            || self.peer.as_ref().is_some_and(|peer| match (&peer.principal, claimed) {
                (Some(known), _) => claimed.is_none_or(|it| it.name != known.name),
                (None, Some(claimed)) => claimed.vouch_for(peer.name) != Some(peer.name),
                (None, None) => false,
            })
    }

    /// A peer asks only after our banner, and gives a link up before it uses a later one. So an
    /// overtaken request always comes on a link that we accepted before the latest one opened.
    /// Its sequence numbers would not tell: a restarted peer counts from the start again.
    fn is_stale(&self, applicant: &Applicant) -> bool {
        self.peer.is_some() && applicant.incoming.accepted_at <= self.linked_at
    }

    /// When both sides dial at once, the link of the lower address wins.
    fn wins_races(&self) -> bool {
        self.our_addr.is_some_and(|ours| rank(ours) < rank(self.peer_addr))
    }
}

/// Ceph orders addresses by their bytes in memory, where the nonce comes first.
fn rank(addr: EntityAddr) -> ([u8; 4], bool, u16, IpAddr) {
    let socket = addr.socket();
    (addr.nonce().to_le_bytes(), socket.is_ipv6(), socket.port(), socket.ip())
}
