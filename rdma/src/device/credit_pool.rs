//! Shares the buffers of a device's SRQ among its peers.
//!
//! A credit is the promise of one SRQ buffer to one peer. The pool never promises more buffers than
//! the SRQ has, so no SEND finds the SRQ empty. This module only counts the promises:
//! `transport::rc::credits` tells the peers about them.
//!
//! On a card without an SRQ the same buffers are counted in the same way, but each is posted to the
//! receive queue of the QP that has its credit.
//!
//! Each RC QP holds a [`CreditLease`], which has two parts:
//!
//! - [`BASE_CREDITS`], which the QP keeps until it is destroyed.
//! - Borrowed data credits. A lease grows when its peer runs out of credits. It shrinks when it is
//!   above its fair share, or when its peer releases credits after a recall.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Every peer has one data credit and three control credits.
pub(crate) const BASE_CREDITS: usize = 4;

/// With the base data credit this allows 1 MiB in flight, beyond which more credits gain nothing.
const MAX_BORROWED: usize = 63;

/// A buffer on a QP's own receive queue cannot be recalled, so such a QP borrows fewer.
const MAX_BORROWED_WITHOUT_SRQ: usize = 12;

/// Such a QP also borrows at most this fraction of what is left, so that idle peers never hold all.
const LEFT_DIVISOR_WITHOUT_SRQ: usize = 16;

/// The depth of the receive queue of a QP that cannot use an SRQ.
pub(crate) const OWN_RECV_QUEUE_DEPTH: usize = BASE_CREDITS + MAX_BORROWED_WITHOUT_SRQ;

/// A peer that respects its credits never occupies more SRQ buffers than this.
pub(super) const MAX_CREDITS_PER_PEER: usize = BASE_CREDITS + MAX_BORROWED;

/// Only a quarter of the buffers can be borrowed. The rest are kept for the base credits of new
/// peers, which cannot wait for a recall.
const BORROWABLE_DIVISOR: usize = 4;

const MIN_RECALL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct CreditPool {
    srq_buffers: usize,
    has_srq: bool,
    /// How many credits each borrower may keep. This is read for every received SEND, so it is
    /// outside the lock.
    fair_share: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    leases: usize,
    /// The number of leases that have borrowed at least one credit.
    borrowers: usize,
    /// The sum of all leases' borrowed credits.
    borrowed: usize,
    /// The number of SRQ buffers that the driver has lost.
    missing: usize,
    last_recall: Option<Instant>,
}

impl State {
    fn promised(&self) -> usize {
        self.leases * BASE_CREDITS + self.borrowed
    }
}

impl CreditPool {
    pub(crate) fn new(srq_buffers: usize, has_srq: bool) -> Arc<Self> {
        Arc::new(Self {
            srq_buffers,
            has_srq,
            fair_share: MAX_BORROWED.into(),
            state: Mutex::default(),
        })
    }

    /// Returns how many peers an SRQ of this size can always serve, however much is borrowed.
    pub(super) fn guaranteed_peers(srq_buffers: usize) -> usize {
        (srq_buffers - srq_buffers / BORROWABLE_DIVISOR) / BASE_CREDITS
    }

    /// Reserves the base credits of a new peer, or returns `None` if too few buffers are left.
    pub(crate) fn lease(self: &Arc<Self>) -> Option<CreditLease> {
        let mut state = self.state.lock();
        (self.unpromised(&state) >= BASE_CREDITS).then(|| {
            state.leases += 1;
            CreditLease { pool: self.clone(), borrowed: 0 }
        })
    }

    pub(super) fn promised(&self) -> usize {
        self.state.lock().promised()
    }

    /// Returns whether a recall may start now, and if so records that one has. A recall wakes every
    /// connection of the device, so its rate is limited.
    pub(super) fn try_begin_recall(&self) -> bool {
        let mut state = self.state.lock();
        let is_due = state.borrowed > 0
            && state.last_recall.is_none_or(|last| last.elapsed() >= MIN_RECALL_INTERVAL);
        if is_due {
            state.last_recall = Some(Instant::now());
        }
        is_due
    }

