//! Memory that begins at a page boundary, which is what `O_DIRECT` needs.
//!
//! Each thread keeps the allocations that it has made for reuse, because the allocator would give them back to the
//! kernel, and faulting a page in again costs more than receiving it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::chunks::CHUNK;

/// Payloads are aligned to this many bytes, and have a checksum for each so many. It is the largest logical block of
/// any disk, and the size that Ceph uses for both.
pub(crate) const PAGE: usize = 4096;

/// A worker keeps this much for reuse, and [`trim`]s it from time to time. Any other thread keeps the second amount.
const WORKER_SPARE_BYTES: usize = 32 << 20;
const OTHER_SPARE_BYTES: usize = 2 << 20;

thread_local! {
    static SPARE: Arc<Mutex<Spare>> = Arc::new(Spare::new(OTHER_SPARE_BYTES).into());
}

struct Spare {
    /// The allocations by their number of pages, latest last, since that is the likeliest to be in the cache.
    by_pages: [Vec<Vec<u8>>; CHUNK / PAGE + 1],
    free_bytes: usize,
}

impl Spare {
    fn new(free_bytes: usize) -> Self {
        Self { by_pages: [const { Vec::new() }; _], free_bytes }
    }
}

/// Frees what the calling worker has kept.
pub(crate) fn trim() {
    let _kept = SPARE.with(|it| std::mem::replace(&mut *it.lock(), Spare::new(WORKER_SPARE_BYTES)));
}

/// An aligned buffer, which may still hold what its last user wrote. It can be dropped on any thread.
pub(crate) struct Pages {
    /// This has one page more than is used, so that it contains enough whole ones.
    allocation: Vec<u8>,
    len: usize,
    home: Weak<Mutex<Spare>>,
}

impl Pages {
    pub(crate) fn new(len: usize) -> Self {
        // Sizes are rounded up by at most an eighth, so that similar ones can share allocations.
        let exact = len.div_ceil(PAGE).max(1);
        let pages = exact.next_multiple_of(1 << exact.ilog2().saturating_sub(3));
        let reuse = |spare: &Arc<Mutex<Spare>>| {
            let Spare { by_pages, free_bytes } = &mut *spare.lock();
            let allocation = by_pages.get_mut(pages)?.pop();
            *free_bytes += allocation.as_ref().map_or(0, Vec::len);
            Some((allocation, Arc::downgrade(spare)))
        };
        let (allocation, home) = SPARE.try_with(reuse).ok().flatten().unwrap_or_default();
        Self { allocation: allocation.unwrap_or_else(|| vec![0; (pages + 1) * PAGE]), len, home }
    }

    /// Returns the memory that the buffer keeps alive.
    pub(crate) fn footprint(&self) -> usize {
        self.allocation.len()
    }
}

/// Returns how many bytes of `memory` lie before its first page boundary.
pub(super) fn bytes_before_page(memory: &[u8]) -> usize {
    memory.as_ptr().addr().wrapping_neg() % PAGE
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        &self.allocation[bytes_before_page(&self.allocation)..][..self.len]
    }
}

impl AsMut<[u8]> for Pages {
    fn as_mut(&mut self) -> &mut [u8] {
        let start = bytes_before_page(&self.allocation);
        &mut self.allocation[start..][..self.len]
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        let (Spare { by_pages, free_bytes }, size) = (&mut *home.lock(), self.allocation.len());
        if let Some(left) = free_bytes.checked_sub(size) {
            *free_bytes = left;
            by_pages[size / PAGE - 1].push(std::mem::take(&mut self.allocation));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_length_is_aligned_and_wastes_little() {
        for len in (0..600_000).step_by(997) {
            let pages = Pages::new(len);
            assert_eq!((bytes_before_page(pages.as_ref()), pages.as_ref().len()), (0, len));
            assert!(pages.footprint() <= len + len / 8 + 3 * PAGE, "{len}");
        }
    }

    #[test]
    fn memory_returns_to_its_thread_up_to_a_limit() {
        let held: Vec<_> = (0..100).map(|_| Pages::new(CHUNK)).collect();
        let first = held[0].as_ref().as_ptr().addr();
        std::thread::spawn(move || drop(held)).join().unwrap();
        let kept = SPARE.with(|spare| spare.lock().by_pages[CHUNK / PAGE].len());
        assert_eq!(kept, OTHER_SPARE_BYTES / (CHUNK + PAGE));
        let again: Vec<_> = (0..kept).map(|_| Pages::new(CHUNK)).collect();
        assert_eq!(again[kept - 1].as_ref().as_ptr().addr(), first);
    }
}
