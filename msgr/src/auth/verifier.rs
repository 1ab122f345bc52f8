//! The service's side of an authorizer. Its challenge makes a recorded authorizer useless.
//!
//! AES ciphertext can be changed without its key, and whether the result still decodes reveals
//! something of the secrets in it. So every ticket whose first block is right gets a challenge, and
//! a damaged one gets it under a random key. Only a peer with the session key sees a difference.

use std::time::SystemTime;

use bytes::Bytes;
use zeroize::Zeroizing;

use super::authorizer::VERSION;
use super::credentials::DecryptedTicket;
use super::key::{Usage, random};
use super::ticket::{ServiceTicketInfo, TicketBlob};
use super::{AuthConnectionMeta, Credentials, Key, Principal};
use crate::wire::codec::{Decoder, Encoder};
use crate::{EntityType, Error, Mode};

/// A challenge that has been sent, and awaits its answer.
pub(crate) struct AuthorizerVerifier {
    /// This comes from the first authorizer, and is `None` if that was damaged. The ticket in the
    /// second authorizer is ignored.
    info: Option<ServiceTicketInfo>,
    challenge: u64,
    /// When the ticket was shown, by the clock that it expires by.
    shown_at: SystemTime,
}

/// An authorizer, as far as it can be read without a key.
struct ReceivedAuthorizer {
    version: u8,
    global_id: u64,
    service: u32,
    ticket: TicketBlob,
    ciphertext: Bytes,
}

impl ReceivedAuthorizer {
    fn read(authorizer: &Bytes) -> Result<Self, Error> {
        let ((version, global_id), (service, (ticket, ciphertext))) =
            Decoder::new(authorizer).get()?;
        Ok(Self { version, global_id, service, ticket, ciphertext })
    }

    /// Returns the peer's nonce, and its answer to a challenge if it gives one.
    fn decrypt(&self, session_key: &Key) -> Option<(u64, Option<u64>)> {
        let plain = session_key.decrypt(Usage::Authorize, &self.ciphertext)?;
        let ((_version, nonce), (answers, answer)): ((u8, u64), (bool, u64)) =
            Decoder::new(&plain).get().ok()?;
        Some((nonce, answers.then_some(answer)))
    }
}

impl AuthorizerVerifier {
    /// Takes the authorizer in `AUTH_REQUEST`. Returns the challenge for `AUTH_REPLY_MORE`.
    pub(crate) fn challenge(
        credentials: &Credentials,
        service: EntityType,
        authorizer: &Bytes,
    ) -> Result<(Self, Bytes), Error> {
        let received = ReceivedAuthorizer::read(authorizer)?;
        if (received.version, received.service) != (VERSION, service.code().into()) {
            return Err(Error::auth(format!(
                "it shows no ticket for {service}: check its address"
            )));
        }
        let DecryptedTicket { info, decoy_key } =
            credentials.decrypt_ticket(&received.ticket, service)?;
        let decrypts =
            received.decrypt(info.as_ref().map_or(&decoy_key, |it| &it.session_key)).is_some();
        let info = info.filter(|it| decrypts && it.principal.global_id == received.global_id);
        let key = info.as_ref().map_or(&decoy_key, |it| &it.session_key);
        let challenge = u64::from_le_bytes(random()?);
        let ciphertext = key.encrypt(Usage::Challenge, |out| _ = out.put(1u8).put(challenge))?;
        Ok((Self { info, challenge, shown_at: credentials.now() }, ciphertext))
    }

    /// Returns the error to report if no answer comes. A valid ticket counts as an authentication
    /// failure too, because a peer may be able to read our counters.
    pub(crate) fn error_if_unanswered(&self) -> Error {
        if self.info.is_none() { damaged() } else { Error::auth("it did not answer our challenge") }
    }

    /// Takes the authorizer in `AUTH_REQUEST_MORE`. Returns the payload of `AUTH_DONE`, the peer's
    /// identity, and the keys.
    pub(crate) fn verify(
        &self,
        mode: Mode,
        authorizer: &Bytes,
    ) -> Result<(Bytes, Principal, AuthConnectionMeta), Error> {
        let received = ReceivedAuthorizer::read(authorizer)?;
        let ServiceTicketInfo { principal, expires, session_key, .. } =
            self.info.as_ref().ok_or_else(damaged)?;
        let (name, expected) = (&principal.name, Some(self.challenge.wrapping_add(1)));
        let Some((nonce, _)) =
            received.decrypt(session_key).filter(|(_, answer)| *answer == expected)
        else {
            return Err(Error::auth(format!(
                "an authorizer of {name} is replayed: it does not answer our challenge"
            )));
        };
        if *expires < self.shown_at {
            return Err(Error::auth(format!("the ticket of {name} has expired: check the clocks")));
        }
        let secret = if mode == Mode::Secure { random::<64>()?.to_vec() } else { Vec::new() };
        let secret = Zeroizing::new(secret);
        let reply = session_key.encrypt(Usage::AuthorizeReply, |out| {
            _ = out.put(2u8).put(nonce.wrapping_add(1)).blob(&secret)
        })?;
        let meta = AuthConnectionMeta {
            session_key: session_key.clone(),
            connection_secret: secret,
            store_tickets: None,
        };
        Ok((Encoder::default().put(reply).finish(), principal.clone(), meta))
    }
}