    pub(super) fn set_missing(&self, buffers: usize) {
        self.state.lock().missing = buffers;
    }

    fn unpromised(&self, state: &State) -> usize {
        self.srq_buffers.saturating_sub(state.promised() + state.missing)
    }

    fn borrowable(&self) -> usize {
        self.srq_buffers / BORROWABLE_DIVISOR
    }

    /// Records that one lease's borrowed credits change from `old` to `new`.
    fn update_borrowed(&self, state: &mut State, old: usize, new: usize) {
        state.borrowed = state.borrowed + new - old;
        state.borrowers = state.borrowers + usize::from(new > 0) - usize::from(old > 0);
        let fair_share = self.borrowable() / state.borrowers.max(1);
        self.fair_share.store(fair_share.clamp(1, MAX_BORROWED), Ordering::Relaxed);
    }
}

/// The SRQ buffers that are promised to one peer. Dropping the lease returns them to the pool.
pub(crate) struct CreditLease {
    pool: Arc<CreditPool>,
    borrowed: usize,
}

/// The result of [`CreditLease::grow`].
#[derive(Default)]
pub(crate) struct Growth {
    pub(crate) added: usize,
    /// Whether the lease got less than it wanted while other leases hold borrowed credits.
    pub(crate) is_contended: bool,
}

impl CreditLease {
    /// Returns the peer's total of data credits, whether they are in use or not.
    pub(crate) fn data_credits(&self) -> usize {
        1 + self.borrowed
    }

    /// Returns how many buffers the lease stands for.
    pub(crate) fn buffers(&self) -> usize {
        BASE_CREDITS + self.borrowed
    }

    /// Doubles the data credits, as far as the fair share and the pool allow.
    pub(crate) fn grow(&mut self) -> Growth {
        let wanted = self.data_credits().min(MAX_BORROWED - self.borrowed);
        let pool = &self.pool;
        let mut state = pool.state.lock();
        let left = pool.borrowable().saturating_sub(state.borrowed);
        let without_srq = (left / LEFT_DIVISOR_WITHOUT_SRQ).min(MAX_BORROWED_WITHOUT_SRQ);
        let added = wanted
            .min(pool.fair_share.load(Ordering::Relaxed).saturating_sub(self.borrowed))
            .min(if pool.has_srq { left } else { without_srq.saturating_sub(self.borrowed) })
            .min(pool.unpromised(&state));
        let others_have_borrowed = state.borrowed > self.borrowed;
        pool.update_borrowed(&mut state, self.borrowed, self.borrowed + added);
        self.borrowed += added;
        Growth { added, is_contended: added < wanted && others_have_borrowed }
    }

    pub(crate) fn exceeds_fair_share(&self) -> bool {
        self.borrowed > self.pool.fair_share.load(Ordering::Relaxed)
    }

    /// Returns up to `count` borrowed credits to the pool. The peer must no longer hold them.
    pub(crate) fn shrink(&mut self, count: usize) {
        let remaining = self.borrowed.saturating_sub(count);
        self.pool.update_borrowed(&mut self.pool.state.lock(), self.borrowed, remaining);
        self.borrowed = remaining;
    }
}

impl Drop for CreditLease {
    fn drop(&mut self) {
        self.shrink(self.borrowed);
        self.pool.state.lock().leases -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_an_srq_idle_peers_leave_credits_for_later_ones() {
        let pool = CreditPool::new(1664, false);
        let burst = |_| {
            let mut lease = pool.lease().unwrap();
            while lease.grow().added > 0 {}
            lease
        };
        let leases: Vec<_> = (0..50).map(burst).collect();
        assert_eq!([&leases[0], &leases[49]].map(CreditLease::data_credits), [13, 3]);
    }
}
