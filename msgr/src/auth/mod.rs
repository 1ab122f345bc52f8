//! cephx: keys, tickets, and the exchanges that prove them.
//!
//! A client proves its key to a monitor, and gets tickets. It presents a ticket to a service in an
//! *authorizer*, and the service decrypts the ticket with a key that the monitors rotate. Without
//! monitors, an entity uses a *self-issued* ticket, encrypted with its own key, which any service
//! with the same keyring can decrypt.
//!
//! Nothing here does I/O. Tickets expire by their issuer's clock, and nonces come from the system.

mod aes256k;
mod authorizer;
mod client;
mod config;
mod credentials;
pub mod datagram;
mod exchange;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod key;
mod keyring;
mod monitor;
mod ticket;
mod verifier;

pub(crate) use client::auth_client;
pub use config::{AuthConfig, AuthMethods};
pub use credentials::Credentials;
pub(crate) use exchange::{AuthClient, AuthConnectionMeta};
pub use key::Key;
pub use keyring::Keyring;
pub use ticket::{AuthName, Principal};
pub(crate) use verifier::AuthorizerVerifier;
