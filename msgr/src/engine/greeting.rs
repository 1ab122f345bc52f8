//! The start of every link: banners, hellos, authentication, and the choice of compression.

use aws_lc_rs::constant_time::verify_slices_are_equal;

use super::authentication::{Authentication, Outcome};
use super::{Link, Local};
use crate::auth::Proof;
use crate::wire::banner::{self, Banner};
use crate::wire::compression::Algorithm;
use crate::wire::control::Control;
use crate::{EntityType, Error, Mode};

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

enum Awaiting {
    BannerPrefix,
    BannerBody(usize),
    Hello,
    Auth(Authentication),
    Signature([u8; 32], Option<Proof>),
    Compression,
    Nothing,
}

impl Greeting {
    pub fn new(role: Role) -> Self {
        Self { role, awaiting: Awaiting::BannerPrefix }
    }

    /// Takes what has arrived and answers it. Says whether the greeting is over.
    pub fn advance(&mut self, link: &mut Link, local: &Local) -> Result<bool, Error> {
        loop {
            let next = match self.awaiting {
                Awaiting::Nothing => return Ok(true),
                Awaiting::BannerPrefix => {
                    let prefix = link.reader.unframed(banner::PREFIX_LEN);
                    let Some(prefix) = prefix.as_ref().and_then(|bytes| bytes.first_chunk()) else {
                        break;
                    };
                    Some(Awaiting::BannerBody(Banner::body_len(prefix)?))
                }
                Awaiting::BannerBody(len) => {
                    let Some(body) = link.reader.unframed(len) else { break };
                    link.agree(Banner::from_body(&body)?)?;
                    let peer_addr = Some(link.ends.remote.into());
                    link.send(Control::Hello { entity_type: local.name.kind().code(), peer_addr });
                    Some(Awaiting::Hello)
                }
                _ => {
                    let Some(frame) = link.handshake_frame(&local.settings)? else { break };
                    self.answer(frame, link, local)?
                }
            };
            next.into_iter().for_each(|next| self.awaiting = next);
        }
        Ok(false)
    }

    /// Gives what is awaited next, if that changes.
    fn answer(
        &mut self,
        frame: Control,
        link: &mut Link,
        local: &Local,
    ) -> Result<Option<Awaiting>, Error> {
        let dials = matches!(self.role, Role::Dialer(_));
        Ok(Some(match (&mut self.awaiting, frame) {
            (Awaiting::Hello, Control::Hello { entity_type, .. }) => {
                let found = EntityType::from_code(entity_type);
                link.peer_type = found;
                Awaiting::Auth(match self.role {
                    Role::Acceptor => Authentication::accept(),
                    Role::Dialer(expected) if expected == found => {
                        Authentication::dial(link, local)?
                    }
                    Role::Dialer(expected) => {
                        let advice =
                            format!("its type is {found}, not {expected}: check the address");
                        return Err(Error::WrongPeer(advice));
                    }
                })
            }
            (Awaiting::Auth(exchange), frame) => {
                let Some(Outcome { mode, proof }) = exchange.hear(frame, link, local)? else {
                    return Ok(None);
                };
                Awaiting::Signature(link.conclude_auth(mode, proof.as_ref(), dials)?, proof)
            }
            (Awaiting::Signature(expected, proof), Control::AuthSignature { signature }) => {
                verify_slices_are_equal(expected, &signature).map_err(|_| Error::Tampered)?;
                proof.take().and_then(|it| it.commit).into_iter().for_each(|commit| commit());
                if !link.can_compress() {
                    return Ok(Some(Awaiting::Nothing));
                } else if dials {
                    let methods: Vec<_> =
                        algorithms(link, local).iter().map(|it| *it as u32).collect();
                    link.send(Control::CompressionRequest { wanted: !methods.is_empty(), methods });
                }
                Awaiting::Compression
            }
            (Awaiting::Compression, Control::CompressionRequest { wanted, methods }) if !dials => {
                let ours = algorithms(link, local);
                let chosen = methods.iter().find_map(|it| find(ours, *it)).filter(|_| wanted);
                link.send(Control::CompressionDone {
                    agreed: chosen.is_some(),
                    method: chosen.map_or(0, |it| it as u32),
                });
                link.compress(chosen, &local.settings);
                Awaiting::Nothing
            }
            (Awaiting::Compression, Control::CompressionDone { agreed, method }) if dials => {
                let chosen = find(algorithms(link, local), method).filter(|_| agreed);
                if agreed && method != 0 && chosen.is_none() {
                    return Err(Error::protocol(
                        "the peer chose a compression that we did not offer",
                    ));
                }
                link.compress(chosen, &local.settings);
                Awaiting::Nothing
            }
            (_, frame) => return Err(frame.unexpected()),
        }))
    }
}

/// As in Ceph, only between OSDs. Lengths would give secrets away, so secure mode needs a switch.
fn algorithms<'a>(link: &Link, local: &'a Local) -> &'a [Algorithm] {
    let between_osds = [local.name.kind(), link.peer_type] == [EntityType::OSD; 2];
    let allowed = between_osds && (link.mode == Mode::Crc || local.settings.compress_secure);
    if allowed { &local.settings.compression } else { &[] }
}

fn find(algorithms: &[Algorithm], code: u32) -> Option<Algorithm> {
    algorithms.iter().copied().find(|it| *it as u32 == code)
}
