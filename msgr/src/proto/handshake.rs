//! The start of every link, up to the request for a session. Both sides run this state machine.
//!
//! ```text
//! BANNER -> HELLO -> AUTH -> AUTH_SIGN -> COMPRESSION -> done
//! ```
//! Each state is named after what it waits for. `COMPRESSION` is skipped unless both banners offer
//! it. Whenever the link has been fed, call [`Handshake::step`] until it needs input or is done.

use aws_lc_rs::constant_time::verify_slices_are_equal;

use super::auth_exchange::{AuthExchange, Authenticated};
use super::{Link, LocalEntity, Side};
use crate::auth::AuthConnectionMeta;
use crate::wire::banner::{self, Banner};
use crate::wire::compression::Algorithm;
use crate::wire::control::ControlFrame;
use crate::{EntityAddr, EntityType, Error, Mode};

pub(crate) const HANDSHAKE_TIMEOUT: Error =
    Error::TimedOut { during: "in the handshake", option: "ms_connection_ready_timeout" };

pub(super) struct Handshake {
    /// The type that the peer must have, if this side connected to it.
    expected_type: Option<EntityType>,
    state: State,
}

enum State {
    BannerPrefix,
    BannerBody { len: usize },
    Hello,
    Auth(AuthExchange),
    AuthSign { expected: [u8; 32], meta: Option<AuthConnectionMeta> },
    Compression,
    Done,
}

/// The outcome of [`Handshake::step`].
#[derive(PartialEq, Eq)]
pub(super) enum Step {
    NeedsInput,
    Advanced,
    Done,
}

impl Handshake {
    pub(super) fn connect(peer_type: EntityType) -> Self {
        Self { expected_type: Some(peer_type), state: State::BannerPrefix }
    }

    pub(super) fn accept() -> Self {
        Self { expected_type: None, state: State::BannerPrefix }
    }

