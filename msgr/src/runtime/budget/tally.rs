//! A part of the budget for which nobody queues: its users look at what is free, and wait for their own peers.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::ALLOWANCE;

pub(crate) struct Tally {
    pub limit: usize,
    held: AtomicUsize,
}

impl Tally {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: AtomicUsize::new(0) })
    }

    pub(crate) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }
}

/// The bytes that one holder has in a tally. They are given back on drop.
pub(crate) struct Charge {
    tally: Arc<Tally>,
    bytes: usize,
}

impl Charge {
    pub(crate) fn new(tally: &Arc<Tally>) -> Self {
        Self { tally: tally.clone(), bytes: 0 }
    }

    /// Sets the bytes that the holder has now. They are rounded down, so that small messages seldom touch a counter
    /// that workers share.
    #[inline]
    pub(crate) fn set(&mut self, bytes: usize) {
        let bytes = bytes - bytes % ALLOWANCE;
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes != before {
            let held = self.tally.held.fetch_add(bytes.wrapping_sub(before), Relaxed);
            debug_assert!(held >= before, "a charge gives back only what it holds");
        }
    }

    /// Returns whether the holder has as much as half of what is free, and so must take no more. Those that hold the
    /// most are thus stopped first, and some room is left for a newcomer.
    pub(crate) fn is_at_share_limit(&self) -> bool {
        self.bytes > 0 && self.bytes >= self.tally.limit.saturating_sub(self.tally.held()) / 2
    }

    /// Returns whether the tally is past its limit, and this holder has a part in that.
    pub(crate) fn is_over_limit(&self) -> bool {
        self.bytes > 0 && self.tally.held() > self.tally.limit
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
