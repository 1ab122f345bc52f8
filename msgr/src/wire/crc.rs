//! The checksum of crc mode.

use crc_fast::{CrcAlgorithm, Digest};

/// The seed of a segment's checksum. A preamble's is 0.
pub(super) const SEGMENT_SEED: u32 = !0;

/// Computes CRC-32C as Ceph does: the result is the raw register, with no final inversion.
#[inline]
pub fn crc32c(seed: u32, bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() <= 256 && is_x86_feature_detected!("sse4.2") {
        // Four of a frame's five checksums are short, and the library takes 28 ns for each.
        #[allow(unsafe_code)]
        // SAFETY: this processor has the instructions.
        return unsafe { by_words(seed, bytes) };
    }
    by_vectors(seed, bytes)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.2")]
fn by_words(seed: u32, bytes: &[u8]) -> u32 {
    use std::arch::x86_64::{_mm_crc32_u8, _mm_crc32_u32, _mm_crc32_u64};
    let (words, rest) = bytes.as_chunks();
    let crc =
        words.iter().fold(seed.into(), |crc, word| _mm_crc32_u64(crc, u64::from_le_bytes(*word)));
    let (half_words, rest) = rest.as_chunks();
    let crc =
        half_words.iter().fold(crc as u32, |crc, it| _mm_crc32_u32(crc, u32::from_le_bytes(*it)));
    rest.iter().fold(crc, |crc, byte| _mm_crc32_u8(crc, *byte))
}

fn by_vectors(seed: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, seed.into());
    digest.update(bytes);
    digest.get_state() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_definition_at_any_length_and_seed() {
        let by_bits = |seed, bytes: &[u8]| {
            bytes.iter().fold(seed, |crc: u32, byte| {
                (0..8).fold(crc ^ u32::from(*byte), |c, _| (c >> 1) ^ (0x82f6_3b78 * (c & 1)))
            })
        };
        let mut rng = fastrand::Rng::with_seed(1);
        for len in (0..600).chain([4096, 70_001]) {
            let (seed, bytes) = (rng.u32(..), (0..len).map(|_| rng.u8(..)).collect::<Vec<_>>());
            assert_eq!(crc32c(seed, &bytes), by_bits(seed, &bytes), "length {len}");
        }
    }
}
