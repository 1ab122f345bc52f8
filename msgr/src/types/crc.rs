//! The checksum of crc mode, which is also that of a payload's blocks.

use crc_fast::{CrcAlgorithm, Digest};

use super::pages::PAGE;
use crate::perf;

/// The seed of the checksum of a segment, or of a block. A preamble's is 0.
pub(crate) const SEED: u32 = !0;

/// Castagnoli's polynomial, with its bits reflected as those of the register are.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// Entry `n` is the factor that takes a register past 2^n bytes of zeros.
const POWERS: [u32; usize::BITS as usize] = {
    let (mut powers, mut n) = ([1 << 23; _], 1);
    while n < powers.len() {
        powers[n] = multiply(powers[n - 1], powers[n - 1]);
        n += 1;
    }
    powers
};

/// These take each byte of a register past one block of zeros, ten times as fast as [`multiply`].
static PAST_BLOCK: [[u32; 256]; 4] = {
    let (mut table, mut n) = ([[0; 256]; 4], 0);
    while n < 4 * 256 {
        let byte = (n as u32 % 256) << (n / 256 * 8);
        table[n / 256][n % 256] = multiply(byte, POWERS[PAGE.ilog2() as usize]);
        n += 1;
    }
    table
};

/// Multiplies two polynomials, modulo [`POLYNOMIAL`].
const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right * (left >> 31);
        (left, right) = (left << 1, (right >> 1) ^ (POLYNOMIAL * (right & 1)));
    }
    product
}

/// Returns what a checksum becomes over `len` more bytes, whose own checksum from [`SEED`] is `next`.
#[inline]
pub(crate) fn combine(crc: u32, next: u32, len: usize) -> u32 {
    let difference = crc ^ SEED;
    if len == PAGE {
        let parts = difference.to_le_bytes().into_iter().zip(&PAST_BLOCK);
        return parts.fold(next, |crc, (byte, table)| crc ^ table[usize::from(byte)]);
    }
    let bits = (0..usize::BITS - len.leading_zeros()).filter(|bit| len >> bit & 1 == 1);
    next ^ bits.fold(difference, |crc, bit| multiply(crc, POWERS[bit as usize]))
}

/// Sums a payload as its bytes come. In the same pass it can sum each block.
pub(crate) struct Summer {
    /// The checksum of the current block, or of all bytes if there are no blocks.
    crc: u32,
    blocks: Option<Blocks>,
}

struct Blocks {
    offset: u64,
    sums: Vec<u32>,
    /// The checksum of all the blocks in `sums`.
    total: u32,
    /// How many bytes the current block has, and how many more it has room for.
    len: usize,
    room: usize,
}

impl Summer {
    /// With an offset, this also sums the blocks that a payload at that offset touches.
    #[inline]
    pub(crate) fn new(blocks_at: Option<u64>) -> Self {
        let blocks = blocks_at.map(|offset| {
            let room = PAGE - offset as usize % PAGE;
            Blocks { offset, sums: Vec::new(), total: SEED, len: 0, room }
        });
        Self { crc: SEED, blocks }
    }

    #[inline]
    pub(crate) fn update(&mut self, mut bytes: &[u8]) {
        perf::add_checksum(bytes.len());
        if let Some(blocks) = &mut self.blocks {
            while let Some(part) = bytes.split_off(..blocks.room) {
                blocks.len += part.len();
                blocks.end(crc32c(std::mem::replace(&mut self.crc, SEED), part));
            }
            (blocks.len, blocks.room) = (blocks.len + bytes.len(), blocks.room - bytes.len());
        }
        self.crc = crc32c(self.crc, bytes);
    }

    /// Returns the checksum of the whole, and any offset with the checksums of its blocks.
    #[inline]
    pub(crate) fn finish(self) -> (u32, Option<(u64, Vec<u32>)>) {
        let Some(mut blocks) = self.blocks else { return (self.crc, None) };
        if blocks.len > 0 {
            blocks.end(self.crc);
        }
        (blocks.total, Some((blocks.offset, blocks.sums)))
    }
}

impl Blocks {
    fn end(&mut self, sum: u32) {
        self.sums.push(sum);
        (self.total, self.len, self.room) = (combine(self.total, sum, self.len), 0, PAGE);
    }
}

/// Computes CRC-32C as Ceph does: the result is the raw register, with no final inversion.
#[inline]
pub fn crc32c(seed: u32, bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() <= 256 && is_x86_feature_detected!("sse4.2") {
        // Four of a frame's five checksums are short, and the library takes 28 ns for each.
        #[allow(unsafe_code, reason = "the instruction is chosen at run time")]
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

    #[test]
    fn two_checksums_combine_to_that_of_both_parts() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in [0, 1, 7, PAGE - 1, PAGE, 3 * PAGE, 70_001] {
            let (crc, bytes) = (rng.u32(..), (0..len).map(|_| rng.u8(..)).collect::<Vec<_>>());
            assert_eq!(combine(crc, crc32c(SEED, &bytes), len), crc32c(crc, &bytes), "{len}");
        }
    }
}
