//! How a transport reads into its worker's chunks. An idle connection holds none.

use std::task::Poll;

use bytes::{Bytes, BytesMut};

use crate::Error;
use crate::wire::chunks::{self, Pool, has_room};

/// One transport's use of its worker's buffers.
#[derive(Default)]
pub struct ReadBuffer {
    /// The chunk that a long payload is trickling into.
    filling: Option<BytesMut>,
}

impl ReadBuffer {
    /// The spare capacity that `read` can count on.
    pub const MIN_ROOM: usize = chunks::MIN_ROOM;

    /// Whether it holds bytes that it has not given yet.
    pub fn is_filling(&self) -> bool {
        self.filling.is_some()
    }

    /// Gives the bytes that `read` appends. If many are `wanted` it holds on to a chunk until
    /// that is full, so that a payload isn't scattered among other connections' bytes.
    pub fn poll_fill(
        &mut self,
        wanted: usize,
        mut read: impl FnMut(&mut BytesMut) -> Poll<Result<(), Error>>,
    ) -> Poll<Result<Bytes, Error>> {
        let mut chunk = self.filling.take().unwrap_or_else(|| Pool::Reads.take());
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
        Pool::Reads.give_back(chunk);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::chunks::CHUNK;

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
