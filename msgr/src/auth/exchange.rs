//! The interface between the handshake and a cephx exchange.

use bytes::Bytes;
use zeroize::Zeroizing;

use super::Key;
use crate::Error;

/// The keys that a successful exchange gives to both sides.
pub(crate) struct AuthConnectionMeta {
    /// This key signs the handshake.
    pub session_key: Key,
    /// The key and nonces of secure mode come from this.
    pub connection_secret: Zeroizing<Vec<u8>>,
    /// This stores the tickets that a monitor sent. Call it only once `AUTH_SIGNATURE` is verified.
    pub store_tickets: Option<Box<dyn FnOnce() + Send>>,
}

/// The connecting side of an exchange. It gets one challenge, and then `AUTH_DONE`.
pub(crate) trait AuthClient: Send {
    /// Takes the payload of `AUTH_REPLY_MORE`, and returns that of `AUTH_REQUEST_MORE`.
    fn handle_challenge(&mut self, challenge: &Bytes) -> Result<Bytes, Error>;

    /// Verifies the payload of `AUTH_DONE`, and returns the keys.
    fn handle_auth_done(
        &mut self,
        global_id: u64,
        auth_done_payload: &Bytes,
    ) -> Result<AuthConnectionMeta, Error>;
}
