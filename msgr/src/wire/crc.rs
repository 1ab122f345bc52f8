use crc_fast::{CrcAlgorithm, Digest};

/// The seed of a segment's checksum. A preamble's is 0.
pub const SEGMENT_SEED: u32 = !0;

/// CRC-32C as Ceph uses it: the raw register, with no final inversion.
pub fn crc32c(seed: u32, bytes: &[u8]) -> u32 {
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
