use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// One mapping, which a device registers whole. It gives no access to its bytes: [`Extent`]s do.
pub struct Region {
    base: *mut u8,
    len: usize,
}

// SAFETY: a region only owns the mapping, which any thread may unmap.
unsafe impl Send for Region {}
// SAFETY: a shared region gives out nothing but its bounds.
unsafe impl Sync for Region {}

/// Bytes as a device names them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The address of the first.
    pub addr: u64,
    /// How many.
    pub len: u32,
}

impl Span {
    /// The span of a slice, which must be under 4 GiB.
    pub fn of(bytes: &[u8]) -> Self {
        Self { addr: bytes.as_ptr().expose_provenance() as u64, len: bytes.len() as u32 }
    }
}

/// The sole right to a part of a region.
pub struct Extent {
    region: Arc<Region>,
    start: usize,
    len: usize,
}

impl Region {
    /// Maps `len` zeroed bytes. Gives the region and the right to all of it.
    pub fn map(len: usize) -> io::Result<(Arc<Self>, Extent)> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other.
        let base = unsafe { mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) }?;
        let region = Arc::new(Self { base: base.cast(), len });
        // A child must not share these pages. Our first write after a fork would move us to a
        // copy, and leave the device with the child's.
        // SAFETY: the range is the mapping just made, and the advice leaves its bytes alone.
        unsafe { mm::madvise(base, len, Advice::LinuxDontFork) }?;
        // Only a hint: large pages are quicker to pin, and spare the card's address cache.
        // SAFETY: as above.
        let _ = unsafe { mm::madvise(base, len, Advice::LinuxHugepage) };
        Ok((region.clone(), Extent { region, start: 0, len }))
    }

    /// The address of its first byte.
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether `span` lies within it.
    pub fn contains(&self, span: Span) -> bool {
        let offset = span.addr.wrapping_sub(self.base.addr() as u64);
        offset.checked_add(span.len.into()).is_some_and(|end| end <= self.len as u64)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: every extent and every registration holds the region, so none is left.
        let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
    }
}

impl Extent {
    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Splits off the first `len` bytes, or all if there are fewer.
    pub fn take(&mut self, len: usize) -> Extent {
        let len = len.min(self.len);
        let front = Extent { region: self.region.clone(), start: self.start, len };
        (self.start, self.len) = (self.start + len, self.len - len);
        front
    }

    /// The region that it is a part of.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The address of the byte at `offset`. The extent's owner decides who may use it.
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        debug_assert!(offset <= self.len);
        self.region.base.wrapping_add(self.start + offset)
    }
}
