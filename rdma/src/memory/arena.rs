//! An allocator of buffers in registered memory.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use osd_net_msgr::PooledBuffer;
use osd_net_msgr::transport::BufferPool;
use parking_lot::Mutex;

use super::region::Extent;
use super::sge::Sge;

/// A first-fit allocator over one [`Extent`]. It never grows.
pub struct Arena {
    extent: Extent,
    /// Every allocation is rounded up to a multiple of this many bytes.
    granularity: usize,
    /// The bytes that only [`alloc_reserved`](Self::alloc_reserved) may use.
    reserve: usize,
    free_bytes: AtomicUsize,
    state: Mutex<State>,
}

struct State {
    /// The free ranges, sorted by offset. Adjacent ranges are always merged.
    free_list: Vec<Range<usize>>,
    /// The tasks whose allocation failed. The next free wakes all of them.
    waiters: Vec<Waker>,
}

impl Arena {
    /// Creates an arena that allocates from `extent` in multiples of `granularity` bytes.
    pub fn new(extent: Extent, granularity: usize) -> Arc<Self> {
        Self::with_reserve(extent, granularity, 0)
    }

    /// Creates an arena whose last `reserve` free bytes are kept for
    /// [`alloc_reserved`](Self::alloc_reserved).
    pub(crate) fn with_reserve(extent: Extent, granularity: usize, reserve: usize) -> Arc<Self> {
        let size = extent.size() / granularity * granularity;
        let state = State { free_list: std::iter::once(0..size).collect(), waiters: Vec::new() };
        let (free_bytes, state) = (size.into(), Mutex::new(state));
        Arc::new(Self { extent, granularity, reserve, free_bytes, state })
    }

    pub(crate) fn size(&self) -> usize {
        self.extent.size() / self.granularity * self.granularity
    }

    pub(crate) fn free_bytes(&self) -> usize {
        self.free_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.size() - self.free_bytes()
    }

    /// Allocates a buffer of `len` bytes, which still holds what its last user wrote.
    ///
    /// Returns `None` if there is no room. `waker` is then woken when any buffer is freed.
    pub fn alloc(self: &Arc<Self>, len: usize, waker: Option<&Waker>) -> Option<Buffer> {
        self.alloc_leaving(self.reserve, len, waker)
    }

    /// Allocates a buffer of `len` bytes, from the reserve if necessary.
    pub(crate) fn alloc_reserved(self: &Arc<Self>, len: usize) -> Option<Buffer> {
        self.alloc_leaving(0, len, None)
    }

    /// Allocates only if at least `keep_free` bytes stay free afterwards.
    fn alloc_leaving(
        self: &Arc<Self>,
        keep_free: usize,
        len: usize,
        waker: Option<&Waker>,
    ) -> Option<Buffer> {
        let size = len.max(1).checked_next_multiple_of(self.granularity)?;
        let mut state = self.state.lock();
        let State { free_list, waiters } = &mut *state;
        let allowed = size <= self.free_bytes().saturating_sub(keep_free);
        let Some(index) = free_list.iter().position(|range| allowed && range.len() >= size) else {
            if let Some(waker) = waker
                && !waiters.iter().any(|waiter| waiter.will_wake(waker))
            {
                waiters.push(waker.clone());
            }
            return None;
        };
        let start = free_list[index].start;
        free_list[index].start += size;
        if free_list[index].is_empty() {
            free_list.remove(index);
        }
        self.free_bytes.fetch_sub(size, Ordering::Relaxed);
        Some(Buffer { arena: self.clone(), range: start..start + size, len })
    }

    fn free(&self, mut range: Range<usize>) {
        self.free_bytes.fetch_add(range.len(), Ordering::Relaxed);
        let mut state = self.state.lock();
        let free_list = &mut state.free_list;
        let index = free_list.partition_point(|other| other.start < range.start);
        if free_list.get(index).is_some_and(|next| next.start == range.end) {
            range.end = free_list.remove(index).end;
        }
        match free_list[..index].last_mut() {
            Some(previous) if previous.end == range.start => previous.end = range.end,
            _ => free_list.insert(index, range),
        }
        let waiters = std::mem::take(&mut state.waiters);
        drop(state);
        waiters.into_iter().for_each(Waker::wake);
    }
}

impl BufferPool for Arena {
    fn allocate(self: Arc<Self>, len: usize) -> Option<Box<dyn PooledBuffer>> {
        Some(Box::new(self.alloc(len, None)?))
    }
}

/// Exclusive ownership of some bytes of an [`Arena`]. Dropping the buffer frees them.
pub struct Buffer {
    arena: Arc<Arena>,
    /// The allocation as offsets into the extent. Rounding can make it longer than `len`.
    range: Range<usize>,
    len: usize,
}

impl Buffer {
    /// Shortens the buffer. The whole allocation stays in use until the drop.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Returns the buffer's address and length, for a work request.
    pub fn sge(&self) -> Sge {
        Sge { addr: self.start().expose_provenance() as u64, length: self.len as u32 }
    }

    fn start(&self) -> *mut u8 {
        self.arena.extent.ptr_at(self.range.start)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the arena gives each range to one buffer, and keeps it mapped. While a device may
        // write to a buffer, a queue pair owns that buffer and does not read it.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` rules out any other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.arena.free(self.range.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::MemoryRegion;

    #[test]
    fn buffers_never_overlap_and_freed_ranges_merge() {
        let arena = Arena::new(MemoryRegion::map(1 << 16).unwrap().1, 256);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut held: Vec<(Buffer, u8)> = Vec::new();
        for _ in 0..20_000 {
            if let Some(mut buffer) = arena.alloc(rng.usize(..5000), None) {
                let pattern = rng.u8(..);
                buffer.fill(pattern);
                held.push((buffer, pattern));
            }
            while !held.is_empty() && rng.u8(..5) < 2 {
                let (buffer, pattern) = held.swap_remove(rng.usize(..held.len()));
                assert!(buffer.iter().all(|byte| *byte == pattern));
            }
        }
        held.clear();
        assert_eq!(arena.alloc(1 << 16, None).map(|whole| whole.len()), Some(1 << 16));
    }
}
