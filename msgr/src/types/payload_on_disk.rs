//! The methods of a [`Payload`] that take it to a disk and back: its alignment, and the checksums of its blocks.

use std::ops::Range;

use bytes::Bytes;

use super::crc::{self, SEED, Summer, crc32c};
use super::kept_sums::{BlockSums, blocks_of};
use super::pages::{PAGE, Pages};
use super::{DataSegment, PLACED_FROM, Payload};
use crate::perf;

impl Payload {
    /// The length of a block, which is the unit of alignment and of [checksums](Self::block_checksums).
    pub const BLOCK_LEN: usize = PAGE;

    /// Returns whether `O_DIRECT` can write the payload's whole blocks at `offset` from where they are. Each byte
    /// must lie as far into its page as into its block, and no block may be split between two buffers.
    ///
    /// A received payload of 32 KiB or more is aligned for its message's
    /// [`data_offset`](crate::Message::data_offset).
    pub fn is_aligned(&self, offset: u64) -> bool {
        let mut position = offset as usize % PAGE;
        self.chunks().enumerate().all(|(index, chunk)| {
            let start = std::mem::replace(&mut position, 0);
            position = (start + chunk.len()) % PAGE;
            chunk.as_ptr().addr() % PAGE == start && (index == 0 || start == 0)
        })
    }

    /// Returns the same bytes, [aligned](Self::is_aligned) for `offset`. They are copied only if they are not.
    #[must_use]
    pub fn aligned(self, offset: u64) -> Self {
        if self.is_aligned(offset) { self } else { self.aligned_copy(offset) }
    }

    pub(crate) fn aligned_copy(&self, offset: u64) -> Self {
        let mut copy = DataSegment::new((self.len(), offset), None, None);
        self.chunks().for_each(|chunk| copy.copy(chunk));
        let mut copy = copy.finish();
        copy.sums = self.sums.share();
        copy
    }

    /// Joins whole blocks with the parts of a block before and after them, which begin at `offset`. Where the blocks are
    /// aligned and have their checksums, so has the result.
    #[doc(hidden)]
    pub fn around_blocks(offset: u64, [head, blocks, tail]: [Self; 3]) -> Self {
        if head.is_empty() && tail.is_empty() {
            return blocks;
        }
        let (is_placed, is_summed) = (blocks.len() >= PLACED_FROM, blocks.sums.blocks().is_some());
        let (mut whole, mut sums) = (Self::new(), Vec::new());
        for (part, at) in
            [(head, offset), (blocks, 0), (tail, 0)].into_iter().filter(|it| !it.0.is_empty())
        {
            sums.extend(is_summed.then(|| part.block_checksums(at)).into_iter().flatten());
            whole.append(if is_placed && part.len() < PAGE { part.aligned(at) } else { part });
        }
        if is_summed {
            whole.sums = Default::default();
            whole.sums.set_blocks(BlockSums::new(offset, whole.len(), sums.into()));
        }
        whole
    }

    /// Copies `bytes` into one buffer that begins at a page boundary.
    #[doc(hidden)]
    pub fn copy_to_pages(bytes: &[u8]) -> Bytes {
        let mut pages = Pages::new(bytes.len());
        pages.as_mut().copy_from_slice(bytes);
        perf::add_copy(bytes.len());
        Bytes::from_owner(pages)
    }

    /// Returns a checksum for each block that the payload touches if it lies at `offset`. It covers only the payload's
    /// part of the first and the last block. Each is a CRC-32C as BlueStore keeps it: the seed is `!0`, and the result
    /// is not inverted.
    ///
    /// No byte is summed twice. A messenger that was asked for block checksums has made them while it checked the
    /// frame. Otherwise they are made now, and sending the payload then needs no pass of its own. So to verify what a
    /// disk has given, compare these with the stored ones, and send the payload.
    pub fn block_checksums(&self, offset: u64) -> Vec<u32> {
        let start = offset as usize % PAGE;
        if let Some(crc) =
            self.sums.crc().filter(|_| !self.is_empty() && start + self.len() <= PAGE)
        {
            return vec![crc];
        }
        let kept = self.sums.blocks().filter(|kept| kept.start % PAGE == start);
        let sums: Vec<_> = self.sum_blocks(start, kept).map(|(sum, _)| sum).collect();
        if self.sums.blocks().is_none() {
            self.sums.set_blocks(BlockSums::new(offset, self.len(), sums[..].into()));
        }
        sums
    }

    /// Takes the [checksums](Self::block_checksums) that a store has kept for the payload at `offset`, so that it is sent
    /// without being summed at all. Returns `None` if there is not one for each block.
    ///
    /// They are trusted. If one is wrong, a peer in crc mode takes the frame for corrupt each time that it is sent,
    /// and a peer in secure mode notices nothing. So use this only for bytes that have been verified.
    pub fn with_block_checksums(mut self, offset: u64, checksums: &[u32]) -> Option<Self> {
        let start = offset as usize % PAGE;
        if checksums.len() != blocks_of(start..start + self.len()).count() {
            return None;
        }
        self.sums = Default::default();
        self.sums.set_blocks(BlockSums::new(offset, self.len(), checksums.into()));
        Some(self)
    }

