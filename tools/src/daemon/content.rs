//! An object's bytes, in blocks, so that an operation costs what it touches.

use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use osd_net::Payload;
use smallvec::SmallVec;

/// The most that a small write may have to copy. Over RDMA each block is one READ.
const BLOCK: usize = 256 << 10;

#[derive(Default)]
pub struct Content {
    /// Each has the start of its block. The rest, up to `len`, reads as zeros. The first is
    /// inline, which spares an operation on a small object a cache miss.
    blocks: SmallVec<[Bytes; 1]>,
    len: usize,
}

impl Content {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whole blocks are shared with the reply. Parts are copied, or each would keep its block alive.
    pub fn read(&self, range: Range<usize>) -> Payload {
        let mut output = Payload::new();
        for (index, part) in by_block(range.start..range.end.min(self.len)) {
            let block = &self.blocks[index];
            let stored = &block[part.start.min(block.len())..part.end.min(block.len())];
            let is_whole = stored.len() == block.len();
            output.push(if is_whole { block.clone() } else { Bytes::copy_from_slice(stored) });
            output.append(zeros(part.len() - stored.len()));
        }
        output
    }

    pub fn write(&mut self, offset: usize, data: &Payload) {
        let end = offset + data.len();
        if end > self.len {
            self.resize(end);
        }
        let (mut chunks, mut chunk) = (data.chunks(), &[][..]);
        for (index, part) in by_block(offset..end) {
            let mut block = writable(std::mem::take(&mut self.blocks[index]), &part);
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

    /// Blocks that keep their length are written in place.
    pub fn replace(&mut self, data: &Payload) {
        if data.len() < self.len {
            *self = Self::default();
        }
        self.write(0, data);
    }

    fn resize(&mut self, len: usize) {
        let count = len.div_ceil(BLOCK);
        self.blocks.reserve_exact(count - self.blocks.len());
        self.blocks.resize(count, Bytes::new());
        self.len = len;
    }
}

/// Each block that `range` touches, and the range within it.
fn by_block(range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let Range { start, end } = range;
    let indexes = if start < end { start / BLOCK..end.div_ceil(BLOCK) } else { 0..0 };
    indexes.map(move |index| {
        (index, start.saturating_sub(index * BLOCK)..(end - index * BLOCK).min(BLOCK))
    })
}

/// The block, filled up to the start of `part` and with room for its end.
/// It is copied only if a reply shares it and some of it is to stay.
fn writable(block: Bytes, part: &Range<usize>) -> Vec<u8> {
    let is_replaced = part.start == 0 && part.end >= block.len();
    let mut block = if is_replaced && !block.is_unique() { Vec::new() } else { Vec::from(block) };
    if block.len() < part.end {
        block.reserve_exact(part.end - block.len());
        block.resize(block.len().max(part.start), 0);
    }
    block
}

/// They take no memory of their own.
pub fn zeros(len: usize) -> Payload {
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
    fn it_behaves_as_one_buffer_and_no_write_changes_an_earlier_read() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut content, mut model, mut reads) = (Content::default(), Vec::new(), Vec::new());
        for step in 0..300 {
            let mut place = || rng.usize(..3) * BLOCK + [0, 1, 5000, BLOCK - 1][rng.usize(..4)];
            let (offset, len, cut) = (place(), place(), place());
            let bytes = Bytes::from(vec![step as u8; len]);
            let data = [bytes.slice(..cut.min(len)), bytes.slice(cut.min(len)..)];
            match rng.u8(..8) {
                0 => {
                    content.replace(&data.into_iter().collect());
                    model = bytes.to_vec();
                }
                1..4 => {
                    content.write(offset, &data.into_iter().collect());
                    model.resize(model.len().max(offset + len), 0);
                    model[offset..][..len].copy_from_slice(&bytes);
                }
                _ => {
                    let expected = model.iter().skip(offset).take(len).copied();
                    reads.push((content.read(offset..offset + len), expected.collect::<Vec<_>>()));
                }
            }
            assert_eq!(content.len(), model.len());
        }
        assert!(reads.into_iter().all(|(read, expected)| read.to_vec() == expected));
    }

    #[test]
    fn a_small_write_far_into_an_object_takes_one_block() {
        let mut content = Content::default();
        content.write((128 << 20) - 4096, &vec![1; 4096].into());
        assert_eq!(content.blocks.iter().map(Bytes::len).sum::<usize>(), BLOCK);
    }
}
