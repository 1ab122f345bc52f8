//! The service's side of an authorizer. Its challenge makes a recorded authorizer useless.
//!
//! AES ciphertext can be changed without its key, and whether the result still decodes reveals
//! something of the secrets in it. So every ticket whose first block is right gets a challenge, and
//! a damaged one gets it under a random key. Only a peer with the session key sees a difference.

use std::time::SystemTime;

use bytes::Bytes;
use zeroize::Zeroizing;

use super::authorizer::VERSION;
use super::credentials::Opened;
use super::key::Usage;
use super::ticket::{Blob, Grant};
use super::{Credentials, Key, Principal, Proof, random, refused};
use crate::wire::codec::{Decoder, Encoder};
use crate::{EntityType, Error, Mode};

/// A challenge that has been sent, and awaits its answer.
pub(crate) struct Verifier {
    /// This comes from the first authorizer, and is `None` if that was damaged. The ticket in the
    /// second authorizer is ignored.
    grant: Option<Grant>,
    challenge: u64,
}

/// An authorizer, as far as it can be read without a key.
struct Shown {
    version: u8,
    global_id: u64,
    service: u32,
    ticket: Blob,
    sealed: Bytes,
}

impl Shown {
    fn read(authorizer: &Bytes) -> Result<Self, Error> {
        let ((version, global_id), (service, (ticket, sealed))) = Decoder::new(authorizer).get()?;
        Ok(Self { version, global_id, service, ticket, sealed })
    }

    /// Returns the peer's nonce, and its answer to a challenge if it gives one.
    fn open(&self, session_key: &Key) -> Option<(u64, Option<u64>)> {
        let plain = session_key.open(Usage::Authorize, &self.sealed)?;
        let ((_version, nonce), (answers, answer)): ((u8, u64), (bool, u64)) =
            Decoder::new(&plain).get().ok()?;
        Some((nonce, answers.then_some(answer)))
    }
}

impl Verifier {
    /// Takes the authorizer in `AUTH_REQUEST`. Returns the challenge for `AUTH_REPLY_MORE`.
    pub fn challenge(
        credentials: &Credentials,
        service: EntityType,
        authorizer: &Bytes,
    ) -> Result<(Self, Bytes), Error> {
        let shown = Shown::read(authorizer)?;
        if (shown.version, shown.service) != (VERSION, service.code().into()) {
            return Err(refused(format!("it shows no ticket for {service}: check its address")));
        }
        let Opened { grant, stand_in } = credentials.open_ticket(&shown.ticket, service)?;
        let opens = shown.open(grant.as_ref().map_or(&stand_in, |it| &it.session_key)).is_some();
        let grant = grant.filter(|it| opens && it.principal.global_id == shown.global_id);
        let key = grant.as_ref().map_or(&stand_in, |it| &it.session_key);
        let challenge = u64::from_le_bytes(random()?);
        let sealed = key.seal(Usage::Challenge, |out| _ = out.put(1u8).put(challenge))?;
        Ok((Self { grant, challenge }, sealed))
    }

    /// Returns the error to report if no answer comes. A sound ticket counts as an authentication
    /// failure too, because a peer may be able to read our counters.
    pub fn refusal(&self) -> Error {
        if self.grant.is_none() { damaged() } else { refused("it did not answer our challenge") }
    }

    /// Takes the authorizer in `AUTH_REQUEST_MORE`. Returns the payload of `AUTH_DONE`, the peer's
    /// identity, and the keys.
    pub fn finish(
        &self,
        mode: Mode,
        authorizer: &Bytes,
    ) -> Result<(Bytes, Principal, Proof), Error> {
        let shown = Shown::read(authorizer)?;
        let Grant { principal, expires, session_key, .. } =
            self.grant.as_ref().ok_or_else(damaged)?;
        let (name, expected) = (&principal.name, Some(self.challenge.wrapping_add(1)));
        let Some((nonce, _)) = shown.open(session_key).filter(|(_, answer)| *answer == expected)
        else {
            return Err(refused(format!(
                "an authorizer of {name} is replayed: it does not answer our challenge"
            )));
        };
        if *expires < SystemTime::now() {
            return Err(refused(format!("the ticket of {name} has expired: check the clocks")));
        }
        let secret = if mode == Mode::Secure { random::<64>()?.to_vec() } else { Vec::new() };
        let secret = Zeroizing::new(secret);
        let reply = session_key.seal(Usage::AuthorizeReply, |out| {
            _ = out.put(2u8).put(nonce.wrapping_add(1)).blob(&secret)
        })?;
        let proof = Proof { session_key: session_key.clone(), secret, commit: None };
        Ok((Encoder::default().put(reply).finish(), principal.clone(), proof))
    }
}

