//! Secret keys, which are Ceph's `CryptoKey`.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::cipher::{
    AES_128, DecryptingKey, DecryptionContext, EncryptingKey, EncryptionContext,
    PaddedBlockEncryptingKey, UnboundCipherKey,
};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use zeroize::Zeroizing;

use super::aes256k;
use crate::Error;
use crate::wire::codec::{Decode, DecodeError, Decoder, Encode, Encoder, UTime};
use crate::wire::msgr1::Signer;

const AES: u16 = 1;
const AES256K: u16 = 2;

const AES_IV: [u8; 16] = *b"cephsageyudagreg";

/// This is Ceph's `AUTH_ENC_MAGIC`. Every plaintext begins with it, so that a wrong key shows.
const MAGIC: u64 = 0xff00_9cad_8826_aa55;

/// The purpose of a ciphertext. An aes256k key derives another key for each, and an aes key ignores
/// it.
#[derive(Clone, Copy)]
pub(super) enum Usage {
    ConnectionSecret = 0x03,
    SessionKey = 0x04,
    TicketBlob = 0x05,
    Authorize = 0x10,
    Challenge = 0x11,
    AuthorizeReply = 0x12,
    RotatingKeys = 0x20,
    TicketInfo = 0x30,
}

/// A secret key of either of Ceph's types. It is zeroed on drop, and never shown.
#[derive(Clone)]
pub struct Key {
    kind: u16,
    secret: Zeroizing<Vec<u8>>,
    /// When the key was made, by the clock of its maker. It is not encoded again.
    pub(super) created: Option<SystemTime>,
}

impl Key {
    /// Parses a key in the form that a keyring has. It fails unless the type is aes or aes256k.
    pub fn from_base64(text: &str) -> Result<Self, DecodeError> {
        let bytes =
            BASE64_STANDARD.decode(text).map_err(|_| DecodeError::Invalid("it is not base64"))?;
        Decoder::new(&wiped(bytes)).get()
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        aws_lc_rs::constant_time::verify_slices_are_equal(&self.secret, &other.secret).is_ok()
    }

    /// Generates a random key of the same type as this one.
    pub(super) fn generate_like(&self) -> Result<Self, Error> {
        let len = if self.kind == AES { 16 } else { 32 };
        Ok(Self {
            kind: self.kind,
            secret: Zeroizing::new(Zeroizing::new(random::<32>()?)[..len].to_vec()),
            created: None,
        })
    }

    /// Encrypts the encoding that `body` writes, as Ceph's `encode_encrypt` does.
    pub(super) fn encrypt(
        &self,
        usage: Usage,
        body: impl FnOnce(&mut Encoder),
    ) -> Result<Bytes, Error> {
        // The capacity is large enough that growing leaves no copy of a secret behind.
        let mut plain = Encoder::with_capacity(1024);
        body(plain.put(1u8).put(MAGIC));
        let mut plain = Zeroizing::new(Vec::from(plain.finish()));
        let ciphertext = match self.kind {
            AES => self.aes().and_then(PaddedBlockEncryptingKey::cbc_pkcs7).and_then(|key| {
                key.less_safe_encrypt(&mut *plain, EncryptionContext::Iv128(AES_IV.into()))?;
                Ok(plain.to_vec())
            }),
            _ => aes256k::encrypt(&self.secret, usage as u32, random()?, &plain),
        };
        ciphertext.map(Bytes::from).map_err(|_| Error::auth("a key cannot be used to encrypt"))
    }

    /// Decrypts `ciphertext`. Returns `None` if it was not encrypted with this key.
    ///
    /// AES padding is not checked, and stays at the end of the result. A peer that could tell good
    /// padding from bad could decrypt any block.
    pub(super) fn decrypt(&self, usage: Usage, ciphertext: &[u8]) -> Option<Bytes> {
        let plain = match self.kind {
            AES => {
                let key = self.aes().and_then(DecryptingKey::cbc).ok()?;
                let mut text = Zeroizing::new(ciphertext.to_vec());
                key.decrypt(&mut text, DecryptionContext::Iv128(AES_IV.into())).ok()?.to_vec()
            }
            _ => aes256k::decrypt(&self.secret, usage as u32, ciphertext).ok()?,
        };
        let plain = wiped(plain);
        matches!(Decoder::new(&plain).get(), Ok((1u8, MAGIC))).then(|| plain.slice(9..))
    }

