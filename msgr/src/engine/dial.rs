//! The dialer's side of asking for a session.

use std::time::Instant;

use super::local::common_features;
use super::session::{Peer, Session, State};
use crate::wire::codec::AddrList;
use crate::wire::control::{Control, FLAG_LOSSY, Ident, Resume};
use crate::{EntityName, Error, Event, Mode};

impl Session {
    pub(super) fn advance_handshake(&mut self, now: Instant) -> Result<(), Error> {
        while let Some(link) = &mut self.link {
            match &mut self.state {
                State::Greeting { deadline, greeting } => {
                    if !greeting.advance(link, &self.local)? {
                        break;
                    }
                    self.state = State::Asking { deadline: *deadline };
                    self.ask();
                }
                State::Asking { .. } => match link.handshake_frame(&self.local.settings)? {
                    Some(answer) => self.take_answer(answer, now)?,
                    None => break,
                },
                _ => break,
            }
        }
        Ok(())
    }

    /// Asks to begin the session, or to go on with it if it has begun.
    fn ask(&mut self) {
        let Some(link) = &mut self.link else { return };
        let (local, identity) = (&self.local, &mut self.identity);
        let ours = *self.our_addr.get_or_insert_with(|| local.addr_on(link.ends.local.ip()));
        let addrs = AddrList(vec![ours]);
        link.send(match identity.server_cookie {
            None => {
                identity.asked = true;
                let ident = local.ident(self.policy.lossy, identity.client_cookie);
                Control::ClientIdent { addrs, target: Some(self.peer_addr), ident }
            }
            Some(server_cookie) => {
                identity.connect_seq = identity.connect_seq.saturating_add(1);
                let resume = Resume {
                    client_cookie: identity.client_cookie,
                    server_cookie,
                    global_seq: local.next_global_seq(),
                    connect_seq: identity.connect_seq,
                    received: self.ledger.received(),
                };
                Control::Reconnect { addrs, resume }
            }
        });
    }

    fn take_answer(&mut self, answer: Control, now: Instant) -> Result<(), Error> {
        let begun = self.identity.server_cookie.is_some();
        match answer {
            Control::ServerIdent { addrs, ident } if !begun => self.granted(&addrs, ident, now)?,
            Control::MissingFeatures { features } if !begun => {
                return Err(Error::Incompatible(format!(
                    "the peer needs Ceph features {features:#x}, which this release lacks: \
                     upgrade osd-net"
                )));
            }
            Control::ReconnectOk { received } if begun => {
                self.identity.confirmed = true;
                self.open(received, now);
            }
            // We granted the session, and the peer never heard so. It has none of our messages.
            Control::SessionReset { full: false } if begun && !self.identity.confirmed => {
                (self.identity.server_cookie, self.identity.connect_seq) = (None, 0);
                self.ask();
            }
            // Ceph leaves `full` off after a restart too, unless its policy checks for resets.
            Control::SessionReset { .. } if begun => self.end(Event::Reset),
            Control::Retry { connect_seq } if begun => {
                self.identity.connect_seq = connect_seq;
                self.ask();
            }
            // Our numbers only grow, so the peer is merely busy with another link of ours.
            Control::RetryGlobal { .. } if begun => self.drop_link(now),
            Control::Wait {} => self.drop_link(now),
            other => return Err(other.unexpected()),
        }
        Ok(())
    }

    fn granted(&mut self, addrs: &AddrList, ident: Ident, now: Instant) -> Result<(), Error> {
        if !addrs.0.contains(&self.peer_addr) {
            let found = addrs.0.first().map_or("no address".into(), ToString::to_string);
            return Err(Error::WrongPeer(format!(
                "it calls itself {found}: dial that address, nonce included"
            )));
        }
        self.identity.server_cookie = Some(ident.cookie);
        self.identity.confirmed = true;
        self.meet(&ident, ident.flags & FLAG_LOSSY != 0);
        self.open(0, now);
        Ok(())
    }

    pub(super) fn meet(&mut self, ident: &Ident, lossy: bool) {
        let name = EntityName::new(self.peer_type, ident.id);
        let (features, mode) = (common_features(ident), Mode::Crc);
        let principal = self.peer.take().and_then(|known| known.principal);
        self.peer = Some(Peer {
            name,
            features,
            lossy,
            principal,
            mode,
            compression: None,
            secret: Default::default(),
        });
    }
}
