//! The buffers that transports read into. They belong to the worker, so an idle connection has
//! none, and the payloads that the handler gets are slices of them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::task::Poll;

use bytes::{Bytes, BytesMut};

use crate::Error;

/// Small enough to be checksummed from the cache that the read has just filled.
const CHUNK: usize = 256 << 10;

/// A worker waits for at most this many chunks to come back from the embedder.
const POOLED_CHUNKS: usize = 128;

thread_local! {
    static POOL: RefCell<Pool> = RefCell::default();
}

/// One transport's use of its worker's buffers.
#[derive(Default)]
pub struct ReadBuffer {
    /// The chunk that a long payload is trickling into.
    filling: Option<BytesMut>,
}

impl ReadBuffer {
    /// The spare capacity that `read` can count on.
    pub const MIN_ROOM: usize = 32 << 10;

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
        let mut chunk = self.filling.take().unwrap_or_else(|| POOL.with_borrow_mut(Pool::take));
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
        chunk.clear();
        POOL.with_borrow_mut(|pool| pool.give_back(chunk));
        outcome
    }
}

fn has_room(chunk: &BytesMut) -> bool {
    chunk.capacity() - chunk.len() >= ReadBuffer::MIN_ROOM
}

/// The unread ends of chunks, latest last. A chunk is whole again once its slices are dropped.
#[derive(Default)]
struct Pool(VecDeque<BytesMut>);

impl Pool {
    fn take(&mut self) -> BytesMut {
        let latest = self.0.len().wrapping_sub(1);
        let usable = if self.0.back_mut().is_some_and(|it| it.try_reclaim(CHUNK) || has_room(it)) {
            Some(latest)
        } else {
            self.0.iter_mut().position(|chunk| chunk.try_reclaim(CHUNK))
        };
        usable.and_then(|at| self.0.remove(at)).unwrap_or_else(|| BytesMut::with_capacity(CHUNK))
    }

    fn give_back(&mut self, chunk: BytesMut) {
        if self.0.len() == POOLED_CHUNKS {
            self.0.pop_front();
        }
        self.0.push_back(chunk);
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
