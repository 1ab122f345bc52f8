//! A fuzz target's peer, which has the key and encrypts whatever it likes.

use std::sync::Arc;

use bytes::Bytes;

use super::key::Usage;
use super::{Credentials, Verifier};
use crate::wire::codec::Encoder;
use crate::{EntityType, Error, Mode};

/// Passes `outer` unchanged, and `inner` properly encrypted, to every step of cephx.
pub fn exchange(credentials: &Arc<Credentials>, outer: &Bytes, inner: &[u8]) -> Result<(), Error> {
    let seal = |usage| credentials.key.seal(usage, |out| _ = out.raw(inner));
    let mut blob = credentials.own_ticket(std::time::SystemTime::now())?.blob;
    blob.sealed = seal(Usage::TicketInfo)?;
    let start = |request: u16| Encoder::default().put(request).put(0u32).finish();
    let words = [
        outer.clone(),
        Encoder::default().put(1u8).put(0u64).put(4u32).put(blob).raw(outer).finish(),
        Encoder::default().raw(&start(0x400)).put(seal(Usage::RotatingKeys)?).finish(),
        Encoder::default()
            .raw(&start(0x100))
            .put((1u8, 1u32))
            .put((0x20u32, 1u8))
            .put(seal(Usage::SessionKey)?)
            .raw(outer)
            .finish(),
    ];
    for word in &words {
        let _ = Verifier::challenge(credentials, EntityType::OSD, word)
            .and_then(|(verifier, _)| verifier.finish(Mode::Secure, word));
        let _ = credentials.take_service_keys(word);
        for peer in [EntityType::MON, EntityType::OSD] {
            let (mut prover, _) = credentials.prove_to(peer)?;
            let _ = (prover.answer(word), prover.finish(1, word));
        }
    }
    Ok(())
}
