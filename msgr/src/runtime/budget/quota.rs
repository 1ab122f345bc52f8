//! A quota is one part of the memory budget, with a queue of the connections that wait for room in
//! it. Most waiters stop at the quota's limit. Fast readers and ordinary frames may go on to the
//! *hard limit*, which is one and a half times that.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::proto::RecvUsage;
use crate::runtime::clock;
use crate::runtime::wait_queue::WaitQueue;

/// A frame that needs no more memory than this never waits.
const SMALL_FRAME: usize = 128 << 10;

pub(crate) struct Quota {
    pub limit: usize,
    held: AtomicUsize,
    /// The part of `held` that belongs to the [`OverQuotaPermit`]. It is 0 only while nobody has
    /// that.
    over_quota: AtomicUsize,
    waiters: WaitQueue,
    /// Connections whose peers read fast wait here, and so never behind those of slow peers.
    fast_reader_waiters: WaitQueue,
    served_at: Mutex<Instant>,
}

impl Quota {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        let (held, over_quota, waiters, fast_reader_waiters) = Default::default();
        let served_at = Mutex::new(clock::now());
        Arc::new(Self { limit, held, over_quota, waiters, fast_reader_waiters, served_at })
    }

    pub(crate) fn held(&self) -> usize {
        self.held.load(SeqCst).saturating_sub(self.over_quota.load(SeqCst))
    }

    pub(crate) fn free(&self) -> usize {
        self.limit.saturating_sub(self.held())
    }

    pub(super) fn change(&self, from: usize, to: usize) {
        let before = self.held.fetch_add(to.wrapping_sub(from), SeqCst);
        debug_assert!(before >= from, "a charge gives back only what it holds");
        if to < from {
            self.fast_reader_waiters.wake();
            self.waiters.wake();
        }
    }

    /// Returns whether memory is so scarce that saving it is worth copies.
    pub(crate) fn is_half_full(&self) -> bool {
        self.held() > self.limit / 2
    }

    pub(crate) fn has_waiters(&self) -> bool {
        !self.waiters.is_empty() || !self.fast_reader_waiters.is_empty()
    }

    /// Returns when a waiter was last served.
    pub(crate) fn served_at(&self) -> Instant {
        *self.served_at.lock()
    }

    pub(crate) async fn wait_below_limit(&self) {
        self.waiters.wait(|| (self.free() > 0).then_some(())).await;
    }

    /// Returns whether less than the hard limit is held.
    pub(crate) fn is_below_hard_limit(&self) -> bool {
        self.held() < self.limit + self.limit / 2
    }

    /// Waits in order until less than the hard limit is held. The wait
    /// ends early if no waiter is served for `stall_timeout`.
    pub(crate) async fn wait_below_hard_limit(&self, stall_timeout: Duration) {
        let mut turn =
            pin!(self.fast_reader_waiters.wait(|| self.is_below_hard_limit().then_some(())));
        let mut since = clock::now();
        while tokio::time::timeout_at((since + stall_timeout).into(), &mut turn).await.is_err() {
            if self.served_at() <= since {
                return;
            }
            since = self.served_at();
        }
        *self.served_at.lock() = clock::now();
    }

    /// Returns whether the rest of a frame would fit. Nothing is reserved, because claiming a
    /// length costs a peer nothing. Ordinary messages may go on to the hard limit, so that the largest
    /// cannot keep them out.
    pub(crate) fn fits(&self, RecvUsage { held, missing, .. }: RecvUsage) -> bool {
        let extra = if held + missing <= self.limit / 32 { self.limit / 2 } else { 0 };
        held + missing <= SMALL_FRAME || self.held() + missing <= self.limit + extra
    }

    /// Waits until the frame fits, or else until the caller gets the permit to exceed the quota.
    pub(crate) async fn wait_for_frame(
        self: Arc<Self>,
        usage: RecvUsage,
    ) -> Option<OverQuotaPermit> {
        let attempt = || {
            if self.fits(usage) {
                return Some(None);
            }
            self.over_quota.compare_exchange(0, 1, SeqCst, SeqCst).ok()?;
            Some(Some(OverQuotaPermit(self.clone())))
        };
        let permit = self.waiters.wait(attempt).await;
        *self.served_at.lock() = clock::now();
        permit
    }
}

/// Lets one connection at a time finish a frame beyond the quota. Without this permit, unfinished
/// frames could fill the quota and all wait for ever.
pub(crate) struct OverQuotaPermit(Arc<Quota>);

impl OverQuotaPermit {
    /// Records how many bytes the permit's holder has, which then do not count against the others.
    pub(crate) fn set(&self, bytes: usize) {
        self.0.over_quota.store(bytes.max(1), SeqCst);
    }
}

impl Drop for OverQuotaPermit {
    fn drop(&mut self) {
        self.0.over_quota.store(0, SeqCst);
        self.0.waiters.wake();
    }
}
