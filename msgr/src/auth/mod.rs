//! cephx: keys, tickets, and the exchanges that prove them.
//!
//! A client proves its key to a monitor, and gets tickets. It shows a ticket to a service in an
//! *authorizer*, which the service opens with a key that the monitors rotate. Without monitors,
//! an entity seals its own ticket with its own key, and a service that has the same keyring
//! opens that.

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

/// Which methods and modes a messenger uses.
#[derive(Clone, Debug)]
pub struct Auth {
    /// With these it dials by cephx, and never by "none".
    pub dial_with: Option<Arc<Credentials>>,
    /// With these it checks the tickets of peers that dial.
    pub accept_with: Option<Arc<Credentials>>,
    /// What it accepts from daemons.
    pub cluster_methods: Methods,
    /// What it accepts from clients.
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
    /// A ticket, and proof of its key.
    pub cephx: bool,
    /// A name that nothing proves.
    pub none: bool,
}

impl Methods {
    /// Only cephx.
    pub const CEPHX: Self = Self { cephx: true, none: false };
    /// Only "none".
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
    /// What a peer of this type may use when it dials. An unknown type counts as a daemon.
    pub(crate) fn methods(&self, peer: EntityType) -> Methods {
        if peer == EntityType::CLIENT { self.service_methods } else { self.cluster_methods }
    }

    pub(crate) fn modes(&self, us: EntityType, peer: EntityType) -> &[Mode] {
        match (us, peer) {
            (_, EntityType::MON) => &self.monitor_modes,
            (EntityType::CLIENT, _) => &self.client_modes,
            (_, EntityType::CLIENT) => &self.service_modes,
            _ => &self.cluster_modes,
        }
    }
}

/// What an exchange leaves both sides with.
pub(crate) struct Proof {
    /// Signs the handshake.
    pub session_key: Key,
    /// Keys secure mode.
    pub secret: Zeroizing<Vec<u8>>,
    /// Stores what the exchange brought. It is run only once the handshake's signature holds.
    pub commit: Option<Box<dyn FnOnce() + Send>>,
}

/// The dialer's side of an exchange.
pub(crate) trait Prover: Send {
    /// Answers the acceptor's challenge.
    fn answer(&mut self, challenge: &Bytes) -> Result<Bytes, Error>;

    /// Checks the acceptor's last word.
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
