//! The authentication frames of the handshake, which agree on a method and a connection mode.
//!
//! ```text
//! connecting side                       accepting side
//!   | -- AUTH_REQUEST (method, modes) -----> |   or AUTH_BAD_METHOD, if it allows none of them
//!   | <------- AUTH_REPLY_MORE (challenge) - |   cephx only
//!   | -- AUTH_REQUEST_MORE (answer) -------> |   cephx only
//!   | <------------------ AUTH_DONE (mode) - |
//! ```

use std::sync::Arc;

use bytes::Bytes;

use super::{Link, LocalEntity};
use crate::auth::{AuthClient, AuthConnectionMeta, AuthMethods, AuthorizerVerifier, auth_client};
use crate::wire::codec::Encoder;
use crate::wire::control::ControlFrame;
use crate::wire::frame::Revision;
use crate::{EntityType, Error, Mode};

const AUTH_NONE: u32 = 1;
pub(super) const AUTH_CEPHX: u32 = 2;
const AUTH_MODE_AUTHORIZER: u8 = 1;
const AUTH_MODE_MON: u8 = 10;
const EACCES: i32 = 13;
const EOPNOTSUPP: i32 = 95;

/// The state of one side of the exchange.
pub(super) enum AuthExchange {
    /// The connecting side has sent `AUTH_REQUEST`. Without a client, the method is "none".
    Connecting(Option<Box<dyn AuthClient>>),
    /// The accepting side waits for `AUTH_REQUEST`.
    Accepting,
    /// The accepting side has chosen a mode and sent its challenge.
    AcceptingMore(Box<AuthorizerVerifier>, Mode),
}

/// The result of an exchange that has reached `AUTH_DONE`.
pub(super) struct Authenticated {
    pub mode: Mode,
    /// The method "none" gives no keys.
    pub meta: Option<AuthConnectionMeta>,
}

impl AuthExchange {
    /// Begins the connecting side's exchange, by sending `AUTH_REQUEST`.
    pub(super) fn connect(link: &mut Link, local: &LocalEntity) -> Result<Self, Error> {
        let (client, method, payload) = match &local.settings.auth.connect_with {
            Some(credentials) => {
                let (client, payload) = auth_client(credentials, link.peer_type)?;
                (Some(client), AUTH_CEPHX, payload)
            }
            None => (None, AUTH_NONE, auth_none_payload(local, link.peer_type)),
        };
        let modes = allowed_modes(link, local, method);
        if modes.is_empty() {
            return Err(Error::auth("secure mode needs a keyring, and a peer with msgr2.1"));
        }
        link.send(ControlFrame::AuthRequest { method, modes, payload });
        Ok(Self::Connecting(client))
    }

    /// Answers a frame of the peer's. Returns the result once the exchange is over.
    pub(super) fn handle_frame(
        &mut self,
        frame: ControlFrame,
        link: &mut Link,
        local: &LocalEntity,
    ) -> Result<Option<Authenticated>, Error> {
        match (&mut *self, frame) {
            (Self::Connecting(Some(client)), ControlFrame::AuthReplyMore { payload }) => {
                let payload = client.handle_challenge(&payload)?;
                link.send(ControlFrame::AuthRequestMore { payload });
                Ok(None)
            }
            (Self::Connecting(client), ControlFrame::AuthDone { global_id, mode, payload }) => {
                let method = if client.is_some() { AUTH_CEPHX } else { AUTH_NONE };
                let was_offered = allowed_modes(link, local, method).contains(&mode);
                let Some(mode) = Mode::from_code(mode).filter(|_| was_offered) else {
                    return Err(Error::protocol("the peer chose a mode that we did not offer"));
                };
                let meta = client.as_mut().map(|it| it.handle_auth_done(global_id, &payload));
                Ok(Some(Authenticated { mode, meta: meta.transpose()? }))
            }
            (Self::Connecting(_), ControlFrame::AuthBadMethod { method, result, methods, .. }) => {
                Err(explain_bad_method(method, result, &methods, local.name.kind()))
            }
            (Self::Accepting, ControlFrame::AuthRequest { method, modes, payload }) => {
                self.handle_auth_request(method, &modes, &payload, link, local)
            }
            (Self::AcceptingMore(verifier, mode), ControlFrame::AuthRequestMore { payload }) => {
                let verified = verify_answer(verifier, *mode, &payload, link);
                verified.map(Some).inspect_err(|_| send_bad_method(AUTH_CEPHX, EACCES, link, local))
            }
            (_, frame) => Err(frame.unexpected()),
        }
    }

