//! The buffers that a thread reads, seals and opens into. Payloads are slices of them.
//!
//! One byte that is kept keeps its whole chunk alive. So short data is shared only if it lies in one
//! of the thread's few *permanent* chunks, which are never freed anyway, and is copied otherwise.
//! Copying all of it costs a tenth of the rate at 4 KiB.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;

use bytes::BytesMut;

/// Small enough to be checksummed from the cache that the read has just filled.
pub const CHUNK: usize = 256 << 10;

/// The spare capacity that [`Pool::take`] gives at least.
pub const MIN_ROOM: usize = 32 << 10;

/// Shorter data is copied out of any chunk but a permanent one.
pub const SHARE_FROM: usize = 32 << 10;

/// A thread waits for at most this many chunks to come back from the embedder.
const POOLED_CHUNKS: usize = 128;

/// How many of them outlast a [`trim`].
const SPARE_CHUNKS: usize = 4;

/// How many permanent chunks each pool may have.
const PERMANENT_CHUNKS: usize = 8;

struct Permanent {
    addresses: Range<usize>,
    /// Its unused end, unless that has been taken.
    end: Option<BytesMut>,
}

thread_local! {
    static PERMANENT: [RefCell<Vec<Permanent>>; 2] = Default::default();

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

/// Whether `bytes` lie in one of this thread's permanent chunks.
pub fn is_permanent(bytes: &[u8]) -> bool {
    let address = bytes.as_ptr().addr();
    let contains = |chunk: &Permanent| chunk.addresses.contains(&address);
    PERMANENT.with(|pools| pools.iter().any(|pool| pool.borrow().iter().any(contains)))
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
    ///
    /// If less than [`MIN_ROOM`] is wanted, it must be given back before the pool is used again.
    pub fn take(self, wanted: usize) -> BytesMut {
        if wanted < MIN_ROOM
            && let Some(chunk) = self.take_permanent()
        {
            return chunk;
        }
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

    fn take_permanent(self) -> Option<BytesMut> {
        self.with_permanent(|pool| {
            let is_usable = |end: &mut BytesMut| end.try_reclaim(CHUNK) || has_room(end);
            let end = pool.iter_mut().find_map(|chunk| chunk.end.take_if(is_usable));
            if end.is_some() || pool.len() == PERMANENT_CHUNKS {
                return end;
            }
            let chunk = BytesMut::with_capacity(CHUNK);
            let start = chunk.as_ptr().addr();
            pool.push(Permanent { addresses: start..start + CHUNK, end: None });
            Some(chunk)
        })
    }

    pub fn give_back(self, mut chunk: BytesMut) {
        chunk.clear();
        let taken = self.with_permanent(|pool| pool.iter().position(|it| it.end.is_none()));
        if let Some(index) = taken {
            return self.with_permanent(|pool| pool[index].end = Some(chunk));
        }
        self.with(|pool| {
            if pool.len() == POOLED_CHUNKS {
                pool.pop_front();
            }
            pool.push_back(chunk);
        });
    }

    fn with_permanent<T>(self, work: impl FnOnce(&mut Vec<Permanent>) -> T) -> T {
        PERMANENT.with(|pools| work(&mut pools[self as usize].borrow_mut()))
    }

    fn with<T>(self, work: impl FnOnce(&mut VecDeque<BytesMut>) -> T) -> T {
        POOLS.with(|pools| work(&mut pools[self as usize].borrow_mut()))
    }
}
