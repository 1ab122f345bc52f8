//! Showing a ticket to a service. The service's challenge makes a recording of it useless.

use bytes::Bytes;
use zeroize::Zeroizing;

use super::key::Usage;
use super::ticket::{Blob, Ticket};
use super::{Credentials, Principal, Proof, Prover, random, refused};
use crate::wire::codec::{Decoder, Encoder};
use crate::{EntityType, Error, Mode};

const VERSION: u8 = 1;

pub(super) struct Authorizer {
    ticket: Ticket,
    global_id: u64,
    service: EntityType,
    nonce: u64,
}

impl Authorizer {
    pub fn begin(
        ticket: Ticket,
        global_id: u64,
        service: EntityType,
    ) -> Result<(Box<dyn Prover>, Bytes), Error> {
        let authorizer = Self { ticket, global_id, service, nonce: u64::from_le_bytes(random()?) };
        let first = authorizer.encode(None)?;
        Ok((Box::new(authorizer), first))
    }

    fn encode(&self, answer: Option<u64>) -> Result<Bytes, Error> {
        let sealed = self.ticket.session_key.seal(Usage::Authorize, |out| {
            out.put(2u8).put(self.nonce).put(answer.is_some()).put(answer.unwrap_or(0));
        })?;
        let mut out = Encoder::default();
        out.put(VERSION).put(self.global_id).put(u32::from(self.service.code()));
        Ok(out.put(&self.ticket.blob).put(sealed).finish())
    }

    fn open(&self, usage: Usage, sealed: &[u8]) -> Result<Bytes, Error> {
        self.ticket.session_key.open(usage, sealed).ok_or_else(impostor)
    }
}

fn impostor() -> Error {
    refused("the peer cannot show that it has opened our ticket")
}

impl Prover for Authorizer {
    fn answer(&mut self, challenge: &Bytes) -> Result<Bytes, Error> {
        let (_version, challenge): (u8, u64) =
            Decoder::new(&self.open(Usage::Challenge, challenge)?).get()?;
        self.encode(Some(challenge.wrapping_add(1)))
    }

    fn finish(&mut self, _: u64, last_word: &Bytes) -> Result<Proof, Error> {
        let plain = self.open(Usage::AuthorizeReply, Decoder::new(last_word).blob()?)?;
        let mut input = Decoder::new(&plain);
        let (version, nonce): (u8, u64) = input.get()?;
        if nonce != self.nonce.wrapping_add(1) {
            return Err(impostor());
        }
        let secret = Zeroizing::new(if version >= 2 { input.blob()?.to_vec() } else { Vec::new() });
        Ok(Proof { session_key: self.ticket.session_key.clone(), secret, commit: None })
    }
}

/// The service's side.
#[derive(Default)]
pub(crate) struct Verifier {
    challenge: Option<u64>,
}

impl Verifier {
    /// Gives the reply, and after the second round who the peer is.
    pub fn check(
        &mut self,
        credentials: &Credentials,
        (service, mode): (EntityType, Mode),
        authorizer: &Bytes,
    ) -> Result<(Bytes, Option<(Principal, Proof)>), Error> {
        let mut input = Decoder::new(authorizer);
        let ((version, global_id), (asked, blob)): ((u8, u64), (u32, Blob)) = input.get()?;
        if (version, asked) != (VERSION, service.code().into()) {
            return Err(refused(format!("it shows no ticket for {service}: check its address")));
        }
        let grant = credentials.open_ticket(&blob, service)?;
        let (key, name) = (grant.session_key, &grant.principal.name);
        let plain = key
            .open(Usage::Authorize, input.blob()?)
            .filter(|_| global_id == grant.principal.global_id);
        let plain = plain
            .ok_or_else(|| refused(format!("it shows the ticket of {name} without its key")))?;
        let ((_version, nonce), answer): ((u8, u64), (bool, u64)) = Decoder::new(&plain).get()?;

        let Some(challenge) = self.challenge else {
            let challenge = *self.challenge.insert(u64::from_le_bytes(random()?));
            return Ok((key.seal(Usage::Challenge, |out| _ = out.put(1u8).put(challenge))?, None));
        };
        if answer != (true, challenge.wrapping_add(1)) {
            return Err(refused(format!(
                "an authorizer of {name} is replayed: it does not answer our challenge"
            )));
        }
        let secret = Zeroizing::new(if mode == Mode::Secure {
            random::<64>()?.to_vec()
        } else {
            Vec::new()
        });
        let reply = key.seal(Usage::AuthorizeReply, |out| {
            _ = out.put(2u8).put(nonce.wrapping_add(1)).blob(&secret)
        })?;
        Ok((
            Encoder::default().put(reply).finish(),
            Some((grant.principal, Proof { session_key: key, secret, commit: None })),
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::{Duration, SystemTime};

    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;
    use crate::auth::{Key, Keyring};

    const SERVICE: (EntityType, Mode) = (EntityType::OSD, Mode::Secure);

    /// An AES key, or with 32 bytes an aes256k one.
    fn credentials(secret: &[u8]) -> Arc<Credentials> {
        let encoded = Encoder::default()
            .put(secret.len() as u16 / 16)
            .put(0u64)
            .put(secret.len() as u16)
            .raw(secret)
            .finish();
        let (name, mut keyring) = ("client.a".parse().unwrap(), Keyring::default());
        keyring.set_key(&name, Key::from_base64(&BASE64_STANDARD.encode(encoded)).unwrap());
        keyring.set_caps(&name, "osd", "allow r");
        Credentials::new(name, keyring).unwrap()
    }

    fn refusal(service: &Credentials, words: &[&Bytes]) -> String {
        let mut verifier = Verifier::default();
        words
            .iter()
            .find_map(|word| verifier.check(service, SERVICE, word).err())
            .unwrap()
            .to_string()
    }

    #[test]
    fn both_key_types_agree_on_a_secret_and_a_recording_is_refused() {
        for ours in [credentials(&[1; 16]), credentials(&[1; 32])] {
            let ((mut prover, first), mut verifier) =
                (ours.prove_to(EntityType::OSD).unwrap(), Verifier::default());
            let second = prover.answer(&verifier.check(&ours, SERVICE, &first).unwrap().0).unwrap();
            let (last_word, Some((principal, proof))) =
                verifier.check(&ours, SERVICE, &second).unwrap()
            else {
                panic!()
            };
            assert_eq!((&*principal.name(), principal.capabilities()), ("client.a", "allow r"));
            assert!(
                proof.secret.len() == 64
                    && proof.secret == prover.finish(0, &last_word).unwrap().secret
            );
            assert!(refusal(&ours, &[&first, &second]).contains("replayed"));
        }
    }

    #[test]
    fn a_wrong_key_and_an_expired_ticket_are_refused() {
        let ours = credentials(&[1; 16]);
        let wrong = credentials(&[2; 16]).prove_to(EntityType::OSD).unwrap().1;
        assert!(
            refusal(&ours, &[&wrong]).contains("key for client.a is not the one in our keyring")
        );
        let old = ours.own_ticket(SystemTime::now() - Duration::from_secs(1)).unwrap();
        assert!(
            refusal(&ours, &[&Authorizer::begin(old, 0, EntityType::OSD).unwrap().1])
                .contains("expired")
        );
    }
}
