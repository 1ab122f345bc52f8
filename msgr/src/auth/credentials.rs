//! One entity's key, with the tickets and service keys that the monitors have given it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use bytes::Bytes;
use parking_lot::Mutex;
use zeroize::Zeroizing;

use super::key::Usage;
use super::ticket::{MAX_LIFETIME, ServiceTicketInfo, Ticket, TicketBlob};
use super::{AuthName, Key, Keyring, Principal};
use crate::wire::codec::{Decoder, Encoder};
use crate::{EntityType, Error};

/// This is `CEPH_ENTITY_TYPE_AUTH`, the monitors' own authentication service.
pub(super) const AUTH_SERVICE: u32 = 0x20;

/// A self-issued ticket serves one handshake. Its lifetime only allows for clocks that differ.
const OWN_TICKET_LIFETIME: Duration = Duration::from_secs(3600);

/// One entity's key, and all that the monitors have issued to it. All of a process's messengers
/// share one.
pub struct Credentials {
    pub(super) name: AuthName,
    /// Take this lock after `issued`.
    keys: Mutex<Keys>,
    pub(super) issued: Mutex<Issued>,
}

struct Keys {
    own: Key,
    /// The key that the latest rotation has replaced.
    previous: Option<Key>,
    /// The keyring as it was last read.
    keyring: Keyring,
}

/// The state that comes from the monitors.
#[derive(Default)]
pub(super) struct Issued {
    /// Once this is set, self-issued tickets are neither presented nor accepted.
    pub from_monitors_only: bool,
    pub global_id: u64,
    /// The tickets, by the type of service that they are for.
    pub tickets: BTreeMap<u32, Ticket>,
    /// The rotating keys of our own service, by their secret id.
    pub service_keys: BTreeMap<u64, Key>,
}

impl Credentials {
    /// Creates the credentials of `name`. Returns `None` if the keyring has no key for it.
    pub fn new(name: AuthName, keyring: Keyring) -> Option<Arc<Self>> {
        let key = keyring.find(|it| *it == name)?.1.clone();
        Some(Arc::new(Self {
            name,
            keys: Keys { own: key, previous: None, keyring }.into(),
            issued: Mutex::default(),
        }))
    }

    pub(super) fn key(&self) -> Key {
        self.keys.lock().own.clone()
    }

    /// Uses this key from the next handshake on.
    pub fn rotate_key(&self, key: Key) {
        let keys = &mut *self.keys.lock();
        keys.previous = Some(std::mem::replace(&mut keys.own, key));
    }

    /// Exchanges the key for the one that it has replaced, if any. Call this when the key is refused, so that a
    /// rotation to a wrong key does not lock the process out.
    pub fn try_other_key(&self) {
        if let Keys { own, previous: Some(previous), .. } = &mut *self.keys.lock() {
            std::mem::swap(own, previous);
        }
    }

    /// Takes a keyring that has been read again. Returns whether its key for this entity has changed. Only then is
    /// that key used, since a file that has not changed may be older than a [rotation](Self::rotate_key).
    pub fn replace_keyring(&self, new: Keyring) -> bool {
        let Keys { own: key, keyring: old, .. } = &mut *self.keys.lock();
        let own_in = |keyring: &Keyring| Some(keyring.find(|it| *it == self.name)?.1.clone());
        let changed = own_in(&new).filter(|new| own_in(old).is_none_or(|old| !old.is_same(new)));
        *old = new;
        changed.map(|new| *key = new).is_some()
    }

    /// Stops presenting and accepting self-issued tickets. From now on only the monitors' count.
    pub fn defer_to_monitors(&self) {
        self.issued.lock().from_monitors_only = true;
    }

    /// Returns the global id that the monitors gave this process, or 0.
    pub fn global_id(&self) -> u64 {
        self.issued.lock().global_id
    }

    /// Returns when to authenticate with a monitor again, which is a third of the way through the
    /// shortest ticket's life.
    pub fn renew_at(&self) -> Option<Instant> {
        self.issued.lock().tickets.values().map(|it| it.received + it.validity / 3).min()
    }

    /// Returns the time by the monitors' clock, or by this host's if they have given us no ticket.
    /// Their tickets expire by their clock, so those stay valid however wrong ours is.
    pub fn now(&self) -> SystemTime {
        let issued = self.issued.lock();
        let by_monitors = |it: &Ticket| Some(it.session_key.created? + it.received.elapsed());
        issued.tickets.get(&AUTH_SERVICE).and_then(by_monitors).unwrap_or_else(SystemTime::now)
    }