    fn handle_auth_request(
        &mut self,
        method: u32,
        preferred_modes: &[u32],
        payload: &Bytes,
        link: &mut Link,
        local: &LocalEntity,
    ) -> Result<Option<Authenticated>, Error> {
        let allowed = allowed_modes(link, local, method);
        let mode = preferred_modes.iter().copied().find(|mode| allowed.contains(mode));
        let mode = mode.filter(|_| allowed_methods(link, local).contains(&method));
        let Some(mode) = mode.and_then(Mode::from_code) else {
            // A Ceph client tries its next method on the same link, so this is not an error.
            send_bad_method(method, EOPNOTSUPP, link, local);
            return Ok(None);
        };
        if method == AUTH_NONE {
            let payload = Bytes::new();
            link.send(ControlFrame::AuthDone { global_id: 0, mode: mode.code(), payload });
            return Ok(Some(Authenticated { mode, meta: None }));
        }
        let (verifier, payload) = begin_verifying(payload, link, local)
            .inspect_err(|_| send_bad_method(AUTH_CEPHX, EACCES, link, local))?;
        link.send(ControlFrame::AuthReplyMore { payload });
        *self = Self::AcceptingMore(Box::new(verifier), mode);
        Ok(None)
    }
}

/// Checks a peer's first authorizer, and returns the challenge to send.
pub(super) fn begin_verifying(
    authorizer: &Bytes,
    link: &mut Link,
    local: &LocalEntity,
) -> Result<(AuthorizerVerifier, Bytes), Error> {
    let credentials = local.settings.auth.accept_with.as_ref();
    let credentials = credentials.ok_or_else(|| Error::auth("we have no key"))?;
    let (verifier, payload) =
        AuthorizerVerifier::challenge(credentials, local.name.kind(), authorizer)?;
    link.error_if_unanswered = Some(verifier.error_if_unanswered());
    Ok((verifier, payload))
}

/// Verifies the answer to our challenge, and sends `AUTH_DONE`.
fn verify_answer(
    verifier: &AuthorizerVerifier,
    mode: Mode,
    authorizer: &Bytes,
    link: &mut Link,
) -> Result<Authenticated, Error> {
    let (payload, principal, meta) = verifier.verify(mode, authorizer)?;
    link.error_if_unanswered = None;
    // The peer's type selects the policy, so a client must not pass for a daemon.
    if ![EntityType::CLIENT, principal.name.kind].contains(&link.peer_type) {
        let (name, claimed) = (&principal.name, link.peer_type);
        return Err(Error::auth(format!("{name} claims to be of type {claimed}")));
    }
    let global_id = principal.global_id();
    link.send(ControlFrame::AuthDone { global_id, mode: mode.code(), payload });
    link.principal = Some(Arc::new(principal));
    Ok(Authenticated { mode, meta: Some(meta) })
}

fn send_bad_method(method: u32, errno: i32, link: &mut Link, local: &LocalEntity) {
    let (methods, modes) = (allowed_methods(link, local), allowed_modes(link, local, AUTH_CEPHX));
    link.send(ControlFrame::AuthBadMethod { method, result: -errno, methods, modes });
}

fn allowed_methods(link: &Link, local: &LocalEntity) -> Vec<u32> {
    let AuthMethods { cephx, none } = local.settings.auth.methods(link.peer_type);
    [cephx.then_some(AUTH_CEPHX), none.then_some(AUTH_NONE)].into_iter().flatten().collect()
}

/// Returns the modes that this side allows with `method`, best first. Secure mode needs the secret
/// that cephx gives, and the frame layout of msgr2.1.
fn allowed_modes(link: &Link, local: &LocalEntity, method: u32) -> Vec<u32> {
    let can_encrypt = method == AUTH_CEPHX && link.writer.revision == Revision::V21;
    let configured = local.settings.auth.modes(local.name.kind(), link.peer_type);
    let allowed = configured.iter().filter(|mode| can_encrypt || **mode == Mode::Crc);
    allowed.map(|mode| mode.code()).collect()
}

/// Turns `AUTH_BAD_METHOD` into an error that names the option to change.
fn explain_bad_method(tried: u32, result: i32, allowed: &[u32], our_type: EntityType) -> Error {
    let (their_option, our_option) = match our_type {
        EntityType::CLIENT => ("auth_service_required", "auth_client_required"),
        _ => ("auth_cluster_required", "auth_cluster_required"),
    };
    Error::Auth(match (allowed.contains(&tried), tried) {
        (false, AUTH_NONE) => {
            format!("the peer demands a key: pass --keyring, or set its {their_option} to none")
        }
        (false, _) => {
            format!("the peer has no keys: give it a keyring, or set {our_option} to none")
        }
        _ if result == -EOPNOTSUPP => {
            "the peer allows none of our modes: compare the ms_*_mode options".into()
        }
        _ => {
            "the peer refuses our key or ticket: check the name, the keyring and the clocks".into()
        }
    })
}

/// Returns the payload of `AUTH_REQUEST` for the method "none", which only states a name.
fn auth_none_payload(local: &LocalEntity, peer: EntityType) -> Bytes {
    Encoder::default()
        .put(if peer == EntityType::MON { AUTH_MODE_MON } else { AUTH_MODE_AUTHORIZER })
        .put(u32::from(local.name.kind().code()))
        .blob(local.name.id().to_string().as_bytes())
        .put(0u64) // No monitor has given us a global id.
        .finish()
}