    /// Returns whether `rest`, which follows a decrypted encoding, is exactly its padding. The
    /// answer must never reach a peer that lacks the key inside that encoding.
    pub(super) fn is_padding(&self, rest: &[u8]) -> bool {
        let differences = rest.iter().fold(0, |sum, byte| sum | (byte ^ rest.len() as u8));
        self.kind != AES || (1..=16).contains(&rest.len()) & (differences == 0)
    }

    /// A real session key has exactly its cipher's length. Spliced AES ciphertext can decode to a
    /// longer one.
    pub(super) fn has_exact_length(&self) -> bool {
        self.secret.len() == if self.kind == AES { 16 } else { 32 }
    }

    /// Returns the HMAC-SHA256 of `bytes`.
    pub(crate) fn sign(&self, bytes: &[u8]) -> [u8; 32] {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.secret), bytes);
        std::array::from_fn(|n| tag.as_ref()[n])
    }

    /// Computes the answer to a monitor's challenge, which proves that we have this key.
    pub(super) fn answer_challenge(&self, theirs: u64, ours: u64) -> Result<u64, Error> {
        let digest = match self.kind {
            AES => Encoder::default()
                .put(self.encrypt(Usage::SessionKey, |out| _ = out.put((theirs, ours)))?)
                .finish(),
            _ => self.sign(&Encoder::default().put((theirs, ours)).finish()).to_vec().into(),
        };
        Ok(xor_of_words(&digest))
    }

    /// Returns the function that signs the messages of a msgr1 session with this key.
    pub(crate) fn msgr1_signer(self) -> Result<Signer, Error> {
        if self.kind != AES {
            return Ok(Arc::new(move |block| xor_of_words(&self.sign(block))));
        }
        let key = self
            .aes()
            .and_then(EncryptingKey::cbc)
            .map_err(|_| Error::auth("a key cannot be used to sign"))?;
        Ok(Arc::new(move |block| {
            let mut block = *block;
            // Encryption does not fail for whole blocks. If it did, no signature must match.
            let encrypted =
                key.less_safe_encrypt(&mut block, EncryptionContext::Iv128(AES_IV.into()));
            encrypted.map_or_else(|_| fastrand::u64(..), |_| xor_of_words(&block))
        }))
    }

    fn aes(&self) -> Result<UnboundCipherKey, Unspecified> {
        UnboundCipherKey::new(&AES_128, &self.secret[..16])
    }
}

fn xor_of_words(bytes: &[u8]) -> u64 {
    bytes.as_chunks().0.iter().fold(0, |sum, word| sum ^ u64::from_le_bytes(*word))
}

/// Returns random bytes from the system.
pub(super) fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes)
        .map_err(|_| Error::auth("the system gives no random numbers"))?;
    Ok(bytes)
}

/// Returns a buffer that is zeroed when its last clone is dropped.
fn wiped(bytes: Vec<u8>) -> Bytes {
    Bytes::from_owner(Zeroizing::new(bytes))
}

impl Encode for Key {
    fn encode(&self, out: &mut Encoder) {
        out.put(self.kind).put(0u64).put(self.secret.len() as u16).raw(&self.secret);
    }
}

impl Decode for Key {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (kind, (UTime(created), len)): (u16, (_, u16)) = input.get()?;
        let created = Some(created).filter(|time| *time > SystemTime::UNIX_EPOCH);
        match (kind, len) {
            (AES, 16..) | (AES256K, 32..) => {
                Ok(Self { kind, secret: Zeroizing::new(input.raw(len.into())?.to_vec()), created })
            }
            _ => Err(DecodeError::Invalid("it is no key of type aes or aes256k")),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whether_aes_text_decrypts_does_not_depend_on_its_padding() {
        let key = Key { kind: AES, secret: vec![1; 16].into(), created: None };
        let ciphertext =
            key.encrypt(Usage::TicketInfo, |out| _ = out.blob(b"the content")).unwrap();
        for last in 0..=u8::MAX {
            let longer = [&ciphertext[..], &[0; 15], &[last], &ciphertext[16..32]].concat();
            let plain = key.decrypt(Usage::TicketInfo, &longer).unwrap();
            assert_eq!(Decoder::new(&plain).blob().unwrap(), b"the content");
        }
        assert!(key.decrypt(Usage::TicketInfo, &ciphertext[..31]).is_none());
    }
}
