//! The mapping that a device registers, and exclusive parts of it.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::sge::Sge;

/// A card needs one translation entry for each huge page only if the region begins with one.
const HUGE_PAGE: usize = 2 << 20;

/// An anonymous mapping that a device registers as one memory region (MR).
///
/// This type only keeps the mapping alive. The right to use its bytes belongs to [`Extent`]s.
pub struct MemoryRegion {
    /// The mapping is a huge page longer than the region, which leaves room to align `base`.
    mapping: *mut u8,
    base: *mut u8,
    len: usize,
}

// SAFETY: a region only owns the mapping, which any thread may unmap.
unsafe impl Send for MemoryRegion {}
// SAFETY: a shared region gives out nothing but its bounds.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Maps `len` zeroed bytes at a multiple of 2 MiB. Returns the region, and
    /// an extent that covers all of it.
    ///
    /// # Errors
    /// Fails if `mmap` or `madvise(MADV_DONTFORK)` fails.
    pub fn map(len: usize) -> io::Result<(Arc<Self>, Extent)> {
        let (access, padded) = (ProtFlags::READ | ProtFlags::WRITE, len + HUGE_PAGE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other.
        let mapping = unsafe { mm::mmap_anonymous(null_mut(), padded, access, MapFlags::PRIVATE) }?;
        let base = mapping.map_addr(|addr| addr.next_multiple_of(HUGE_PAGE));
        let region = Arc::new(Self { mapping: mapping.cast(), base: base.cast(), len });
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

    /// Has the kernel take the region's pages from this NUMA node while it has any. Call this before
    /// the region is registered.
    pub(crate) fn prefer_node(&self, node: u32) -> io::Result<()> {
        let nodes: libc::c_ulong = 1 << (node % libc::c_ulong::BITS);
        let mut mask = vec![0; (node / libc::c_ulong::BITS) as usize];
        mask.push(nodes);
        let (mode, bits) = (libc::MPOL_PREFERRED, 8 * size_of_val(&mask[..]) + 1);
        // SAFETY: the range is mapped, and the kernel reads one bit fewer of the mask than it is told.
        let status = unsafe {
            libc::syscall(libc::SYS_mbind, self.base, self.len, mode, mask.as_ptr(), bits, 0)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Returns the address of the region's first byte.
    pub fn base(&self) -> *mut u8 {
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
        let _ = unsafe { mm::munmap(self.mapping.cast(), self.len + HUGE_PAGE) };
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