    /// Returns the ticket to present to a service, and our global id.
    pub(super) fn ticket_for(&self, service: EntityType) -> Result<(Ticket, u64), Error> {
        let issued = self.issued.lock();
        let ticket = match issued.tickets.get(&service.code().into()) {
            Some(ticket) => ticket.clone(),
            None if !issued.from_monitors_only => {
                self.own_ticket(SystemTime::now() + OWN_TICKET_LIFETIME)?
            }
            None => {
                return Err(Error::auth(format!(
                    "the monitors gave {} no ticket for {service}: check its caps",
                    self.name
                )));
            }
        };
        Ok((ticket, issued.global_id))
    }

    /// Issues a ticket to ourselves, encrypted with our own key.
    pub(super) fn own_ticket(&self, expires: SystemTime) -> Result<Ticket, Error> {
        let principal = Principal { name: self.name.clone(), global_id: 0, caps: String::new() };
        let (created, key) = (SystemTime::now(), self.key());
        let info =
            ServiceTicketInfo { principal, created, expires, session_key: key.generate_like()? };
        let ciphertext = key.encrypt(Usage::TicketInfo, |out| _ = out.put(&info))?;
        let blob = TicketBlob { secret_id: own_secret_id(&self.name), ciphertext };
        Ok(Ticket {
            blob,
            session_key: info.session_key,
            received: Instant::now(),
            validity: OWN_TICKET_LIFETIME,
        })
    }

    /// Decrypts a ticket that a peer presents to this `service`. An error depends only on the
    /// ticket's first block, which holds no secret, so the peer may learn of it.
    pub(super) fn decrypt_ticket(
        &self,
        blob: &TicketBlob,
        service: EntityType,
    ) -> Result<DecryptedTicket, Error> {
        let latest_expiry = self.now() + MAX_LIFETIME;
        let decrypt = |key: &Key, why: String| -> Result<(DecryptedTicket, Bytes), Error> {
            let plain =
                key.decrypt(Usage::TicketInfo, &blob.ciphertext).ok_or_else(|| Error::auth(why))?;
            let mut input = Decoder::new(&plain);
            let info = input.get::<ServiceTicketInfo>().ok();
            let info =
                info.filter(|it| it.expires <= latest_expiry && key.is_padding(input.rest()));
            Ok((DecryptedTicket { info, decoy_key: key.generate_like()? }, plain))
        };
        let issued = self.issued.lock();
        if issued.from_monitors_only {
            let stale = || {
                Error::auth(
                    "its ticket is under a service key that we do not have: check the clocks",
                )
            };
            let key = issued.service_keys.get(&blob.secret_id).ok_or_else(stale)?;
            return Ok(decrypt(key, "its ticket is from another cluster".into())?.0);
        }
        let keyring = &self.keys.lock().keyring;
        let found = keyring.find(|name| own_secret_id(name) == blob.secret_id);
        let (entry, key) = found.ok_or_else(|| Error::auth("its name is not in our keyring"))?;
        let (mut decrypted, plain) =
            decrypt(key, format!("its key for {} is not the one in our keyring", entry.name))?;
        // The peer issued the ticket itself, so only our keyring says who it is and what it may do.
        // All fields but the times and the key are fixed, so no blocks can be spliced in.
        decrypted.info = decrypted.info.and_then(|mut info| {
            info.principal =
                Principal { name: entry.name.clone(), global_id: 0, caps: String::new() };
            let expected = Zeroizing::new(Vec::from(Encoder::default().put(&info).finish()));
            verify_slices_are_equal(plain.get(..expected.len())?, &expected).ok()?;
            info.principal.caps = entry.caps_with(service).into();
            Some(info)
        });
        Ok(decrypted)
    }
}

/// A ticket whose first block decrypts under one of our keys.
pub(super) struct DecryptedTicket {
    /// This is `None` if the rest of the ticket has been changed.
    pub info: Option<ServiceTicketInfo>,
    /// This random key replaces the session key of a changed ticket, so that the peer cannot tell.
    pub decoy_key: Key,
}

/// Returns the secret id of an entity's self-issued tickets. The top bit keeps it apart from the
/// monitors' ids, which count from 1.
fn own_secret_id(name: &AuthName) -> u64 {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, name.to_string().as_bytes());
    u64::from_le_bytes(std::array::from_fn(|n| digest.as_ref()[n])) | 1 << 63
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credentials({})", self.name)
    }
}
