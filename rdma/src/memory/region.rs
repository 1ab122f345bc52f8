//! The mapping that a device registers, and exclusive parts of it.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::sge::Sge;

/// An anonymous mapping that a device registers as one memory region (MR).
///
/// This type only keeps the mapping alive. The right to use its bytes belongs to [`Extent`]s.
pub struct MemoryRegion {
    base: *mut u8,
    len: usize,
}

// SAFETY: a region only owns the mapping, which any thread may unmap.
unsafe impl Send for MemoryRegion {}
// SAFETY: a shared region gives out nothing but its bounds.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Maps `len` zeroed bytes. Returns the region, and an extent that covers all of it.
    ///
    /// # Errors
    /// Fails if `mmap` or `madvise(MADV_DONTFORK)` fails.
    pub fn map(len: usize) -> io::Result<(Arc<Self>, Extent)> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other.
        let base = unsafe { mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) }?;
        let region = Arc::new(Self { base: base.cast(), len });
        // A child process must not share these pages. Copy-on-write would move this process to new
        // pages at its first write after a fork, while the device kept using the old ones.
        // SAFETY: the range is the mapping just made, and the advice does not change its bytes.
        unsafe { mm::madvise(base, len, Advice::LinuxDontFork) }?;
        // Huge pages are quicker to pin and need fewer entries in the card's translation cache.
        // They are optional, so a failure is ignored.
        // SAFETY: the range is the same mapping, and this advice does not change its bytes either.
        let _ = unsafe { mm::madvise(base, len, Advice::LinuxHugepage) };
        Ok((region.clone(), Extent { region, start: 0, len }))
    }

    pub(crate) fn base(&self) -> *mut u8 {
        self.base
    }

    /// Returns the region's length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Returns whether all of `sge` lies within the region.
    pub fn contains(&self, sge: Sge) -> bool {
        let offset = sge.addr.wrapping_sub(self.base.addr() as u64);
        offset.checked_add(sge.length.into()).is_some_and(|end| end <= self.len as u64)
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: every extent and every registration holds the region, so none is left.
        let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
    }
}

/// Exclusive ownership of a contiguous part of a [`MemoryRegion`].
pub struct Extent {
    region: Arc<MemoryRegion>,
    start: usize,
    len: usize,
}

impl Extent {
    pub(crate) fn size(&self) -> usize {
        self.len
    }

    /// Splits off the first `len` bytes, or all of them if there are fewer.
    pub(crate) fn split_to(&mut self, len: usize) -> Extent {
        let len = len.min(self.len);
        let front = Extent { region: self.region.clone(), start: self.start, len };
        (self.start, self.len) = (self.start + len, self.len - len);
        front
    }

    /// Returns the address of the byte at `offset`. The extent's owner decides who may use it.
    pub(crate) fn ptr_at(&self, offset: usize) -> *mut u8 {
        debug_assert!(offset <= self.len);
        self.region.base.wrapping_add(self.start + offset)
    }
}