    /// Returns the name that Ceph's `ProtocolV2` has for the current state.
    pub(super) fn state_name(&self) -> &'static str {
        let [connecting, accepting] = match self.state {
            State::BannerPrefix | State::BannerBody { .. } => {
                ["BANNER_CONNECTING", "BANNER_ACCEPTING"]
            }
            State::Hello => ["HELLO_CONNECTING", "HELLO_ACCEPTING"],
            State::Auth(AuthExchange::AcceptingMore(..)) => ["AUTH_ACCEPTING_MORE"; 2],
            State::Auth(_) => ["AUTH_CONNECTING", "AUTH_ACCEPTING"],
            State::AuthSign { .. } => ["AUTH_CONNECTING_SIGN", "AUTH_ACCEPTING_SIGN"],
            State::Compression => ["COMPRESSION_CONNECTING", "COMPRESSION_ACCEPTING"],
            State::Done => ["SESSION_CONNECTING", "SESSION_ACCEPTING"],
        };
        if self.expected_type.is_some() { connecting } else { accepting }
    }

    /// Reads the next banner part or frame, and answers it.
    pub(super) fn step(&mut self, link: &mut Link, local: &LocalEntity) -> Result<Step, Error> {
        match self.state {
            State::Done => {}
            State::BannerPrefix => {
                let prefix = link.reader.unframed(banner::PREFIX_LEN);
                let Some(prefix) = prefix.as_ref().and_then(|bytes| bytes.first_chunk()) else {
                    return Ok(Step::NeedsInput);
                };
                self.state = State::BannerBody { len: Banner::body_len(prefix)? };
            }
            State::BannerBody { len } => {
                let Some(body) = link.reader.unframed(len) else { return Ok(Step::NeedsInput) };
                link.handle_banner(Banner::from_body(&body)?)?;
                let entity_type = local.name.kind().code();
                let peer_addr = EntityAddr::from(link.addrs().remote).into();
                link.send(ControlFrame::Hello { entity_type, peer_addr });
                self.state = State::Hello;
            }
            _ => match link.read_handshake_frame(&local.settings)? {
                Some(frame) => self.handle_frame(frame, link, local)?,
                None => return Ok(Step::NeedsInput),
            },
        }
        Ok(if matches!(self.state, State::Done) { Step::Done } else { Step::Advanced })
    }

    fn handle_frame(
        &mut self,
        frame: ControlFrame,
        link: &mut Link,
        local: &LocalEntity,
    ) -> Result<(), Error> {
        let is_connecting = link.side() == Side::Connecting;
        self.state = match (&mut self.state, frame) {
            (State::Hello, ControlFrame::Hello { entity_type, .. }) => {
                link.peer_type = EntityType::from_code(entity_type);
                State::Auth(self.begin_auth(link, local)?)
            }
            (State::Auth(exchange), frame) => match exchange.handle_frame(frame, link, local)? {
                Some(Authenticated { mode, meta }) => {
                    State::AuthSign { expected: link.finish_auth(mode, meta.as_ref())?, meta }
                }
                None => return Ok(()),
            },
            (State::AuthSign { expected, meta }, ControlFrame::AuthSignature { signature }) => {
                verify_slices_are_equal(expected, &signature).map_err(|_| Error::Tampered)?;
                if let Some(store_tickets) = meta.take().and_then(|it| it.store_tickets) {
                    store_tickets();
                }
                begin_compression(link, local)
            }
            (State::Compression, ControlFrame::CompressionRequest { is_compress, methods })
                if !is_connecting =>
            {
                let allowed = allowed_algorithms(link, local);
                let chosen = methods.iter().find_map(|method| find_algorithm(allowed, *method));
                let chosen = chosen.filter(|_| is_compress);
                let method = chosen.map_or(0, |it| it as u32);
                link.send(ControlFrame::CompressionDone { is_compress: chosen.is_some(), method });
                link.set_compression(chosen, &local.settings);
                State::Done
            }
            (State::Compression, ControlFrame::CompressionDone { is_compress, method })
                if is_connecting =>
            {
                let chosen = find_algorithm(allowed_algorithms(link, local), method);
                if is_compress && method != 0 && chosen.is_none() {
                    let what = "the peer chose a compression that we did not offer";
                    return Err(Error::protocol(what));
                }
                link.set_compression(chosen.filter(|_| is_compress), &local.settings);
                State::Done
            }
            (_, frame) => return Err(frame.unexpected()),
        };
        Ok(())
    }

    fn begin_auth(&self, link: &mut Link, local: &LocalEntity) -> Result<AuthExchange, Error> {
        match (self.expected_type, link.peer_type) {
            (None, _) => Ok(AuthExchange::Accepting),
            (Some(expected), found) if expected == found => AuthExchange::connect(link, local),
            (Some(expected), found) => Err(Error::WrongPeer(format!(
                "its type is {found}, not {expected}: check the address"
            ))),
        }
    }
}

/// Returns the state that follows `AUTH_SIGN`. The connecting side opens the negotiation.
fn begin_compression(link: &mut Link, local: &LocalEntity) -> State {
    if !link.can_compress() {
        return State::Done;
    }
    if link.side() == Side::Connecting {
        let methods: Vec<_> = allowed_algorithms(link, local).iter().map(|it| *it as u32).collect();
        link.send(ControlFrame::CompressionRequest { is_compress: !methods.is_empty(), methods });
    }
    State::Compression
}

/// As in Ceph, only links between OSDs are compressed. A compressed length can reveal the content,
/// so secure mode also needs `ms_compress_secure`.
fn allowed_algorithms<'a>(link: &Link, local: &'a LocalEntity) -> &'a [Algorithm] {
    let between_osds = [local.name.kind(), link.peer_type] == [EntityType::OSD; 2];
    let is_allowed = between_osds && (link.mode == Mode::Crc || local.settings.compress_secure);
    if is_allowed { &local.settings.compression } else { &[] }
}

fn find_algorithm(algorithms: &[Algorithm], method: u32) -> Option<Algorithm> {
    algorithms.iter().copied().find(|it| *it as u32 == method)
}
