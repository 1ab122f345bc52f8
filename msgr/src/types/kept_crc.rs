//! The checksum that a payload keeps, so that sending it again needs no second pass over its bytes.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A checksum that really has this value is computed each time, which does no harm.
const UNKNOWN: u32 = 0;

/// The checksum of one sequence of bytes, once that is known. Replace it when the bytes change.
#[derive(Default)]
pub(super) struct KeptCrc {
    own: AtomicU32,
    /// This is allocated only if a payload is cloned before its checksum is known.
    shared: OnceLock<Arc<AtomicU32>>,
}

impl KeptCrc {
    pub(super) const fn new() -> Self {
        Self { own: AtomicU32::new(UNKNOWN), shared: OnceLock::new() }
    }

    /// Returns the checksum, and calls `compute` only if that is not known yet.
    #[inline]
    pub(super) fn get_or_init(&self, compute: impl FnOnce() -> u32) -> u32 {
        self.known().unwrap_or_else(|| {
            let crc = compute();
            self.cell().store(crc, Relaxed);
            crc
        })
    }

    /// Returns the checksum for a clone of the bytes. If that is not known yet, the first of the two
    /// to compute it does so for both.
    #[inline]
    pub(super) fn share(&self) -> Self {
        match self.known() {
            Some(crc) => Self { own: crc.into(), ..Self::new() },
            None => {
                Self { shared: self.shared.get_or_init(Arc::default).clone().into(), ..Self::new() }
            }
        }
    }

    #[inline]
    fn known(&self) -> Option<u32> {
        Some(self.cell().load(Relaxed)).filter(|crc| *crc != UNKNOWN)
    }

    #[inline]
    fn cell(&self) -> &AtomicU32 {
        self.shared.get().map_or(&self.own, |shared| shared)
    }
}
