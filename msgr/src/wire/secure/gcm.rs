//! Streaming AES-128-GCM, from one buffer into another.
//!
//! `aws-lc-rs` encrypts only a whole buffer, so each side would first have to copy a payload into
//! one. This module calls the same library's streaming functions instead. At 4 MiB, that makes
//! secure mode about 1.6 times as fast.

use std::ptr::{NonNull, null, null_mut};

use aws_lc_sys as ffi;
use bytes::BytesMut;

pub(super) const TAG_LEN: usize = 16;

/// The cipher context for one direction of a link.
///
/// For each block, call [`begin`](Self::begin), then [`update`](Self::update) for each piece, and
/// then [`tag`](Self::tag) or [`verify`](Self::verify). Once any call has failed, no later block
/// gets a tag or passes verification.
pub(super) struct Gcm {
    context: NonNull<ffi::EVP_CIPHER_CTX>,
    is_sound: bool,
}

// SAFETY: a context belongs to no thread, and `&mut self` guards every use.
unsafe impl Send for Gcm {}

impl Gcm {
    pub(super) fn new(key: &[u8; 16], encrypts: bool) -> Option<Self> {
        aws_lc_rs::init();
        // SAFETY: the context is checked for null, and the key has the cipher's length.
        unsafe {
            let gcm = Self { context: NonNull::new(ffi::EVP_CIPHER_CTX_new())?, is_sound: true };
            let (context, cipher) = (gcm.context.as_ptr(), ffi::EVP_aes_128_gcm());
            let made = ffi::EVP_CipherInit_ex(
                context,
                cipher,
                null_mut(),
                key.as_ptr(),
                null(),
                encrypts.into(),
            );
            (made == 1).then_some(gcm)
        }
    }

    /// Begins a block.
    pub(super) fn begin(&mut self, nonce: &[u8; 12]) {
        // SAFETY: the nonce has GCM's default length. Nulls and -1 keep the cipher, key and direction.
        let done = unsafe {
            ffi::EVP_CipherInit_ex(
                self.context.as_ptr(),
                null(),
                null_mut(),
                null(),
                nonce.as_ptr(),
                -1,
            )
        };
        self.is_sound &= done == 1;
    }

    /// Encrypts or decrypts `input`, and appends the result to `out`. `input` must be under 2 GiB.
    pub(super) fn update(&mut self, input: &[u8], out: &mut BytesMut) {
        out.reserve(input.len());
        // SAFETY: `out` has room for the bytes. They count as part of it only if all were written.
        unsafe {
            if self.update_raw(input, out.spare_capacity_mut().as_mut_ptr().cast()) {
                out.set_len(out.len() + input.len());
            }
        }
    }

    /// Encrypts or decrypts `input` into `out`, which must be as long.
    pub(super) fn update_into(&mut self, input: &[u8], out: &mut [u8]) {
        // SAFETY: The slice has room for the bytes.
        unsafe { self.update_raw(input, out[..input.len()].as_mut_ptr()) };
    }

    /// Returns whether all bytes were written.
    ///
    /// # Safety
    /// `out` must have room for as many bytes as `input` has.
    unsafe fn update_raw(&mut self, input: &[u8], out: *mut u8) -> bool {
        if !input.is_empty() {
            let (context, len, mut written) = (self.context.as_ptr(), input.len() as i32, 0);
            // SAFETY: GCM writes as many bytes as it reads.
            let done =
                unsafe { ffi::EVP_CipherUpdate(context, out, &mut written, input.as_ptr(), len) };
            self.is_sound &= done == 1 && written as usize == input.len();
        }
        self.is_sound
    }

    /// Ends a block that was encrypted, and returns its authentication tag.
    pub(super) fn tag(&mut self) -> Option<[u8; TAG_LEN]> {
        let mut tag = [0; TAG_LEN];
        (self.finish() && self.pass_tag(ffi::EVP_CTRL_GCM_GET_TAG, &mut tag)).then_some(tag)
    }

    /// Ends a block that was decrypted, and returns whether its authentication tag is right.
    pub(super) fn verify(&mut self, mut tag: [u8; TAG_LEN]) -> bool {
        self.pass_tag(ffi::EVP_CTRL_GCM_SET_TAG, &mut tag) && self.finish()
    }

    fn finish(&mut self) -> bool {
        // SAFETY: GCM buffers no bytes, so this writes none. The output has a block's room anyway.
        let done =
            unsafe { ffi::EVP_CipherFinal_ex(self.context.as_ptr(), [0; 16].as_mut_ptr(), &mut 0) };
        self.is_sound &= done == 1;
        self.is_sound
    }

    fn pass_tag(&mut self, command: i32, tag: &mut [u8; TAG_LEN]) -> bool {
        // SAFETY: both commands access only the `TAG_LEN` bytes of `tag`.
        let done = unsafe {
            ffi::EVP_CIPHER_CTX_ctrl(
                self.context.as_ptr(),
                command,
                TAG_LEN as i32,
                tag.as_mut_ptr().cast(),
            )
        };
        self.is_sound &= done == 1;
        self.is_sound
    }
}

impl Drop for Gcm {
    fn drop(&mut self) {
        // SAFETY: `self` is the context's only owner. Freeing the context also wipes the key.
        unsafe { ffi::EVP_CIPHER_CTX_free(self.context.as_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

    use super::*;

    #[test]
    fn any_cut_into_pieces_gives_what_encrypting_the_whole_gives() {
        let (key, mut rng) = ([7; 16], fastrand::Rng::with_seed(1));
        let whole = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &key).unwrap());
        let [mut encryptor, mut decryptor] =
            [true, false].map(|encrypts| Gcm::new(&key, encrypts).unwrap());
        for round in 0..=200 {
            let plain: Vec<u8> = (0..rng.usize(..5000)).map(|_| rng.u8(..)).collect();
            let (mut expected, mut ciphertext, mut decrypted) =
                (plain.clone(), BytesMut::new(), BytesMut::new());
            whole
                .seal_in_place_append_tag(
                    Nonce::assume_unique_for_key([round; 12]),
                    Aad::empty(),
                    &mut expected,
                )
                .unwrap();

            [&mut encryptor, &mut decryptor].into_iter().for_each(|gcm| gcm.begin(&[round; 12]));
            plain
                .chunks(rng.usize(1..900))
                .for_each(|piece| encryptor.update(piece, &mut ciphertext));
            ciphertext
                .chunks(rng.usize(1..900))
                .for_each(|piece| decryptor.update(piece, &mut decrypted));
            let mut tag = encryptor.tag().unwrap();
            assert_eq!(([&ciphertext[..], &tag].concat(), &decrypted[..]), (expected, &plain[..]));
            tag[15] ^= u8::from(round == 200);
            assert_eq!(decryptor.verify(tag), round < 200);
        }
    }
}
