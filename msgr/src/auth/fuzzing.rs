//! A fuzz target's peer, which has the key and encrypts whatever it likes.

use std::sync::Arc;

use bytes::Bytes;

use super::key::Usage;
use super::{AuthorizerVerifier, Credentials, auth_client};
use crate::wire::codec::Encoder;
use crate::{EntityType, Error, Mode};

/// Passes `outer` unchanged, and `inner` properly encrypted, to every step of cephx.
pub fn exchange(credentials: &Arc<Credentials>, outer: &Bytes, inner: &[u8]) -> Result<(), Error> {
    let encrypt = |usage| credentials.key().encrypt(usage, |out| _ = out.raw(inner));
    let mut blob = credentials.own_ticket(std::time::SystemTime::now())?.blob;
    blob.ciphertext = encrypt(Usage::TicketInfo)?;
    let start = |request: u16| Encoder::default().put(request).put(0u32).finish();
    let payloads = [
        outer.clone(),
        Encoder::default().put(1u8).put(0u64).put(4u32).put(blob).raw(outer).finish(),
        Encoder::default().raw(&start(0x400)).put(encrypt(Usage::RotatingKeys)?).finish(),
        Encoder::default()
            .raw(&start(0x100))
            .put((1u8, 1u32))
            .put((0x20u32, 1u8))
            .put(encrypt(Usage::SessionKey)?)
            .raw(outer)
            .finish(),
    ];
    for payload in &payloads {
        let _ = AuthorizerVerifier::challenge(credentials, EntityType::OSD, payload)
            .and_then(|(verifier, _)| verifier.verify(Mode::Secure, payload));
        let _ = credentials.take_service_keys(payload);
        for peer in [EntityType::MON, EntityType::OSD] {
            let (mut client, _) = auth_client(credentials, peer)?;
            let _ = (client.handle_challenge(payload), client.handle_auth_done(1, payload));
        }
    }
    Ok(())
}
