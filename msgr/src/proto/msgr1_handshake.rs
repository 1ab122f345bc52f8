//! The accepting side of msgr1's handshake. It serves only clients, whose sessions are lossy.
//!
//! ```text
//! client                                 server
//!   | <------------- banners ------------> |
//!   | -- connect (authorizer) -----------> |   or a refusal: features, version or authorizer
//!   | <---- CHALLENGE_AUTHORIZER --------- |   cephx only
//!   | -- connect (authorizer, answer) ---> |   cephx only
//!   | <--------------------------- READY - |   once a session has taken the link
//! ```

use std::sync::Arc;

use bytes::Bytes;

use super::auth_exchange::{AUTH_CEPHX, begin_verifying};
use super::{Link, LocalEntity};
use crate::auth::{AuthName, AuthorizerVerifier};
use crate::wire::codec::Decoder;
use crate::wire::control::{FLAG_LOSSY, Ident};
use crate::wire::msgr1::{self, Connect, ConnectReply, Msgr1Reader, Msgr1Writer, Reply, Signer};
use crate::{EntityAddr, EntityName, EntityType, Error, Mode};

/// This is `CEPH_OSDC_PROTOCOL`, the version of the protocol between a client and an OSD.
const PROTOCOL_VERSION: u32 = 24;

/// These are `SERVER_LUMINOUS` for the present `MOSDOp`, `MSG_AUTH` for signatures, and `CEPHX_V2`
/// for the challenge. Linux has had them all since 4.19.
const REQUIRED_FEATURES: u64 = 1 << 21 | 1 << 23 | 1 << 61;

pub(super) struct Msgr1Handshake {
    name: EntityName,
    /// This is known once the client's banner has arrived.
    peer_addr: Option<EntityAddr>,
    /// The request whose authorizer is awaited.
    connect: Option<Connect>,
    /// This is set once the challenge has been sent.
    verifier: Option<Box<AuthorizerVerifier>>,
    /// The reply that begins the session, and the session's signer.
    ready: Option<(Bytes, Option<Signer>)>,
}

impl Msgr1Handshake {
    /// Begins the handshake by writing our banner.
    pub(super) fn accept(link: &mut Link, local: &LocalEntity) -> Self {
        let addrs = link.addrs();
        link.output().copy(&msgr1::write_banner(local.msgr1_addr_on(addrs.local), addrs.remote));
        Self { name: local.name, peer_addr: None, connect: None, verifier: None, ready: None }
    }

