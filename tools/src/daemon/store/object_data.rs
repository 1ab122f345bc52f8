//! Stores an object's bytes in blocks, so that an operation's cost depends on its own size and not
//! on the object's.

use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use osd_net::Payload;
use osd_net::osd::Errno;
use smallvec::SmallVec;

use super::object::Data;

/// A small write may have to copy a whole block, which argues for small blocks. Over RDMA each
/// block of a reply is one READ, which argues for large ones.
pub(super) const BLOCK_SIZE: usize = 256 << 10;

/// A block of this size shares at most two of its pages with other allocations, so moving it would gain little.
const MOVED_BELOW: usize = 64 << 10;

/// The content of one object, in memory.
#[derive(Clone, Default)]
pub(super) struct ObjectData {
    /// Each entry holds the start of its block, and the rest of the block reads as zeros. The first
    /// entry is inline, which saves a cache miss for a small object.
    blocks: SmallVec<[Bytes; 1]>,
    len: usize,
}

impl Data for ObjectData {
    fn len(&self) -> usize {
        self.len
    }

    /// A whole block is shared with the result. A part of one is copied, since sharing it would keep the whole block
    /// alive.
    fn read(&self, range: Range<usize>) -> Result<Payload, Errno> {
        let mut output = Payload::new();
        for (index, part) in split_by_block(range.start..range.end.min(self.len)) {
            let block = &self.blocks[index];
            let stored = &block[part.start.min(block.len())..part.end.min(block.len())];
            let is_whole = stored.len() == block.len();
            output.push(if is_whole { block.clone() } else { Bytes::copy_from_slice(stored) });
            output.append(zeros(part.len() - stored.len()));
        }
        Ok(output)
    }

    fn write(&mut self, offset: usize, data: &Payload) {
        let end = offset + data.len();
        if end > self.len {
            self.extend_to(end);
        }
        let (mut chunks, mut chunk) = (data.chunks(), &[][..]);
        for (index, part) in split_by_block(offset..end) {
            let mut block = into_writable(std::mem::take(&mut self.blocks[index]), &part);
            let mut at = part.start;
            while at < part.end {
                if chunk.is_empty() {
                    chunk = chunks.next().expect("the data fills its range");
                }
                let piece;
                (piece, chunk) = chunk.split_at(chunk.len().min(part.end - at));
                let (overwritten, appended) = piece.split_at(piece.len().min(block.len() - at));
                block[at..][..overwritten.len()].copy_from_slice(overwritten);
                block.extend_from_slice(appended);
                at += piece.len();
            }
            self.blocks[index] = block.into();
        }
    }

    /// Unless the object shrinks, its blocks are reused.
    fn replace(&mut self, data: &Payload) {
        if data.len() < self.len {
            *self = Self::default();
        }
        self.write(0, data);
    }

    fn resize(&mut self, len: usize) {
        if len >= self.len {
            return self.extend_to(len);
        }
        self.blocks.truncate(len.div_ceil(BLOCK_SIZE));
        self.blocks.shrink_to_fit();
        if let Some(last) = self.blocks.get_mut(len / BLOCK_SIZE) {
            // The copy frees the part that is cut off.
            *last = Bytes::copy_from_slice(&last[..last.len().min(len % BLOCK_SIZE)]);
        }
        self.len = len;
    }

    fn reallocated(&self) -> Self {
        let moved = |it: &Bytes| {
            if it.len() < MOVED_BELOW { Bytes::copy_from_slice(it) } else { it.clone() }
        };
        Self { blocks: self.blocks.iter().map(moved).collect(), len: self.len }
    }

    fn work_at(&self, offset: u64) -> u64 {
        let (index, within) = ((offset / BLOCK_SIZE as u64) as usize, offset as usize % BLOCK_SIZE);
        let block = self.blocks.get(index).filter(|block| !block.is_empty());
        let stored = block.map_or(0, Bytes::len);
        let copied = if block.is_none_or(Bytes::is_unique) { 0 } else { stored };
        let new_blocks = index.saturating_sub(self.blocks.len()).min(BLOCK_SIZE);
        (copied + within.saturating_sub(stored) + new_blocks * size_of::<Bytes>()) as u64
    }
}

impl ObjectData {
    fn extend_to(&mut self, len: usize) {
        let count = len.div_ceil(BLOCK_SIZE);
        self.blocks.reserve_exact(count - self.blocks.len());
        self.blocks.resize(count, Bytes::new());
        self.len = len;
    }
}

/// Yields the index of each block that `range` touches, with the range within that block.
fn split_by_block(range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let Range { start, end } = range;
    let indexes = if start < end { start / BLOCK_SIZE..end.div_ceil(BLOCK_SIZE) } else { 0..0 };
    indexes.map(move |index| {
        (
            index,
            start.saturating_sub(index * BLOCK_SIZE)..(end - index * BLOCK_SIZE).min(BLOCK_SIZE),
        )
    })
}

/// Prepares a block for a write to `part`: pads it with zeros up to the start, and reserves room up
/// to the end. The block is copied only if a reply still shares it and some of its bytes remain.
fn into_writable(block: Bytes, part: &Range<usize>) -> Vec<u8> {
    let is_replaced = part.start == 0 && part.end >= block.len();
    let mut block = if is_replaced && !block.is_unique() { Vec::new() } else { Vec::from(block) };
    if block.len() < part.end {
        block.reserve_exact(part.end - block.len());
        block.resize(block.len().max(part.start), 0);
    }
    block
}

/// Returns `len` zeros. They all point into one static buffer, so they take no memory.
pub(super) fn zeros(len: usize) -> Payload {
    static ZEROS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; 1 << 20]);
    let zeros: &'static [u8] = &ZEROS;
    (0..len)
        .step_by(zeros.len())
        .map(|at| Bytes::from_static(&zeros[..zeros.len().min(len - at)]))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_behaves_as_one_buffer_and_no_write_changes_an_earlier_read() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut content, mut model, mut reads) = (ObjectData::default(), Vec::new(), Vec::new());
        for step in 0..300 {
            let mut random_offset =
                || rng.usize(..3) * BLOCK_SIZE + [0, 1, 5000, BLOCK_SIZE - 1][rng.usize(..4)];
            let (offset, len, cut) = (random_offset(), random_offset(), random_offset());
            let bytes = Bytes::from(vec![step as u8; len]);
            let data = [bytes.slice(..cut.min(len)), bytes.slice(cut.min(len)..)];
            match rng.u8(..8) {
                0 => {
                    content.replace(&data.into_iter().collect());
                    model = bytes.to_vec();
                }
                1 => {
                    content.resize(len);
                    model.resize(len, 0);
                }
                2..5 => {
                    content.write(offset, &data.into_iter().collect());
                    model.resize(model.len().max(offset + len), 0);
                    model[offset..][..len].copy_from_slice(&bytes);
                }
                _ => {
                    let expected = model.iter().skip(offset).take(len).copied();
                    reads.push((
                        content.read(offset..offset + len).unwrap(),
                        expected.collect::<Vec<_>>(),
                    ));
                }
            }
            assert_eq!(content.len(), model.len());
        }
        assert!(reads.into_iter().all(|(read, expected)| read.to_vec() == expected));
    }

    #[test]
    fn a_small_write_far_into_an_object_takes_one_block() {
        let mut content = ObjectData::default();
        content.write((128 << 20) - 4096, &vec![1; 4096].into());
        assert_eq!(content.blocks.iter().map(Bytes::len).sum::<usize>(), BLOCK_SIZE);
    }
}
