//! The buffers that a thread reads, seals and opens into. Payloads are slices of them.

use std::cell::RefCell;
use std::collections::VecDeque;

use bytes::BytesMut;

/// Small enough to be checksummed from the cache that the read has just filled.
pub const CHUNK: usize = 256 << 10;

/// The spare capacity that [`Pool::take`] gives at least.
pub const MIN_ROOM: usize = 32 << 10;

/// Shorter data is copied out of its chunk, which it would otherwise keep alive.
pub const SHARE_FROM: usize = 32 << 10;

/// A thread waits for at most this many chunks to come back from the embedder.
const POOLED_CHUNKS: usize = 128;

/// How many of them outlast a [`trim`].
const SPARE_CHUNKS: usize = 4;

thread_local! {
    /// The unused ends of chunks, latest last. A chunk is whole again once its slices are dropped.
    static POOLS: [RefCell<VecDeque<BytesMut>>; 2] = Default::default();
}

/// There is one for each use, or plain text that is kept would keep its cipher text too.
#[derive(Clone, Copy)]
pub enum Pool {
    Reads,
    Ciphers,
}

pub fn has_room(chunk: &BytesMut) -> bool {
    chunk.capacity() - chunk.len() >= MIN_ROOM
}

/// Frees the chunks that a burst has left with this thread.
pub fn trim() {
    for pool in [Pool::Reads, Pool::Ciphers] {
        pool.with(|pool| drop(pool.drain(..pool.len().saturating_sub(SPARE_CHUNKS))));
    }
}

impl Pool {
    /// An empty buffer with room for `wanted` bytes, or a whole chunk: of those that will do, the
    /// one that is likeliest to be in the cache. So a long payload has its chunks to itself.
    pub fn take(self, wanted: usize) -> BytesMut {
        let room = wanted.clamp(MIN_ROOM, CHUNK);
        self.with(|pool| {
            let has_end =
                pool.back_mut().is_some_and(|it| it.try_reclaim(CHUNK) || it.capacity() >= room);
            let usable = if has_end {
                Some(pool.len() - 1)
            } else {
                pool.iter_mut().rposition(|it| it.try_reclaim(CHUNK))
            };
            usable.and_then(|at| pool.remove(at)).unwrap_or_else(|| BytesMut::with_capacity(CHUNK))
        })
    }

    pub fn give_back(self, mut chunk: BytesMut) {
        chunk.clear();
        self.with(|pool| {
            if pool.len() == POOLED_CHUNKS {
                pool.pop_front();
            }
            pool.push_back(chunk);
        });
    }

    fn with<T>(self, work: impl FnOnce(&mut VecDeque<BytesMut>) -> T) -> T {
        POOLS.with(|pools| work(&mut pools[self as usize].borrow_mut()))
    }
}
