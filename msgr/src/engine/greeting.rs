//! The start of every link: banners, hellos and authentication.

use bytes::Bytes;

use super::{Link, Local};
use crate::wire::banner::{self, Banner};
use crate::wire::codec::Encoder;
use crate::wire::control::Control;
use crate::{EntityType, Error};

const AUTH_NONE: u32 = 1;
const MODE_CRC: u32 = 1;
const EOPNOTSUPP: i32 = 95;
/// Auth "none" has no key to sign with.
const UNSIGNED: [u8; 32] = [0; 32];

#[derive(Clone, Copy)]
pub(super) enum Role {
    /// We dialled, and expect this type of peer.
    Dialer(EntityType),
    Acceptor,
}

pub(super) struct Greeting {
    role: Role,
    awaiting: Awaiting,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaiting {
    BannerPrefix,
    BannerBody(usize),
    Hello,
    AuthRequest,
    AuthDone,
    Signature,
    Nothing,
}

impl Greeting {
    pub fn new(role: Role) -> Self {
        Self { role, awaiting: Awaiting::BannerPrefix }
    }

    /// Takes what has arrived and answers it. Says whether the greeting is over.
    pub fn advance(&mut self, link: &mut Link, local: &Local) -> Result<bool, Error> {
        while self.awaiting != Awaiting::Nothing {
            let Some(next) = self.step(link, local)? else { return Ok(false) };
            self.awaiting = next;
        }
        Ok(true)
    }

    fn step(&self, link: &mut Link, local: &Local) -> Result<Option<Awaiting>, Error> {
        match self.awaiting {
            Awaiting::BannerPrefix => {
                let prefix = link.reader.unframed(banner::PREFIX_LEN);
                let Some(prefix) = prefix.as_ref().and_then(|bytes| bytes.first_chunk()) else {
                    return Ok(None);
                };
                Ok(Some(Awaiting::BannerBody(Banner::body_len(prefix)?)))
            }
            Awaiting::BannerBody(len) => {
                let Some(body) = link.reader.unframed(len) else { return Ok(None) };
                link.agree(Banner::from_body(&body)?)?;
                link.send(Control::Hello {
                    entity_type: local.name.kind().code(),
                    peer_addr: Some(link.ends.remote.into()),
                });
                Ok(Some(Awaiting::Hello))
            }
            _ => match link.handshake_frame(&local.settings)? {
                Some(frame) => self.answer(frame, link, local).map(Some),
                None => Ok(None),
            },
        }
    }

    fn answer(&self, frame: Control, link: &mut Link, local: &Local) -> Result<Awaiting, Error> {
        match (self.awaiting, frame) {
            (Awaiting::Hello, Control::Hello { entity_type, .. }) => {
                link.peer_type = EntityType::from_code(entity_type);
                let Role::Dialer(expected) = self.role else { return Ok(Awaiting::AuthRequest) };
                if link.peer_type != expected {
                    let found = link.peer_type;
                    let advice = format!("its type is {found}, not {expected}: check the address");
                    return Err(Error::WrongPeer(advice));
                }
                link.send(auth_request(local, expected));
                Ok(Awaiting::AuthDone)
            }
            (Awaiting::AuthRequest, Control::AuthRequest { method, modes, .. }) => {
                if method != AUTH_NONE || !modes.contains(&MODE_CRC) {
                    link.send(Control::AuthBadMethod {
                        method,
                        result: -EOPNOTSUPP,
                        methods: vec![AUTH_NONE],
                        modes: vec![MODE_CRC],
                    });
                    return Ok(Awaiting::AuthRequest);
                }
                link.send(Control::AuthDone {
                    global_id: 0,
                    mode: MODE_CRC,
                    payload: Bytes::new(),
                });
                link.send(Control::AuthSignature { signature: UNSIGNED });
                Ok(Awaiting::Signature)
            }
            (Awaiting::AuthDone, Control::AuthDone { mode: MODE_CRC, .. }) => {
                link.send(Control::AuthSignature { signature: UNSIGNED });
                Ok(Awaiting::Signature)
            }
            (Awaiting::AuthDone, Control::AuthBadMethod { .. }) => Err(Error::Incompatible(
                "the peer refuses auth \"none\" in crc mode: set its auth_service_required to \
                 none, and allow crc in its ms_service_mode"
                    .into(),
            )),
            (Awaiting::Signature, Control::AuthSignature { signature: UNSIGNED }) => {
                Ok(Awaiting::Nothing)
            }
            (_, frame) => Err(frame.unexpected()),
        }
    }
}

/// Auth "none" only states a name. Its first byte tells a monitor's exchange from a service's.
fn auth_request(local: &Local, peer: EntityType) -> Control {
    let payload = Encoder::default()
        .put(if peer == EntityType::MON { 10u8 } else { 1 })
        .put(u32::from(local.name.kind().code()))
        .blob(local.name.id().to_string().as_bytes())
        .put(0u64) // No monitor has given us a global id.
        .finish();
    Control::AuthRequest { method: AUTH_NONE, modes: vec![MODE_CRC], payload }
}
