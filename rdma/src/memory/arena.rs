use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use osd_net_msgr::driver::{Block, Pool};
use parking_lot::Mutex;

use super::{Extent, Span};

/// Lends out an extent as buffers, first fit, in whole grains.
pub struct Arena {
    extent: Extent,
    grain: usize,
    reserve: usize,
    free_bytes: AtomicUsize,
    state: Mutex<State>,
}

struct State {
    /// In order, and never adjacent.
    free: Vec<Range<usize>>,
    waiting: Vec<Waker>,
}

/// The sole right to some bytes of an arena. They go back on drop, and hold what they last held.
pub struct Buffer {
    arena: Arc<Arena>,
    range: Range<usize>,
    len: usize,
}

impl Arena {
    /// An arena over as many grains as fit in `extent`.
    pub fn new(extent: Extent, grain: usize) -> Arc<Self> {
        Self::with_reserve(0, extent, grain)
    }

    /// The same, but only [`take_reserved`](Self::take_reserved) gets the last `reserve` bytes.
    pub fn with_reserve(reserve: usize, extent: Extent, grain: usize) -> Arc<Self> {
        let size = extent.size() / grain * grain;
        let state = State { free: std::iter::once(0..size).collect(), waiting: Vec::new() };
        Arc::new(Self { extent, grain, reserve, free_bytes: size.into(), state: Mutex::new(state) })
    }

    /// How many bytes it has in all.
    pub fn size(&self) -> usize {
        self.extent.size() / self.grain * self.grain
    }

    /// How many are not lent out.
    pub fn free_bytes(&self) -> usize {
        self.free_bytes.load(Ordering::Relaxed)
    }

    /// A buffer of `len` bytes. If there is no room, `waker` is woken when there may be.
    pub fn take(self: &Arc<Self>, len: usize, waker: Option<&Waker>) -> Option<Buffer> {
        self.take_leaving(self.reserve, len, waker)
    }

    /// A buffer of `len` bytes, from the reserve if need be.
    pub fn take_reserved(self: &Arc<Self>, len: usize) -> Option<Buffer> {
        self.take_leaving(0, len, None)
    }

    fn take_leaving(
        self: &Arc<Self>,
        reserve: usize,
        len: usize,
        waker: Option<&Waker>,
    ) -> Option<Buffer> {
        let size = len.max(1).checked_next_multiple_of(self.grain)?;
        let mut state = self.state.lock();
        let allowed = size <= self.free_bytes().saturating_sub(reserve);
        let Some(at) = state.free.iter().position(|range| allowed && range.len() >= size) else {
            let known = |waker: &&Waker| state.waiting.iter().any(|it| it.will_wake(waker));
            let new = waker.filter(|waker| !known(waker)).cloned();
            state.waiting.extend(new);
            return None;
        };
        let start = state.free[at].start;
        state.free[at].start += size;
        if state.free[at].is_empty() {
            state.free.remove(at);
        }
        self.free_bytes.fetch_sub(size, Ordering::Relaxed);
        Some(Buffer { arena: self.clone(), range: start..start + size, len })
    }

    fn give_back(&self, mut range: Range<usize>) {
        self.free_bytes.fetch_add(range.len(), Ordering::Relaxed);
        let mut state = self.state.lock();
        let free = &mut state.free;
        let at = free.partition_point(|other| other.start < range.start);
        if free.get(at).is_some_and(|next| next.start == range.end) {
            range.end = free.remove(at).end;
        }
        match free[..at].last_mut() {
            Some(previous) if previous.end == range.start => previous.end = range.end,
            _ => free.insert(at, range),
        }
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        waiting.into_iter().for_each(Waker::wake);
    }
}

impl Pool for Arena {
    fn allocate(self: Arc<Self>, len: usize) -> Option<Box<dyn Block>> {
        Some(Box::new(self.take(len, None)?))
    }
}

impl Buffer {
    /// Shortens it, and keeps its room.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Its bytes as a device names them.
    pub fn span(&self) -> Span {
        Span { addr: self.start().expose_provenance() as u64, len: self.len as u32 }
    }

    fn start(&self) -> *mut u8 {
        self.arena.extent.at(self.range.start)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the arena lends each range to one buffer, and keeps it mapped. A queue owns a
        // buffer for as long as a device may write to it, and does not look at it meanwhile.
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
        self.arena.give_back(self.range.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Region;

    #[test]
    fn buffers_never_overlap_and_all_room_comes_back() {
        let arena = Arena::new(Region::map(1 << 16).unwrap().1, 256);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut held: Vec<(Buffer, u8)> = Vec::new();
        for _ in 0..20_000 {
            if let Some(mut buffer) = arena.take(rng.usize(..5000), None) {
                let mark = rng.u8(..);
                buffer.fill(mark);
                held.push((buffer, mark));
            }
            while !held.is_empty() && rng.u8(..5) < 2 {
                let (buffer, mark) = held.swap_remove(rng.usize(..held.len()));
                assert!(buffer.iter().all(|byte| *byte == mark));
            }
        }
        held.clear();
        assert_eq!(arena.take(1 << 16, None).map(|all| all.len()), Some(1 << 16));
    }
}