    /// Returns the name that Ceph's `ProtocolV1` has for the current state.
    pub(super) fn state_name(&self) -> &'static str {
        if self.peer_addr.is_none() { "ACCEPTING" } else { "ACCEPTING_WAIT_CONNECT_MSG_AUTH" }
    }

    /// Reads and answers what has arrived. Returns the client's address and identity once it has
    /// authenticated.
    pub(super) fn advance(
        &mut self,
        link: &mut Link,
        local: &LocalEntity,
    ) -> Result<Option<(EntityAddr, Ident)>, Error> {
        let settings = &local.settings;
        Error::check_limit(
            "a handshake's size",
            link.bytes_fed(),
            settings.max_handshake_bytes,
            "ms_max_handshake_bytes",
        )?;
        loop {
            match (self.peer_addr, self.connect) {
                (None, _) => {
                    let Some(banner) = link.reader.unframed(msgr1::BANNER_LEN) else { break };
                    self.peer_addr = Some(msgr1::read_banner(&banner, link.addrs().remote.ip())?);
                }
                (Some(_), None) => {
                    let Some(bytes) = link.reader.unframed(msgr1::CONNECT_LEN) else { break };
                    self.connect = Some(Decoder::new(&bytes).get()?);
                }
                (Some(peer_addr), Some(connect)) => {
                    let len = connect.authorizer_len;
                    Error::check_limit(
                        "an authorizer's size",
                        len.into(),
                        settings.max_control_bytes,
                        "ms_max_control_frame_size",
                    )?;
                    let Some(authorizer) = link.reader.unframed(len as usize) else { break };
                    self.connect = None;
                    if let Some(gid) = self.handle_connect(&connect, &authorizer, link, local)? {
                        let (global_seq, supported) = (connect.global_seq.into(), connect.features);
                        let ident = Ident {
                            gid,
                            global_seq,
                            supported,
                            required: 0,
                            flags: FLAG_LOSSY,
                            cookie: 0,
                        };
                        return Ok(Some((peer_addr, ident)));
                    }
                }
            }
        }
        Ok(None)
    }

    /// Writes `READY`, and sets the link up for messages.
    pub(super) fn open_session(&mut self, link: &mut Link) {
        let Some((reply, signer)) = self.ready.take() else { return };
        link.output().copy(&reply);
        link.reader.msgr1 = Some(Box::new(Msgr1Reader::new(signer.clone())));
        link.writer.msgr1 = Some(Box::new(Msgr1Writer { source: self.name, signer }));
    }

    /// Answers a request, unless that is accepted. Returns the client's number if it is.
    fn handle_connect(
        &mut self,
        connect: &Connect,
        authorizer: &Bytes,
        link: &mut Link,
        local: &LocalEntity,
    ) -> Result<Option<i64>, Error> {
        let missing = REQUIRED_FEATURES & !connect.features;
        let (tag, outcome) = if connect.entity_type != u32::from(EntityType::CLIENT.code())
            || connect.protocol_version != PROTOCOL_VERSION
        {
            let why = "only an OSD's clients may use msgr1: turn on the peer's ms_bind_msgr2";
            (Reply::BadProtocolVersion, Err(Error::Incompatible(why.into())))
        } else if missing != 0 {
            let why = format!("the client lacks Ceph features {missing:#x}: upgrade it");
            (Reply::MissingFeatures, Err(Error::Incompatible(why)))
        } else if connect.connect_seq != 0 {
            // The client wants to resume a session, and a lossy one ends with its link.
            (Reply::ResetSession, Ok(None))
        } else {
            match self.authenticate(connect, authorizer, link, local) {
                Err(error) => (Reply::BadAuthorizer, Err(error)),
                accepted => return accepted,
            }
        };
        link.output().copy(&reply(local, tag, &[]));
        outcome
    }

    fn authenticate(
        &mut self,
        connect: &Connect,
        authorizer: &Bytes,
        link: &mut Link,
        local: &LocalEntity,
    ) -> Result<Option<i64>, Error> {
        let auth = &local.settings.auth;
        link.peer_type = EntityType::CLIENT;
        if !auth.service_modes.contains(&Mode::Crc) {
            return Err(Error::auth(
                "ms_service_mode allows only secure, and msgr1 cannot encrypt: map or mount with ms_mode=secure",
            ));
        }
        let methods = auth.methods(link.peer_type);
        if connect.auth_method != AUTH_CEPHX && methods.none {
            self.ready = Some((reply(local, Reply::Ready, &[]), None));
            let stated = Decoder::new(authorizer).get::<((u8, AuthName), i64)>();
            return Ok(Some(stated.map_or(-1, |(_, global_id)| global_id)));
        }
        if connect.auth_method != AUTH_CEPHX || !methods.cephx {
            return Err(Error::auth("auth_service_required does not allow its method"));
        }
        let Some(verifier) = &self.verifier else {
            let (verifier, challenge) = begin_verifying(authorizer, link, local)?;
            self.verifier = Some(Box::new(verifier));
            link.output().copy(&reply(local, Reply::ChallengeAuthorizer, &challenge));
            return Ok(None);
        };
        let (payload, principal, meta) = verifier.verify(Mode::Crc, authorizer)?;
        let gid = principal.global_id() as i64;
        (link.principal, link.error_if_unanswered) = (Some(Arc::new(principal)), None);
        self.ready =
            Some((reply(local, Reply::Ready, &payload), Some(meta.session_key.msgr1_signer()?)));
        Ok(Some(gid))
    }
}

fn reply(local: &LocalEntity, tag: Reply, auth_payload: &[u8]) -> Bytes {
    // Only a request whose `connect_seq` is 0 is accepted, and `READY` must have the next one.
    let connect_seq = u32::from(matches!(tag, Reply::Ready));
    ConnectReply {
        tag,
        features: local.settings.features,
        connect_seq,
        protocol_version: PROTOCOL_VERSION,
        auth_payload,
    }
    .to_bytes()
}