/// The error quotes nothing of the ticket, because a changed ticket's fields may hold a key.
fn damaged() -> Error {
    refused("its ticket has been changed, or is shown without its key")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;
    use crate::auth::authorizer::Authorizer;
    use crate::auth::{Keyring, Prover};

    const OSD: EntityType = EntityType::OSD;

    /// Makes an aes key, or an aes256k key if `secret` has 32 bytes.
    fn credentials(secret: &[u8]) -> Arc<Credentials> {
        let encoded = Encoder::default()
            .put(secret.len() as u16 / 16)
            .put(0u64)
            .put(secret.len() as u16)
            .raw(secret)
            .finish();
        let (name, mut keyring) = ("client.admin".parse().unwrap(), Keyring::default());
        keyring.set_key(&name, Key::from_base64(&BASE64_STANDARD.encode(encoded)).unwrap());
        keyring.set_caps(&name, "osd", "allow r");
        Credentials::new(name, keyring).unwrap()
    }

    fn exchange(
        service: &Credentials,
        (mut prover, first): (Box<dyn Prover>, Bytes),
    ) -> Result<Principal, Error> {
        let (verifier, challenge) = Verifier::challenge(service, OSD, &first)?;
        let second = prover.answer(&challenge)?;
        let (last_word, principal, proof) = verifier.finish(Mode::Secure, &second)?;
        assert!(proof.secret.len() == 64 && proof.secret == prover.finish(0, &last_word)?.secret);
        Ok(principal)
    }

    #[test]
    fn both_key_types_agree_on_a_secret_and_a_recording_is_refused() {
        for ours in [credentials(&[1; 16]), credentials(&[1; 32])] {
            let principal = exchange(&ours, ours.prove_to(OSD).unwrap()).unwrap();
            assert_eq!((&*principal.name(), principal.capabilities()), ("client.admin", "allow r"));

            let (mut prover, first) = ours.prove_to(OSD).unwrap();
            let challenge = || Verifier::challenge(&ours, OSD, &first).unwrap();
            let recorded = prover.answer(&challenge().1).unwrap();
            let refusal = challenge().0.finish(Mode::Crc, &recorded).err().unwrap();
            assert!(refusal.to_string().contains("replayed"));
        }
    }

    #[test]
    fn a_wrong_key_and_an_expired_ticket_are_refused() {
        let ours = credentials(&[1; 16]);
        let refusal = |exchanged: Result<_, Error>| exchanged.unwrap_err().to_string();
        let wrong = credentials(&[2; 16]).prove_to(OSD).unwrap();
        assert!(refusal(exchange(&ours, wrong)).contains("is not the one in our keyring"));
        let old = ours.own_ticket(SystemTime::now() - Duration::from_secs(1)).unwrap();
        let old = Authorizer::begin(old, 0, OSD).unwrap();
        assert!(refusal(exchange(&ours, old)).contains("expired"));
    }

    #[test]
    fn a_change_past_the_first_block_of_a_ticket_gets_a_challenge_like_any_other() {
        let ours = credentials(&[1; 16]);
        let sound = ours.own_ticket(SystemTime::now() + Duration::from_secs(60)).unwrap();
        for bit in 16 * 8..sound.blob.sealed.len() * 8 {
            let (mut ticket, mut sealed) = (sound.clone(), sound.blob.sealed.to_vec());
            sealed[bit / 8] ^= 1 << (bit % 8);
            ticket.blob.sealed = sealed.into();
            let (_, first) = Authorizer::begin(ticket, 0, OSD).unwrap();
            assert_eq!(Verifier::challenge(&ours, OSD, &first).unwrap().1.len(), 32, "bit {bit}");
        }
    }

    /// The first block's plaintext is known, so its copies decrypt to bytes that anyone can
    /// compute.
    #[test]
    fn a_recorded_aes_ticket_with_known_blocks_for_its_key_is_refused() {
        let ours = credentials(&[1; 16]);
        for _ in 0..20 {
            let mut blob = ours.own_ticket(SystemTime::now()).unwrap().blob;
            let sealed = blob.sealed.clone();
            for (kept, copies) in (1..=sealed.len() / 16).flat_map(|n| [(n, 1), (n, 2), (n, 4200)])
            {
                blob.sealed = [&sealed[..16 * kept], &sealed[..16].repeat(copies)].concat().into();
                assert!(ours.open_ticket(&blob, OSD).unwrap().grant.is_none(), "{kept}, {copies}");
            }
        }
    }

    /// The name's length decides which fields share the block that a change garbles.
    #[test]
    fn the_holder_of_an_aes_ticket_can_change_neither_its_expiry_nor_its_caps() {
        let (service, now) =
            (credentials(&[1; 16]), SystemTime::UNIX_EPOCH + Duration::new(1 << 30, 5));
        service.defer_to_monitors();
        service.issued.lock().service_keys.insert(1, service.key.clone());
        for len in 1..=32 {
            let name = format!("client.{}", "a".repeat(len)).parse().unwrap();
            let principal = Principal { name, global_id: 7, caps: "allow r".into() };
            let grant =
                Grant { principal, created: now, expires: now, session_key: service.key.clone() };
            let sealed = service.key.seal(Usage::TicketInfo, |out| _ = out.put(&grant)).unwrap();
            let open = |sealed: Vec<u8>| {
                service
                    .open_ticket(&Blob { secret_id: 1, sealed: sealed.into() }, OSD)
                    .unwrap()
                    .grant
            };
            assert!(open(sealed.to_vec()).is_some());
            for bit in 16 * 8..sealed.len() * 8 {
                let mut changed = sealed.to_vec();
                changed[bit / 8] ^= 1 << (bit % 8);
                let gains = |it: Grant| it.principal.caps != "allow r" || it.expires != now;
                assert!(!open(changed).is_some_and(gains), "a name of {len}, bit {bit}");
            }
        }
    }
}
