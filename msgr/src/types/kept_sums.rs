//! The checksums that a payload keeps, so that sending or storing it needs no second pass over its bytes.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::pages::PAGE;

/// A checksum that really has this value is computed each time, which does no harm.
const UNKNOWN: u32 = 0;

/// The checksums of one sequence of bytes, once they are known. Replace it when the bytes change.
#[derive(Default)]
pub(super) struct KeptSums {
    own_crc: AtomicU32,
    /// This is allocated only for blocks, or if a payload is cloned before its checksum is known.
    shared: OnceLock<Arc<Shared>>,
}

#[derive(Default)]
struct Shared {
    crc: AtomicU32,
    blocks: OnceLock<BlockSums>,
}

/// The checksums of the blocks of a range of an object. A part of the payload that had them keeps all of them.
#[derive(Clone)]
pub(super) struct BlockSums {
    sums: Arc<[u32]>,
    /// The range, counted from the start of its first block.
    summed: Range<usize>,
    /// Where in that range the payload begins.
    pub(super) start: usize,
}

impl BlockSums {
    pub(super) fn new(offset: u64, len: usize, sums: Arc<[u32]>) -> Self {
        let start = offset as usize % PAGE;
        debug_assert_eq!(sums.len(), blocks_of(start..start + len).count());
        Self { sums, summed: start..start + len, start }
    }

    /// Returns the checksum of exactly these bytes of a block, if that is what was summed.
    pub(super) fn get(&self, bytes: Range<usize>) -> Option<u32> {
        let (index, Range { start, end }) = (bytes.start / PAGE, self.summed.clone());
        let is_same = bytes == (start.max(index * PAGE)..end.min((index + 1) * PAGE));
        is_same.then(|| self.sums[index])
    }

    /// Returns the sums for the rest of the payload, after its first `count` bytes.
    pub(super) fn after(&self, count: usize) -> Self {
        Self { start: self.start + count, ..self.clone() }
    }
}

/// Yields the part of each block that a range covers.
pub(super) fn blocks_of(Range { start, end }: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let indexes = if start < end { start / PAGE..end.div_ceil(PAGE) } else { 0..0 };
    indexes.map(move |index| start.max(index * PAGE)..end.min((index + 1) * PAGE))
}

impl KeptSums {
    pub(super) const fn new() -> Self {
        Self { own_crc: AtomicU32::new(UNKNOWN), shared: OnceLock::new() }
    }

    /// Returns the checksum of the whole.
    #[inline]
    pub(super) fn crc(&self) -> Option<u32> {
        let shared = || self.shared.get().map(|shared| shared.crc.load(Relaxed));
        let is_known = |crc: &u32| *crc != UNKNOWN;
        Some(self.own_crc.load(Relaxed)).filter(is_known).or_else(shared).filter(is_known)
    }

    #[inline]
    pub(super) fn set_crc(&self, crc: u32) {
        self.shared.get().map_or(&self.own_crc, |shared| &shared.crc).store(crc, Relaxed);
    }

    #[inline]
    pub(super) fn blocks(&self) -> Option<&BlockSums> {
        self.shared.get()?.blocks.get()
    }

    /// Keeps the checksums of the blocks, unless some are kept already.
    pub(super) fn set_blocks(&self, blocks: BlockSums) {
        let _ = self.shared.get_or_init(Arc::default).blocks.set(blocks);
    }

    /// Returns the checksums for a clone of the bytes. If none is known yet, the first of the two to compute them does
    /// so for both.
    #[inline]
    pub(super) fn share(&self) -> Self {
        let crc = self.own_crc.load(Relaxed);
        if crc == UNKNOWN {
            self.shared.get_or_init(Arc::default);
        }
        Self { own_crc: crc.into(), shared: self.shared.clone() }
    }
}
