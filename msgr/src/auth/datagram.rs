//! Authenticates heartbeat datagrams, with keys that are derived from a link's session key.
//!
//! ```text
//! serial number | content | the first 16 bytes of the HMAC-SHA256 of both
//! ```

use std::fmt;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac;
use zeroize::Zeroizing;

use super::AuthConnectionMeta;
use super::key::random;
use crate::Error;

/// No handshake begins with these bytes, so the secret is never also a handshake's signature.
const LABEL: &[u8] = b"osd-net datagram keys";
const TAG_LEN: usize = 16;

/// Signing adds this many bytes to a datagram.
pub const OVERHEAD: usize = size_of::<u64>() + TAG_LEN;

/// Each side chooses a random nonce, so that no two pairs of keys are the same.
pub type Nonce = [u8; 16];

/// A secret that only the two ends of a link know. It is zeros if the link has no session key.
#[derive(Clone, Default)]
pub struct LinkSecret(Zeroizing<[u8; 32]>);

impl LinkSecret {
    pub(crate) fn new(meta: Option<&AuthConnectionMeta>) -> Self {
        meta.map(|it| Self(it.session_key.sign(LABEL).into())).unwrap_or_default()
    }

    /// Derives the keys for sending and for receiving. `is_connecting` says whether we opened the
    /// link.
    pub fn keys(
        &self,
        is_connecting: bool,
        ours: Nonce,
        theirs: Nonce,
    ) -> (DatagramSigner, DatagramVerifier) {
        let key = |from_connecting_side: bool, sender: Nonce, receiver: Nonce| {
            let context = [&[u8::from(from_connecting_side)][..], &sender, &receiver].concat();
            let secret = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &*self.0), &context);
            Box::new(hmac::Key::new(hmac::HMAC_SHA256, secret.as_ref()))
        };
        (
            DatagramSigner { key: key(is_connecting, ours, theirs), sent: 0 },
            DatagramVerifier { key: key(!is_connecting, theirs, ours), latest: 0 },
        )
    }
}

impl fmt::Debug for LinkSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LinkSecret")
    }
}

/// Returns a random nonce.
pub fn nonce() -> Result<Nonce, Error> {
    random()
}

/// Signs the datagrams that one side sends.
pub struct DatagramSigner {
    key: Box<hmac::Key>,
    sent: u64,
}

impl DatagramSigner {
    /// Returns the datagram that carries `content`.
    pub fn sign(&mut self, content: &[u8]) -> Vec<u8> {
        self.sent += 1;
        let mut datagram = [&self.sent.to_le_bytes(), content].concat();
        let tag = hmac::sign(&self.key, &datagram);
        datagram.extend_from_slice(&tag.as_ref()[..TAG_LEN]);
        datagram
    }
}

/// Verifies the datagrams that one side receives.
pub struct DatagramVerifier {
    key: Box<hmac::Key>,
    latest: u64,
}

impl DatagramVerifier {
    /// Returns the content, or `None` if the datagram is forged or replayed. A datagram that a
    /// later one has overtaken is rejected too.
    pub fn verify<'a>(&mut self, datagram: &'a [u8]) -> Option<&'a [u8]> {
        let (signed, tag) = datagram.split_last_chunk::<TAG_LEN>()?;
        verify_slices_are_equal(&hmac::sign(&self.key, signed).as_ref()[..TAG_LEN], tag).ok()?;
        let (serial, content) = signed.split_first_chunk()?;
        self.latest = Some(u64::from_le_bytes(*serial)).filter(|serial| *serial > self.latest)?;
        Some(content)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(
        secret: u8,
        is_connecting: bool,
        ours: u8,
        theirs: u8,
    ) -> (DatagramSigner, DatagramVerifier) {
        LinkSecret([secret; 32].into()).keys(is_connecting, [ours; 16], [theirs; 16])
    }

    #[test]
    fn loss_is_tolerated_and_a_replay_is_dropped() {
        let (mut signer, mut verifier) = (keys(1, true, 2, 3).0, keys(1, false, 3, 2).1);
        let [first, _lost, third] = [b"1", b"2", b"3"].map(|content| signer.sign(content));
        assert_eq!([&first, &third].map(|it| verifier.verify(it)), [Some(&b"1"[..]), Some(b"3")]);
        assert_eq!([&first, &third].map(|it| verifier.verify(it)), [None; 2]);
    }

    #[test]
    fn no_changed_cut_or_foreign_datagram_is_accepted_or_spoils_a_later_one() {
        let (datagram, mut verifier) =
            (keys(1, true, 2, 2).0.sign(b"ping"), keys(1, false, 2, 2).1);
        for at in 0..datagram.len() {
            let mut changed = datagram.clone();
            changed[at] ^= 0x80;
            assert_eq!((verifier.verify(&changed), verifier.verify(&datagram[..at])), (None, None));
        }
        // These are another session's keys, an earlier offer's keys, and our own sending key.
        for (mut signer, _) in [keys(9, true, 2, 2), keys(1, true, 9, 2), keys(1, false, 2, 2)] {
            assert_eq!(verifier.verify(&signer.sign(b"ping")), None);
        }
        assert_eq!(verifier.verify(&datagram), Some(&b"ping"[..]));
    }
}
