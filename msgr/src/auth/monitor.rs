//! The exchanges with a monitor, which get our tickets and our service's rotating keys.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use zeroize::Zeroizing;

use super::credentials::AUTH_SERVICE;
use super::key::{Usage, random};
use super::ticket::Ticket;
use super::{AuthClient, AuthConnectionMeta, Credentials, Key};
use crate::wire::codec::{Decoder, Encoder};
use crate::{EntityType, Error};

const AUTH_MODE_MONITOR: u8 = 10;
const GET_AUTH_SESSION_KEY: u16 = 0x0100;
const GET_ROTATING_KEYS: u16 = 0x0400;

/// Proves our key to a monitor, and gets all tickets anew. Presenting the old ticket keeps our
/// global id.
pub(super) struct MonitorAuth(Arc<Credentials>);

impl MonitorAuth {
    /// Returns the client, and the payload of its `AUTH_REQUEST`.
    pub(super) fn begin(credentials: Arc<Credentials>) -> (Box<dyn AuthClient>, Bytes) {
        let mut issued = credentials.issued.lock();
        // The global id expires with its ticket, so after a long outage we must ask for a new one.
        let is_valid = |ticket: &Ticket| ticket.received.elapsed() < ticket.validity;
        issued.tickets.retain(|service, ticket| *service != AUTH_SERVICE || is_valid(ticket));
        let id = if issued.tickets.contains_key(&AUTH_SERVICE) { issued.global_id } else { 0 };
        let first =
            Encoder::default().put(AUTH_MODE_MONITOR).put(&credentials.name).put(id).finish();
        drop(issued);
        (Box::new(Self(credentials)), first)
    }
}

impl AuthClient for MonitorAuth {
    fn handle_challenge(&mut self, challenge: &Bytes) -> Result<Bytes, Error> {
        let ((_version, theirs), ours): ((u8, u64), _) =
            (Decoder::new(challenge).get()?, u64::from_le_bytes(random()?));
        let old = self.0.issued.lock().tickets.get(&AUTH_SERVICE).map(|it| it.blob.clone());
        let services = [EntityType::MON, EntityType::OSD, EntityType::MGR];
        let wanted = services.iter().fold(AUTH_SERVICE, |all, it| all | u32::from(it.code()));
        let mut answer = Encoder::default();
        answer
            .put(GET_AUTH_SESSION_KEY)
            .put(3u8)
            .put(ours)
            .put(self.0.key().answer_challenge(theirs, ours)?);
        Ok(answer.put(old.unwrap_or_default()).put(wanted).finish())
    }

    fn handle_auth_done(
        &mut self,
        global_id: u64,
        auth_done_payload: &Bytes,
    ) -> Result<AuthConnectionMeta, Error> {
        let mut input = reply_body(auth_done_payload, GET_AUTH_SESSION_KEY)?;
        let mut tickets = self.0.issued.lock().tickets.clone();
        let session_key =
            take_tickets(&mut input, &self.0.key(), &mut tickets)?.filter(|_| global_id != 0);
        let session_key =
            session_key.ok_or_else(|| Error::auth("the monitor gave no ticket or no id"))?;

        let (encrypted_secret, others): (Bytes, Bytes) = input.get()?;
        let mut secret = Zeroizing::default();
        if !encrypted_secret.is_empty() {
            let plain = decrypt(
                &session_key,
                Usage::ConnectionSecret,
                Decoder::new(&encrypted_secret).blob()?,
            )?;
            *secret = Decoder::new(&plain).blob()?.to_vec();
        }
        if !others.is_empty() {
            take_tickets(&mut Decoder::new(&others), &session_key, &mut tickets)?;
        }
        let credentials = self.0.clone();
        let store_tickets = move || {
            let mut issued = credentials.issued.lock();
            (issued.global_id, issued.tickets) = (global_id, tickets);
        };
        Ok(AuthConnectionMeta {
            session_key,
            connection_secret: secret,
            store_tickets: Some(Box::new(store_tickets)),
        })
    }
}

impl Credentials {
    /// Returns the payload of an `MAuth` that asks for our service's rotating keys.
    pub fn service_keys_request() -> Bytes {
        Encoder::default().put(GET_ROTATING_KEYS).finish()
    }

