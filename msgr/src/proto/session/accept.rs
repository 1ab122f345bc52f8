//! The accepting side's decision on a link that asks for a session. This does the job of Ceph's
//! `handle_existing_connection` and `handle_reconnect`.
//!
//! In a *connection race*, both sides connect at once, so each has a link of its own and accepts
//! another. Both apply one rule: the link that the lower address opened wins, in the order of
//! [`race_order`]. The side with the lower address answers `WAIT`, if it has sent its own request.
//! The other side accepts the winning link, and drops its own.
//!
//! Ceph compares `connect_seq` and `global_seq` to find a stale request, and answers it with
//! `SESSION_RETRY`. Here a request is stale if its socket was accepted before the session's latest
//! link became ready, and its link is simply dropped.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::state::{Session, State};
use crate::proto::server_handshake::SessionRequest;
use crate::proto::{AcceptedLink, LocalEntity, ServerHandshake};
use crate::wire::control::{ControlFrame, Ident, Reconnect};
use crate::{EntityAddr, Event, Policy};

/// What a session has done with an [`AcceptedLink`].
pub enum LinkDecision {
    /// The session has taken the link, in place of any that it had. Give it the link's transport.
    Taken,
    /// The answer is `WAIT` or `SESSION_RESET`. Go on with the handshake, which writes that.
    Rejected(Box<ServerHandshake>),
    /// The peer has given this link up already, or the link is an impostor's. Drop it.
    Dropped,
    /// The peer has restarted, so this session has ended. Route the link again once the session is
    /// out of the registry.
    SessionEnded(AcceptedLink),
}

impl Session {
    /// Creates the session for a peer that has none. If the peer asks to resume one, it gets
    /// `SESSION_RESET` instead, and the handshake is returned.
    pub(in crate::proto) fn accept(
        local: Arc<LocalEntity>,
        policy: Policy,
        link: AcceptedLink,
        seed: u64,
        now: Instant,
    ) -> Result<Self, Box<ServerHandshake>> {
        let SessionRequest::New { ident, target } = link.request else {
            return Err(link.answer(ControlFrame::SessionReset { full: true }));
        };
        let mut session = Self::new(local, policy, (link.peer_type(), link.peer_addr), seed, now);
        session.can_connect = !policy.server && link.peer_addr.listens();
        session.first_event = Some(Event::Accepted);
        session.logged_state = None;
        session.send_server_ident(link, ident, target, now);
        Ok(session)
    }

    /// Decides on a link that has the type and address of this session's peer.
    pub fn handle_accepted_link(&mut self, link: AcceptedLink, now: Instant) -> LinkDecision {
        self.update_confirmed();
        if let State::Closed = self.state {
            return LinkDecision::SessionEnded(link);
        }
        if self.is_stale(&link) || self.is_impostor(&link) {
            return LinkDecision::Dropped;
        }
        match link.request {
            SessionRequest::New { ident, target } => {
                self.handle_client_ident(link, ident, target, now)
            }
            SessionRequest::Reconnect(reconnect) => self.handle_reconnect(link, reconnect, now),
        }
    }

    fn handle_client_ident(
        &mut self,
        link: AcceptedLink,
        ident: Ident,
        target: EntityAddr,
        now: Instant,
    ) -> LinkDecision {
        if self.cookies.server.is_some() {
            // The session has begun. If the peer merely lost our `SERVER_IDENT`, it asks again with
            // the same cookie. Any other request means that it has restarted.
            if ident.cookie != self.cookies.client || self.cookies.is_confirmed {
                self.enter_closed(Event::Reset);
                return LinkDecision::SessionEnded(link);
            }
        } else if self.cookies.sent_client_ident && self.wins_races() {
            // The peer will wait for our link, so that must not be delayed by the backoff.
            if let State::Standby { .. } = self.state {
                self.enter_start_connect(now);
            }
            return reject(link, ControlFrame::Wait {});
        }
        self.send_server_ident(link, ident, target, now)
    }