    /// Returns the checksum of the whole, which a frame needs.
    #[inline]
    pub(crate) fn crc(&self) -> u32 {
        self.sums.crc().unwrap_or_else(|| {
            let crc = match self.sums.blocks() {
                Some(kept) => self
                    .sum_blocks(kept.start, Some(kept))
                    .fold(SEED, |crc, (sum, len)| crc::combine(crc, sum, len)),
                None => {
                    let mut summer = Summer::new(None);
                    self.chunks().for_each(|chunk| summer.update(chunk));
                    summer.finish().0
                }
            };
            self.sums.set_crc(crc);
            crc
        })
    }

    /// Keeps the checksums that were made while the payload arrived.
    #[inline]
    pub(crate) fn keep_sums(&self, summer: Summer) {
        let (crc, blocks) = summer.finish();
        self.sums.set_crc(crc);
        if let Some((offset, sums)) = blocks {
            self.sums.set_blocks(BlockSums::new(offset, self.len(), sums.into()));
        }
    }

    /// Yields the checksum and the length of each block. It reads only those for which `kept` has none.
    fn sum_blocks<'a>(
        &'a self,
        start: usize,
        kept: Option<&'a BlockSums>,
    ) -> impl Iterator<Item = (u32, usize)> + 'a {
        let start = kept.map_or(start, |kept| kept.start);
        let (mut chunks, mut chunk) = (self.chunks(), &[][..]);
        blocks_of(start..start + self.len()).map(move |block: Range<usize>| {
            let known = kept.and_then(|kept| kept.get(block.clone()));
            let (mut sum, mut left) = (SEED, block.len());
            while left > 0 {
                if chunk.is_empty() {
                    chunk = chunks.next().expect("the blocks are as long as the payload");
                }
                let part;
                (part, chunk) = chunk.split_at(chunk.len().min(left));
                left -= part.len();
                if known.is_none() {
                    perf::add_checksum(part.len());
                    sum = crc32c(sum, part);
                }
            }
            (known.unwrap_or(sum), block.len())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sums_by_definition(payload: &Payload, offset: u64) -> Vec<u32> {
        let (bytes, start) = (payload.to_vec(), offset as usize % PAGE);
        let sum = |it: Range<usize>| crc32c(SEED, &bytes[it.start - start..it.end - start]);
        blocks_of(start..start + bytes.len()).map(sum).collect()
    }

    #[test]
    fn no_sequence_of_changes_leaves_a_stale_checksum() {
        let (mut rng, mut payloads) = (fastrand::Rng::with_seed(1), vec![Payload::new(); 4]);
        for step in 0..3000 {
            let (one, other) = (rng.usize(..4), rng.usize(..4));
            let len = rng.choice([0, 1, 700, PAGE, 3 * PAGE, 40_001, 16 * PAGE]).unwrap();
            let offset = rng.choice([0, 0, 0, 700, 4095]).unwrap();
            match rng.u8(..9) {
                0 | 1 => payloads[one].push((0..len).map(|_| rng.u8(..)).collect()),
                2 => payloads[one] = payloads[other].clone(),
                3 => payloads[other] = payloads[one].take_front(len),
                4 => _ = payloads[one].take_front(2 * len),
                5 => payloads[one] = payloads[one].clone().aligned(offset),
                6 => {
                    let sums = sums_by_definition(&payloads[one], offset);
                    let stored = Payload::from(payloads[one].to_vec());
                    payloads[one] = stored.with_block_checksums(offset, &sums).unwrap();
                }
                _ => {
                    let front = payloads[other].clone().take_front(len);
                    payloads[one].append(front);
                }
            }
            let payload = &payloads[rng.usize(..4)];
            if rng.bool() {
                assert_eq!(payload.crc(), crc32c(SEED, &payload.to_vec()), "step {step}");
            } else {
                let expected = sums_by_definition(payload, offset);
                assert_eq!(payload.block_checksums(offset), expected, "step {step}");
            }
        }
    }

    #[test]
    fn kept_checksums_survive_clones_cuts_and_short_additions() {
        // Wrong checksums show that the bytes were not summed again.
        let payload = Payload::from(vec![7; 32 * PAGE]);
        assert!(payload.clone().with_block_checksums(1, &[5; 32]).is_none());
        let mut rest = payload.with_block_checksums(0, &[5; 32]).unwrap().clone();
        let front = rest.take_front(10 * PAGE + 1);
        assert_eq!(front.block_checksums(0)[..10], [5; 10]);
        assert_eq!(rest.block_checksums(1)[1..], [5; 21]);
        let mut reply = Payload::from("extents");
        reply.append(rest.clone());
        assert_eq!(reply.crc(), crc::combine(crc32c(SEED, b"extents"), rest.crc(), rest.len()));
        assert_ne!(reply.crc(), crc32c(SEED, &reply.to_vec()));
    }

    #[test]
    fn a_clone_sums_for_its_original() {
        let original = Payload::from(vec![7; PAGE]);
        assert_eq!(Some(original.clone().crc()), original.sums.crc());
    }

    #[test]
    fn alignment_needs_whole_blocks_in_each_buffer() {
        let pages = Payload::copy_to_pages(&[1; 4 * PAGE]);
        let cut_at = |start, cut| Payload::from_iter([pages.slice(start..cut), pages.slice(cut..)]);
        assert!(cut_at(0, PAGE).is_aligned(8192) && cut_at(5, PAGE).is_aligned(5));
        for (payload, offset) in [(cut_at(0, 512), 0), (cut_at(5, PAGE), 0), (cut_at(0, PAGE), 5)] {
            assert!(!payload.is_aligned(offset));
            let aligned = payload.clone().aligned(offset);
            assert!(aligned.is_aligned(offset) && aligned == payload);
        }
    }
}