    /// Stores the rotating keys from the payload of an `MAuthReply`. It fails if the monitor
    /// refused, or if the reply is not encrypted with our key.
    pub fn take_service_keys(&self, reply: &Bytes) -> Result<(), Error> {
        let plain = decrypt(
            &self.key(),
            Usage::RotatingKeys,
            reply_body(reply, GET_ROTATING_KEYS)?.blob()?,
        )?;
        // Each entry has an id, a version, the key and its expiry. The monitors leave out old keys.
        type Rotating = (u64, (u8, (Key, u64)));
        let (_version, keys): (u8, Vec<Rotating>) = Decoder::new(&plain).get()?;
        self.issued.lock().service_keys =
            keys.into_iter().map(|(id, (_, (key, _)))| (id, key)).collect();
        Ok(())
    }
}

fn reply_body(reply: &Bytes, request: u16) -> Result<Decoder<'_>, Error> {
    let mut input = Decoder::new(reply);
    match input.get::<(u16, i32)>()? {
        (answered, 0i32) if answered == request => Ok(input),
        (_, status) => Err(Error::auth(format!("the monitor answered with status {status}"))),
    }
}

fn decrypt(key: &Key, usage: Usage, ciphertext: &[u8]) -> Result<Bytes, Error> {
    key.decrypt(usage, ciphertext)
        .ok_or_else(|| Error::auth("the monitor's answer is not encrypted with our key"))
}

/// Decodes a list of tickets into `tickets`. Returns the session key of the one for the monitors'
/// own service.
fn take_tickets(
    input: &mut Decoder<'_>,
    key: &Key,
    tickets: &mut BTreeMap<u32, Ticket>,
) -> Result<Option<Key>, Error> {
    let mut auth_key = None;
    for _ in 0..input.get::<(u8, u32)>()?.1 {
        let (service, _version): (u32, u8) = input.get()?;
        let plain = decrypt(key, Usage::SessionKey, input.blob()?)?;
        let (session_key, validity) = read_session_key(key, &plain)?;
        let blob: Bytes = match (input.get::<bool>()?, tickets.get(&service)) {
            (false, _) => input.get()?,
            (true, Some(old)) => {
                Decoder::new(&decrypt(&old.session_key, Usage::TicketBlob, input.blob()?)?).get()?
            }
            (true, None) => {
                return Err(Error::auth("a ticket is encrypted with a key that we never had"));
            }
        };
        if service == AUTH_SERVICE {
            auth_key = Some(session_key.clone());
        }
        let blob = Decoder::new(&blob).get()?;
        tickets.insert(service, Ticket { blob, session_key, received: Instant::now(), validity });
    }
    Ok(auth_key)
}

/// Returns a session key and its validity. If the ciphertext has been changed, it returns a random
/// key instead. The handshake then fails later, and a false monitor cannot tell what was decoded.
fn read_session_key(key: &Key, plain: &Bytes) -> Result<(Key, Duration), Error> {
    let (mut input, decoy_key) = (Decoder::new(plain), key.generate_like()?);
    Ok(match input.get::<((u8, Key), (u32, u32))>() {
        Ok(((_, session_key), (seconds, nanos @ ..1_000_000_000)))
            if session_key.has_exact_length() && key.is_padding(input.rest()) =>
        {
            (session_key, Duration::new(seconds.into(), nanos))
        }
        _ => (decoy_key, Duration::ZERO),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_key_that_is_spliced_from_known_blocks_is_not_used() {
        let key = Key::from_base64("AQAAAAAAAAAAABAAAQEBAQEBAQEBAQEBAQEBAQ==").unwrap();
        let body = |out: &mut Encoder| _ = out.put(1u8).put(&key).put((3600u32, 0u32));
        let ciphertext = key.encrypt(Usage::SessionKey, body).unwrap();
        let validity = |ciphertext: &[u8]| {
            read_session_key(&key, &key.decrypt(Usage::SessionKey, ciphertext).unwrap()).unwrap().1
        };
        assert_eq!(validity(&ciphertext).as_secs(), 3600);
        assert_eq!(validity(&ciphertext[..16].repeat(4200)), Duration::ZERO);
        assert_eq!(validity(&[&ciphertext[..], &ciphertext[16..]].concat()), Duration::ZERO);
    }
}
