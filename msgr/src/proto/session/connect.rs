//! The connecting side's request for a session, and what it does with each answer.
//!
//! | Request | Answer | Result |
//! | --- | --- | --- |
//! | `CLIENT_IDENT` | `SERVER_IDENT` | The session begins. |
//! | `SESSION_RECONNECT` | `SESSION_RECONNECT_OK` | The session resumes, and both sides replay. |
//! | `SESSION_RECONNECT` | `SESSION_RETRY` | We ask again, with a higher `connect_seq`. |
//! | `SESSION_RECONNECT` | `SESSION_RETRY_GLOBAL` | We go to `STANDBY`, and connect again later. |
//! | `SESSION_RECONNECT` | `SESSION_RESET` | The peer has lost the session, which ends. If the peer has only missed our `SERVER_IDENT`, we send `CLIENT_IDENT`. |
//! | Either | `WAIT` | We have lost a connection race, and go to `STANDBY`. We connect again after the backoff, unless the peer's own link comes first. |

use std::time::Instant;

use super::state::{Session, State};
use crate::proto::handshake::{Handshake, Step};
use crate::proto::{Link, Side, SocketAddrs};
use crate::wire::codec::AddrVec;
use crate::wire::control::{ControlFrame, FLAG_LOSSY, Ident, Reconnect};
use crate::{Error, Event};

impl Session {
    /// Reports that the socket which the session wanted is connected. The handshake begins.
    pub fn handle_connected(&mut self, addrs: SocketAddrs) {
        if let State::StartConnect { deadline } = self.state {
            self.link = Some(Link::new(
                Side::Connecting,
                addrs,
                self.local.banner,
                self.local.settings.crc_data,
            ));
            let handshake = Handshake::connect(self.peer_type);
            self.set_state(State::Handshake { deadline, handshake });
        }
    }

    /// Reads and answers the peer's frames, until the link is ready or its input runs out.
    pub(super) fn advance_handshake(&mut self, now: Instant) -> Result<(), Error> {
        while let Some(link) = &mut self.link {
            match &mut self.state {
                State::Handshake { deadline, handshake } => {
                    let deadline = *deadline;
                    match handshake.step(link, &self.local)? {
                        Step::NeedsInput => break,
                        Step::Advanced => self.log_state(),
                        Step::Done => self.request_session(deadline),
                    }
                }
                State::SessionConnecting { deadline } => {
                    let deadline = *deadline;
                    match link.read_handshake_frame(&self.local.settings)? {
                        Some(answer) => self.handle_answer(answer, deadline, now)?,
                        None => break,
                    }
                }
                _ => break,
            }
        }
        Ok(())
    }

    /// Sends `CLIENT_IDENT`, or `SESSION_RECONNECT` if the session has begun already.
    fn request_session(&mut self, deadline: Instant) {
        let Some(link) = &mut self.link else { return };
        let (local, cookies) = (&self.local, &mut self.cookies);
        let ours = *self.our_addr.get_or_insert_with(|| local.addr_on(link.addrs().local.ip()));
        let addrs = local.addr_vec_with(ours);
        link.send(match cookies.server {
            None => {
                cookies.sent_client_ident = true;
                let ident = local.ident(self.policy.lossy, cookies.client);
                ControlFrame::ClientIdent { addrs, target: self.peer_addr.into(), ident }
            }
            Some(server_cookie) => {
                self.connect_seq = self.connect_seq.saturating_add(1);
                let reconnect = Reconnect {
                    client_cookie: cookies.client,
                    server_cookie,
                    global_seq: local.next_global_seq(),
                    connect_seq: self.connect_seq,
                    msg_seq: self.out_queue.in_seq(),
                };
                ControlFrame::SessionReconnect { addrs, reconnect }
            }
        });
        self.set_state(State::SessionConnecting { deadline });
    }

    fn handle_answer(
        &mut self,
        answer: ControlFrame,
        deadline: Instant,
        now: Instant,
    ) -> Result<(), Error> {
        tracing::debug!("received {}", answer.name());
        let is_reconnecting = self.cookies.server.is_some();
        match (is_reconnecting, answer) {
            (false, ControlFrame::ServerIdent { addrs, ident }) => {
                self.handle_server_ident(&addrs, ident, now)?;
            }
            (false, ControlFrame::IdentMissingFeatures { features }) => {
                return Err(Error::Incompatible(format!(
                    "the peer needs Ceph features {features:#x}, which this release lacks: \
                     upgrade osd-net"
                )));
            }
            (true, ControlFrame::SessionReconnectOk { msg_seq }) => {
                self.cookies.is_confirmed = true;
                self.enter_ready(msg_seq, now);
            }
            // We accepted this session, and our `SERVER_IDENT` was lost. So the peer has none of
            // our messages, and we can ask for the session anew without a reset.
            (true, ControlFrame::SessionReset { full: false }) if !self.cookies.is_confirmed => {
                (self.cookies.server, self.connect_seq) = (None, 0);
                self.request_session(deadline);
            }
            // Ceph leaves `full` unset after a restart too, unless its policy has `resetcheck`.
            (true, ControlFrame::SessionReset { .. }) => self.enter_closed(Event::Reset),
            (true, ControlFrame::SessionRetry { connect_seq }) => {
                self.connect_seq = connect_seq;
                self.request_session(deadline);
            }
            // Our `global_seq` only grows, so the peer must be busy with a later link of ours.
            (true, ControlFrame::SessionRetryGlobal { .. }) => self.enter_standby(now),
            (_, ControlFrame::Wait {}) => self.enter_standby(now),
            (_, other) => return Err(other.unexpected()),
        }
        Ok(())
    }

    fn handle_server_ident(
        &mut self,
        addrs: &AddrVec,
        ident: Ident,
        now: Instant,
    ) -> Result<(), Error> {
        if !addrs.msgr2().any(|addr| addr == self.peer_addr) {
            let found = addrs.msgr2().next().map_or("no address".into(), |addr| addr.to_string());
            return Err(Error::WrongPeer(format!(
                "it calls itself {found}: connect to that address, nonce included"
            )));
        }
        (self.cookies.server, self.cookies.is_confirmed) = (Some(ident.cookie), true);
        self.set_peer(&ident, ident.flags & FLAG_LOSSY != 0);
        self.enter_ready(0, now);
        Ok(())
    }
}
