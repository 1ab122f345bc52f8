//! The frames of authentication: which method, which mode, and the rounds of cephx.

use std::sync::Arc;

use bytes::Bytes;

use super::{Link, Local};
use crate::auth::{Methods, Proof, Prover, Verifier};
use crate::wire::codec::Encoder;
use crate::wire::control::Control;
use crate::wire::frame::Revision;
use crate::{EntityType, Error, Mode};

const NONE: u32 = 1;
const CEPHX: u32 = 2;
const EACCES: i32 = 13;
const EOPNOTSUPP: i32 = 95;

pub(super) enum Authentication {
    /// With no prover the method is "none".
    Dialer(Option<Box<dyn Prover>>),
    AwaitingRequest,
    Verifying(Box<Verifier>, Mode),
}

pub(super) struct Outcome {
    pub mode: Mode,
    pub proof: Option<Proof>,
}

impl Authentication {
    pub fn accept() -> Self {
        Self::AwaitingRequest
    }

    pub fn dial(link: &mut Link, local: &Local) -> Result<Self, Error> {
        let (prover, method, payload) = match &local.settings.auth.dial_with {
            Some(credentials) => {
                credentials.prove_to(link.peer_type).map(|(it, first)| (Some(it), CEPHX, first))?
            }
            None => (None, NONE, introduction(local, link.peer_type)),
        };
        let modes = modes(link, local, method);
        if modes.is_empty() {
            return Err(Error::Auth("secure mode needs a keyring, and a peer with msgr2.1".into()));
        }
        link.send(Control::AuthRequest { method, modes, payload });
        Ok(Self::Dialer(prover))
    }

    pub fn hear(
        &mut self,
        frame: Control,
        link: &mut Link,
        local: &Local,
    ) -> Result<Option<Outcome>, Error> {
        match (&mut *self, frame) {
            (Self::Dialer(Some(prover)), Control::AuthReplyMore { payload }) => {
                link.send(Control::AuthRequestMore { payload: prover.answer(&payload)? });
                Ok(None)
            }
            (Self::Dialer(prover), Control::AuthDone { global_id, mode, payload }) => {
                let offered =
                    modes(link, local, if prover.is_some() { CEPHX } else { NONE }).contains(&mode);
                let mode = Mode::from_code(mode).filter(|_| offered);
                let mode = mode.ok_or_else(|| {
                    Error::protocol("the peer chose a mode that we did not offer")
                })?;
                let proof = prover.as_mut().map(|it| it.finish(global_id, &payload)).transpose()?;
                Ok(Some(Outcome { mode, proof }))
            }
            (Self::Dialer(_), Control::AuthBadMethod { method, result, methods, .. }) => {
                Err(Error::Auth(explain(method, result, &methods, local.name.kind())))
            }
            (Self::AwaitingRequest, Control::AuthRequest { method, modes: wanted, payload }) => {
                let ours = if methods(link, local).contains(&method) {
                    modes(link, local, method)
                } else {
                    Vec::new()
                };
                match wanted
                    .into_iter()
                    .filter(|mode| ours.contains(mode))
                    .find_map(Mode::from_code)
                {
                    // A Ceph client tries its next method, so the link stays.
                    None => {
                        refuse(method, EOPNOTSUPP, link, local);
                        Ok(None)
                    }
                    Some(mode) if method == NONE => {
                        link.send(Control::AuthDone {
                            global_id: 0,
                            mode: mode.code(),
                            payload: Bytes::new(),
                        });
                        Ok(Some(Outcome { mode, proof: None }))
                    }
                    Some(mode) => {
                        let verifier = challenge(&payload, link, local)
                            .inspect_err(|_| refuse(CEPHX, EACCES, link, local))?;
                        *self = Self::Verifying(Box::new(verifier), mode);
                        Ok(None)
                    }
                }
            }
            (Self::Verifying(verifier, mode), Control::AuthRequestMore { payload }) => {
                verify(verifier, *mode, &payload, link)
                    .inspect_err(|_| refuse(CEPHX, EACCES, link, local))
            }
            (_, frame) => Err(frame.unexpected()),
        }
    }
}

fn challenge(authorizer: &Bytes, link: &mut Link, local: &Local) -> Result<Verifier, Error> {
    let credentials = local.settings.auth.accept_with.as_ref();
    let credentials = credentials.ok_or_else(|| Error::Auth("we have no key".into()))?;
    let (verifier, payload) = Verifier::challenge(credentials, local.name.kind(), authorizer)?;
    link.withheld_refusal = Some(verifier.refusal());
    link.send(Control::AuthReplyMore { payload });
    Ok(verifier)
}

fn verify(
    verifier: &Verifier,
    mode: Mode,
    authorizer: &Bytes,
    link: &mut Link,
) -> Result<Option<Outcome>, Error> {
    let (payload, principal, proof) = verifier.finish(mode, authorizer)?;
    link.withheld_refusal = None;
    // The type picks the policy, so a client must not pass for a daemon.
    if ![EntityType::CLIENT, principal.name.kind].contains(&link.peer_type) {
        return Err(Error::Auth(format!(
            "{} claims to be of type {}",
            principal.name, link.peer_type
        )));
    }
    link.send(Control::AuthDone { global_id: principal.global_id(), mode: mode.code(), payload });
    link.principal = Some(Arc::new(principal));
    Ok(Some(Outcome { mode, proof: Some(proof) }))
}

fn refuse(method: u32, errno: i32, link: &mut Link, local: &Local) {
    let (methods, modes) = (methods(link, local), modes(link, local, CEPHX));
    link.send(Control::AuthBadMethod { method, result: -errno, methods, modes });
}

fn methods(link: &Link, local: &Local) -> Vec<u32> {
    let Methods { cephx, none } = local.settings.auth.methods(link.peer_type);
    [cephx.then_some(CEPHX), none.then_some(NONE)].into_iter().flatten().collect()
}

fn modes(link: &Link, local: &Local, method: u32) -> Vec<u32> {
    let can_seal = method == CEPHX && link.writer.revision == Revision::V21;
    let wanted = local.settings.auth.modes(local.name.kind(), link.peer_type);
    wanted.iter().filter(|mode| can_seal || **mode == Mode::Crc).map(|mode| mode.code()).collect()
}

fn explain(tried: u32, result: i32, allowed: &[u32], us: EntityType) -> String {
    let (theirs, ours) = match us {
        EntityType::CLIENT => ("auth_service_required", "auth_client_required"),
        _ => ("auth_cluster_required", "auth_cluster_required"),
    };
    match (allowed.contains(&tried), tried) {
        (false, NONE) => {
            format!("the peer demands a key: pass --keyring, or set its {theirs} to none")
        }
        (false, _) => format!("the peer has no keys: give it a keyring, or set {ours} to none"),
        _ if result == -EOPNOTSUPP => {
            "the peer allows none of our modes: compare the ms_*_mode options".into()
        }
        _ => {
            "the peer refuses our key or ticket: check the name, the keyring and the clocks".into()
        }
    }
}

/// Auth "none" only states a name. Its first byte tells a monitor's exchange from a service's.
fn introduction(local: &Local, peer: EntityType) -> Bytes {
    Encoder::default()
        .put(if peer == EntityType::MON { 10u8 } else { 1 })
        .put(u32::from(local.name.kind().code()))
        .blob(local.name.id().to_string().as_bytes())
        .put(0u64) // No monitor has given us a global id.
        .finish()
}