/// The error quotes nothing of the ticket, because a changed ticket's fields may hold a key.
fn damaged() -> Error {
    Error::auth("its ticket has been changed, or is shown without its key")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;
    use crate::auth::authorizer::Authorizer;
    use crate::auth::{AuthClient, Keyring, auth_client};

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
        (mut client, first): (Box<dyn AuthClient>, Bytes),
    ) -> Result<Principal, Error> {
        let (verifier, challenge) = AuthorizerVerifier::challenge(service, OSD, &first)?;
        let second = client.handle_challenge(&challenge)?;
        let (auth_done_payload, principal, meta) = verifier.verify(Mode::Secure, &second)?;
        assert!(
            meta.connection_secret.len() == 64
                && meta.connection_secret
                    == client.handle_auth_done(0, &auth_done_payload)?.connection_secret
        );
        Ok(principal)
    }

    #[test]
    fn both_key_types_agree_on_a_secret_and_a_recording_is_refused() {
        for ours in [credentials(&[1; 16]), credentials(&[1; 32])] {
            let principal = exchange(&ours, auth_client(&ours, OSD).unwrap()).unwrap();
            assert_eq!((&*principal.name(), principal.capabilities()), ("client.admin", "allow r"));

            let (mut client, first) = auth_client(&ours, OSD).unwrap();
            let challenge = || AuthorizerVerifier::challenge(&ours, OSD, &first).unwrap();
            let recorded = client.handle_challenge(&challenge().1).unwrap();
            let refusal = challenge().0.verify(Mode::Crc, &recorded).err().unwrap();
            assert!(refusal.to_string().contains("replayed"));
        }
    }

    #[test]
    fn a_wrong_key_and_an_expired_ticket_are_refused() {
        let ours = credentials(&[1; 16]);
        let refusal = |exchanged: Result<_, Error>| exchanged.unwrap_err().to_string();
        let wrong = auth_client(&credentials(&[2; 16]), OSD).unwrap();
        assert!(refusal(exchange(&ours, wrong)).contains("is not the one in our keyring"));
        let old = ours.own_ticket(SystemTime::now() - Duration::from_secs(1)).unwrap();
        let old = Authorizer::begin(old, 0, OSD).unwrap();
        assert!(refusal(exchange(&ours, old)).contains("expired"));
    }

    #[test]
    fn a_change_past_the_first_block_of_a_ticket_gets_a_challenge_like_any_other() {
        let ours = credentials(&[1; 16]);
        let valid = ours.own_ticket(SystemTime::now() + Duration::from_secs(60)).unwrap();
        for bit in 16 * 8..valid.blob.ciphertext.len() * 8 {
            let (mut ticket, mut ciphertext) = (valid.clone(), valid.blob.ciphertext.to_vec());
            ciphertext[bit / 8] ^= 1 << (bit % 8);
            ticket.blob.ciphertext = ciphertext.into();
            let (_, first) = Authorizer::begin(ticket, 0, OSD).unwrap();
            assert_eq!(
                AuthorizerVerifier::challenge(&ours, OSD, &first).unwrap().1.len(),
                32,
                "bit {bit}"
            );
        }
    }

    /// The first block's plaintext is known, so its copies decrypt to bytes that anyone can
    /// compute.
    #[test]
    fn a_recorded_aes_ticket_with_known_blocks_for_its_key_is_refused() {
        let ours = credentials(&[1; 16]);
        for _ in 0..20 {
            let mut blob = ours.own_ticket(SystemTime::now()).unwrap().blob;
            let ciphertext = blob.ciphertext.clone();
            for (kept, copies) in
                (1..=ciphertext.len() / 16).flat_map(|n| [(n, 1), (n, 2), (n, 4200)])
            {
                blob.ciphertext =
                    [&ciphertext[..16 * kept], &ciphertext[..16].repeat(copies)].concat().into();
                assert!(
                    ours.decrypt_ticket(&blob, OSD).unwrap().info.is_none(),
                    "{kept}, {copies}"
                );
            }
        }
    }

    /// The name's length decides which fields share the block that a change garbles.
    #[test]
    fn the_holder_of_an_aes_ticket_can_change_neither_its_expiry_nor_its_caps() {
        let (service, now) =
            (credentials(&[1; 16]), SystemTime::UNIX_EPOCH + Duration::new(1 << 30, 5));
        service.defer_to_monitors();
        service.issued.lock().service_keys.insert(1, service.key());
        for len in 1..=32 {
            let name = format!("client.{}", "a".repeat(len)).parse().unwrap();
            let principal = Principal { name, global_id: 7, caps: "allow r".into() };
            let info = ServiceTicketInfo {
                principal,
                created: now,
                expires: now,
                session_key: service.key(),
            };
            let ciphertext =
                service.key().encrypt(Usage::TicketInfo, |out| _ = out.put(&info)).unwrap();
            let decrypt = |ciphertext: Vec<u8>| {
                service
                    .decrypt_ticket(
                        &TicketBlob { secret_id: 1, ciphertext: ciphertext.into() },
                        OSD,
                    )
                    .unwrap()
                    .info
            };
            assert!(decrypt(ciphertext.to_vec()).is_some());
            for bit in 16 * 8..ciphertext.len() * 8 {
                let mut changed = ciphertext.to_vec();
                changed[bit / 8] ^= 1 << (bit % 8);
                let gains =
                    |it: ServiceTicketInfo| it.principal.caps != "allow r" || it.expires != now;
                assert!(!decrypt(changed).is_some_and(gains), "a name of {len}, bit {bit}");
            }
        }
    }
}
