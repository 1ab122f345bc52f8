//! Reads into the chunks of the current worker. An idle connection holds no chunk.

use std::task::Poll;

use bytes::{Bytes, BytesMut};

use crate::Error;
use crate::types::chunks::{self, CHUNK, ChunkPool, has_room};

/// The bytes that one transport has received, and has not returned yet.
#[derive(Default)]
pub struct ReadBuffer {
    /// The chunk that a long payload is being read into.
    filling: Option<BytesMut>,
    /// The bytes that were in that chunk, after an [`unshare`](Self::unshare).
    copied: Vec<u8>,
}

impl ReadBuffer {
    /// The closure of [`poll_fill`](Self::poll_fill) gets at least this much spare capacity.
    pub(crate) const MIN_ROOM: usize = chunks::MIN_ROOM;

    /// Returns whether the buffer holds bytes that it has not returned yet.
    pub fn is_filling(&self) -> bool {
        self.footprint() > 0
    }

    /// Returns the memory that those bytes keep alive.
    pub fn footprint(&self) -> usize {
        if self.filling.is_some() { CHUNK } else { self.copied.len() }
    }

    /// Returns how many bytes those are.
    pub fn gathered(&self) -> usize {
        self.filling.as_ref().map_or(self.copied.len(), BytesMut::len)
    }

    /// Gives the chunk back until the next read, at the cost of two copies.
    pub fn unshare(&mut self) {
        if let Some(chunk) = self.filling.take() {
            self.copied = chunk.to_vec();
            ChunkPool::Reads.give_back(chunk);
        }
    }

    /// Returns the bytes that `read` appends to a chunk. If many are `wanted`, the chunk is kept
    /// until it is full, so that a payload is not scattered among other connections' bytes.
    pub fn poll_fill(
        &mut self,
        wanted: usize,
        mut read: impl FnMut(&mut BytesMut) -> Poll<Result<(), Error>>,
    ) -> Poll<Result<Bytes, Error>> {
        let mut chunk = self.filling.take().unwrap_or_else(|| {
            let resumed =
                if self.copied.is_empty() { 0 } else { self.copied.len() + Self::MIN_ROOM };
            let mut chunk = ChunkPool::Reads.take(wanted.max(resumed));
            chunk.extend_from_slice(&std::mem::take(&mut self.copied));
            chunk
        });
        let outcome = loop {
            let outcome = read(&mut chunk);
            let wants_more = wanted >= Self::MIN_ROOM && chunk.len() < wanted;
            match outcome {
                Poll::Ready(Ok(())) if wants_more && has_room(&chunk) => {}
                Poll::Pending if !chunk.is_empty() => {
                    self.filling = Some(chunk);
                    return Poll::Pending;
                }
                outcome => break outcome.map_ok(|()| chunk.split().freeze()),
            }
        };
        ChunkPool::Reads.give_back(chunk);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(buffer: &mut ReadBuffer, len: usize) -> Bytes {
        let append = |chunk: &mut BytesMut| {
            chunk.resize(chunk.len() + len, 1);
            Poll::Ready(Ok(()))
        };
        let Poll::Ready(Ok(bytes)) = buffer.poll_fill(0, append) else { panic!("not ready") };
        bytes
    }

    #[test]
    fn memory_is_reused_only_after_its_slices_are_dropped() {
        let mut buffer = ReadBuffer::default();
        let start = read(&mut buffer, 100).as_ptr();
        let kept = read(&mut buffer, CHUNK);
        assert_eq!(kept.as_ptr(), start);
        let other = read(&mut buffer, CHUNK);
        assert_ne!(other.as_ptr(), start);
        drop(kept);
        assert_eq!(read(&mut buffer, 100).as_ptr(), start);
    }
}
