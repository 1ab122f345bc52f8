//! The cipher of `aes256k` keys: Kerberos's aes256-cts-hmac-sha384-192, from RFC 8009.

use aws_lc_rs::cipher::{
    AES_256, DecryptingKey, DecryptionContext, EncryptingKey, EncryptionContext, UnboundCipherKey,
};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::{constant_time, hmac};
use zeroize::Zeroizing;

const BLOCK: usize = 16;
const TAG_LEN: usize = 24;
const ZERO_IV: [u8; BLOCK] = [0; BLOCK];

/// Derives a key of `len` bytes, with the RFC's KDF-HMAC-SHA2.
fn derive(base: &[u8], usage: u32, purpose: u8, len: usize) -> Zeroizing<Vec<u8>> {
    let input = [
        &1u32.to_be_bytes()[..],
        &usage.to_be_bytes(),
        &[purpose, 0],
        &(len as u32 * 8).to_be_bytes(),
    ];
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA384, base), &input.concat());
    Zeroizing::new(tag.as_ref()[..len].to_vec())
}

fn cipher_key(base: &[u8], usage: u32) -> Result<UnboundCipherKey, Unspecified> {
    UnboundCipherKey::new(&AES_256, &derive(base, usage, 0xaa, 32))
}

fn tag(base: &[u8], usage: u32, ciphertext: &[u8]) -> Vec<u8> {
    let key = hmac::Key::new(hmac::HMAC_SHA384, &derive(base, usage, 0x55, TAG_LEN));
    hmac::sign(&key, &[&ZERO_IV, ciphertext].concat()).as_ref()[..TAG_LEN].to_vec()
}

/// Ciphertext stealing is CBC with the last two blocks swapped, and the padding cut off.
fn swap_last_blocks(blocks: &mut [u8]) {
    if let Some(start) = blocks.len().checked_sub(2 * BLOCK) {
        blocks[start..].rotate_left(BLOCK);
    }
}

pub(super) fn encrypt(
    base: &[u8],
    usage: u32,
    confounder: [u8; BLOCK],
    plain: &[u8],
) -> Result<Vec<u8>, Unspecified> {
    let len = BLOCK + plain.len();
    let mut text = [&confounder, plain, &ZERO_IV[..len.next_multiple_of(BLOCK) - len]].concat();
    let cbc = EncryptingKey::cbc(cipher_key(base, usage)?)?;
    cbc.less_safe_encrypt(&mut text, EncryptionContext::Iv128(ZERO_IV.into()))?;
    swap_last_blocks(&mut text);
    text.truncate(len);
    text.extend(tag(base, usage, &text));
    Ok(text)
}

pub(super) fn decrypt(base: &[u8], usage: u32, ciphertext: &[u8]) -> Result<Vec<u8>, Unspecified> {
    let len =
        ciphertext.len().checked_sub(TAG_LEN).filter(|len| *len >= BLOCK).ok_or(Unspecified)?;
    let (ciphertext, claimed) = ciphertext.split_at(len);
    constant_time::verify_slices_are_equal(&tag(base, usage, ciphertext), claimed)?;

    let cbc = DecryptingKey::cbc(cipher_key(base, usage)?)?;
    let decrypt =
        |blocks: &mut [u8]| cbc.decrypt(blocks, DecryptionContext::Iv128(ZERO_IV.into())).map(drop);
    let mut text = ciphertext.to_vec();
    if len % BLOCK != 0 {
        // The bytes that were cut off are still inside the last whole block.
        let mut last = text[len / BLOCK * BLOCK - BLOCK..][..BLOCK].to_vec();
        decrypt(&mut last)?;
        text.extend(&last[len % BLOCK..]);
    }
    swap_last_blocks(&mut text);
    decrypt(&mut text)?;
    text.truncate(len);
    text.drain(..BLOCK);
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hex(text: &str) -> Vec<u8> {
        (0..text.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
            .collect()
    }

    /// The sample values of RFC 8009, appendix A.
    #[test]
    fn matches_the_rfc() {
        let base = hex("6d404d37faf79f9df0d33568d320669800eb4836472ea8a026d16b7182460c52");
        for (len, confounder, ciphertext) in [
            (
                0,
                "f764e9fa15c276478b2c7d0c4e5f58e4",
                "41f53fa5bfe7026d91faf9be959195a058707273a96a40f0a01960621ac612748b9bbfbe7eb4ce3c",
            ),
            (
                6,
                "b80d3251c1f6471494256ffe712d0b9a",
                "4ed7b37c2bcac8f74f23c1cf07e62bc7b75fb3f637b9f559c7f664f69eab7b6092237526ea0d1f61cb20d69d10f2",
            ),
            (
                16,
                "53bf8a0d105265d4e276428624ce5e63",
                "bc47ffec7998eb91e8115cf8d19dac4bbbe2e163e87dd37f49beca92027764f68cf51f14d798c2273f35df574d1f932e40c4ff255b36a266",
            ),
            (
                21,
                "763e65367e864f02f55153c7e3b58af1",
                "40013e2df58e8751957d2878bcd2d6fe101ccfd556cb1eae79db3c3ee86429f2b2a602ac86fef6ecb647d6295fae077a1feb517508d2c16b4192e01f62",
            ),
        ] {
            let (plain, mut ciphertext) = ((0..len).collect::<Vec<u8>>(), hex(ciphertext));
            assert_eq!(
                encrypt(&base, 2, hex(confounder).try_into().unwrap(), &plain).unwrap(),
                ciphertext
            );
            assert_eq!(decrypt(&base, 2, &ciphertext).unwrap(), plain);
            assert!(decrypt(&base, 3, &ciphertext).is_err());
            ciphertext[0] ^= 1;
            assert!(decrypt(&base, 2, &ciphertext).is_err());
        }
    }
}
