//! cephx: keys, tickets, and the exchanges that prove them.
//!
//! A client proves its key to a monitor, and gets tickets. It presents a ticket to a service in an
//! *authorizer*, and the service decrypts the ticket with a key that the monitors rotate. Without
//! monitors, an entity uses a *self-issued* ticket, encrypted with its own key, which any service
//! with the same keyring can decrypt.
//!
//! Nothing here does I/O. Tickets expire by the wall clock, and nonces come from the system.

mod aes256k;
mod authorizer;
mod credentials;
pub mod datagram;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod key;
mod keyring;
mod monitor;
mod ticket;
mod verifier;

use std::sync::Arc;

use bytes::Bytes;
use zeroize::Zeroizing;

pub use self::credentials::Credentials;
pub use self::key::Key;
pub use self::keyring::Keyring;
pub use self::ticket::{AuthName, Principal};
pub(crate) use self::verifier::Verifier;
use crate::{EntityType, Error, Mode};

/// The authentication methods and connection modes that a messenger uses.
#[derive(Clone, Debug)]
pub struct Auth {
    /// With these credentials the messenger connects by cephx, and never by "none".
    pub dial_with: Option<Arc<Credentials>>,
    /// With these credentials it verifies the tickets of peers that connect to it.
    pub accept_with: Option<Arc<Credentials>>,
    /// The methods that it accepts from daemons, from `auth_cluster_required`.
    pub cluster_methods: Methods,
    /// The methods that it accepts from clients, from `auth_service_required`.
    pub service_methods: Methods,
    /// The modes towards monitors, best first.
    pub monitor_modes: Vec<Mode>,
    /// The modes between daemons.
    pub cluster_modes: Vec<Mode>,
    /// The modes of a client towards a daemon.
    pub client_modes: Vec<Mode>,
    /// The modes of a daemon towards a client.
    pub service_modes: Vec<Mode>,
}

/// A set of authentication methods.
#[derive(Clone, Copy, Debug)]
pub struct Methods {
    /// The peer presents a ticket, and proves that it has the session key.
    pub cephx: bool,
    /// The peer only states a name.
    pub none: bool,
}

impl Methods {
    /// This set has only cephx.
    pub const CEPHX: Self = Self { cephx: true, none: false };
    /// This set has only "none".
    pub const NONE: Self = Self { cephx: false, none: true };
}

impl Default for Auth {
    fn default() -> Self {
        let usual = || vec![Mode::Crc, Mode::Secure];
        Self {
            dial_with: None,
            accept_with: None,
            cluster_methods: Methods::NONE,
            service_methods: Methods::NONE,
            monitor_modes: vec![Mode::Secure, Mode::Crc],
            cluster_modes: usual(),
            client_modes: usual(),
            service_modes: usual(),
        }
    }
}

impl Auth {
    /// Returns the methods that a connecting peer may use. An unknown type counts as a daemon.
    pub(crate) fn methods(&self, peer: EntityType) -> Methods {
        if peer == EntityType::CLIENT { self.service_methods } else { self.cluster_methods }
    }

    /// Returns the modes that are allowed between these two types, best first.
    pub(crate) fn modes(&self, us: EntityType, peer: EntityType) -> &[Mode] {
        match (us, peer) {
            (_, EntityType::MON) => &self.monitor_modes,
            (EntityType::CLIENT, _) => &self.client_modes,
            (_, EntityType::CLIENT) => &self.service_modes,
            _ => &self.cluster_modes,
        }
    }
}

/// The keys that a successful exchange gives to both sides.
pub(crate) struct Proof {
    /// This key signs the handshake.
    pub session_key: Key,
    /// The key and nonces of secure mode come from this.
    pub secret: Zeroizing<Vec<u8>>,
    /// This stores the tickets that a monitor sent. Call it only once `AUTH_SIGNATURE` is verified.
    pub commit: Option<Box<dyn FnOnce() + Send>>,
}

/// The connecting side of an exchange. It gets one challenge, and then `AUTH_DONE`.
pub(crate) trait Prover: Send {
    /// Takes the payload of `AUTH_REPLY_MORE`, and returns that of `AUTH_REQUEST_MORE`.
    fn answer(&mut self, challenge: &Bytes) -> Result<Bytes, Error>;

    /// Verifies the payload of `AUTH_DONE`, and returns the keys.
    fn finish(&mut self, global_id: u64, last_word: &Bytes) -> Result<Proof, Error>;
}

fn refused(why: impl Into<String>) -> Error {
    Error::Auth(why.into())
}

fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| refused("the system gives no random numbers"))?;
    Ok(bytes)
}