    fn handle_reconnect(
        &mut self,
        link: AcceptedLink,
        reconnect: Reconnect,
        now: Instant,
    ) -> LinkDecision {
        if reconnect.client_cookie != self.cookies.client
            || self.cookies.server.is_some_and(|cookie| cookie != reconnect.server_cookie)
        {
            return reject(link, ControlFrame::SessionReset { full: true });
        }
        if self.cookies.server.is_none() {
            // The peer accepted our session, and its `SERVER_IDENT` has not reached us. We answer
            // `SESSION_RESET`, so the peer starts again with `CLIENT_IDENT`. We drop our own link, so
            // that the late `SERVER_IDENT` cannot begin the session under the old cookies.
            self.enter_standby(now);
            return reject(link, ControlFrame::SessionReset { full: false });
        }
        if matches!(self.state, State::SessionConnecting { .. }) && self.wins_races() {
            return reject(link, ControlFrame::Wait {});
        }
        (self.cookies.is_confirmed, self.connect_seq) = (true, reconnect.connect_seq);
        let answer = ControlFrame::SessionReconnectOk { msg_seq: self.out_queue.in_seq() };
        self.take_link(link, answer, reconnect.msg_seq, now)
    }

    /// Begins the session under the peer's client cookie, and so gives up our own.
    fn send_server_ident(
        &mut self,
        link: AcceptedLink,
        peer_ident: Ident,
        our_addr: EntityAddr,
        now: Instant,
    ) -> LinkDecision {
        let lossy = self.policy.lossy;
        let cookie = if lossy { 0 } else { self.cookies.ours_as_server };
        (self.cookies.client, self.cookies.server) = (peer_ident.cookie, Some(cookie));
        self.our_addr = Some(our_addr);
        self.set_peer(&peer_ident, lossy);
        let (addrs, ident) = (self.local.addr_vec_with(our_addr), self.local.ident(lossy, cookie));
        self.take_link(link, ControlFrame::ServerIdent { addrs, ident }, 0, now)
    }

    fn take_link(
        &mut self,
        link: AcceptedLink,
        answer: ControlFrame,
        peer_in_seq: u64,
        now: Instant,
    ) -> LinkDecision {
        self.link = Some(link.answer(answer).link);
        self.enter_ready(peer_in_seq, now);
        LinkDecision::Taken
    }

    /// Returns whether the link comes from someone else than the session's peer. Anyone with a key
    /// can claim any address. So a session stays with the key that began it, or, if we connected and
    /// saw no key, with the name that the peer gave.
    fn is_impostor(&self, link: &AcceptedLink) -> bool {
        let proved = link.handshake.link.principal.as_ref();
        link.peer_type() != self.peer_type
            || self.peer.as_ref().is_some_and(|peer| match (&peer.principal, proved) {
                (Some(known), _) => proved.is_none_or(|it| it.name != known.name),
                (None, Some(proved)) => proved.verify_name(peer.name) != Some(peer.name),
                (None, None) => false,
            })
    }

    /// Returns whether the peer has given this link up, and a later one has overtaken its request.
    ///
    /// A peer sends its request only after our banner, and gives a link up before it uses a later
    /// one. So an overtaken request always comes on a link that we accepted before the latest one
    /// became ready. `global_seq` would not tell, because a restarted peer counts from the start.
    fn is_stale(&self, link: &AcceptedLink) -> bool {
        self.peer.is_some() && link.handshake.accepted_at <= self.ready_at
    }

    /// Returns whether our own link wins a connection race with this peer.
    fn wins_races(&self) -> bool {
        self.our_addr.is_some_and(|ours| race_order(ours) < race_order(self.peer_addr))
    }
}

fn reject(link: AcceptedLink, answer: ControlFrame) -> LinkDecision {
    tracing::debug!("answered the peer's link with {}", answer.name());
    LinkDecision::Rejected(link.answer(answer))
}

/// Ceph orders addresses by their bytes in memory, where the nonce comes before the socket address.
fn race_order(addr: EntityAddr) -> ([u8; 4], bool, u16, IpAddr) {
    let socket = addr.socket();
    (addr.nonce().to_le_bytes(), socket.is_ipv6(), socket.port(), socket.ip())
}
