//! A part of the budget, and the queue of connections that wait for room in it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::engine::Intake;
use crate::wait_queue::WaitQueue;

/// A frame that needs no more than this never waits.
const SMALL_FRAME: usize = 128 << 10;

pub(crate) struct Quota {
    pub limit: usize,
    held: AtomicUsize,
    /// The part of `held` that the [`Overdraft`] has. It is 0 only while nobody has that.
    overdrawn: AtomicUsize,
    waiters: WaitQueue,
    /// Connections that keep up wait here, and so never behind those that do not.
    prompt_waiters: WaitQueue,
    served_at: Mutex<Instant>,
}

impl Quota {
    pub fn new(limit: usize) -> Arc<Self> {
        let (held, overdrawn, waiters, prompt_waiters) = Default::default();
        let served_at = Mutex::new(Instant::now());
        Arc::new(Self { limit, held, overdrawn, waiters, prompt_waiters, served_at })
    }

    pub fn held(&self) -> usize {
        self.held.load(SeqCst).saturating_sub(self.overdrawn.load(SeqCst))
    }

    pub fn free(&self) -> usize {
        self.limit.saturating_sub(self.held())
    }

    pub(super) fn change(&self, from: usize, to: usize) {
        self.held.fetch_add(to.wrapping_sub(from), SeqCst);
        if to < from {
            self.prompt_waiters.wake();
            self.waiters.wake();
        }
    }

    /// Whether memory is so scarce that saving it is worth copies.
    pub fn is_half_full(&self) -> bool {
        self.held() > self.limit / 2
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty() || !self.prompt_waiters.is_empty()
    }

    /// When a waiter last got its turn.
    pub fn served_at(&self) -> Instant {
        *self.served_at.lock()
    }

    pub async fn wait_for_room(&self) {
        self.waiters.wait(|| (self.free() > 0).then_some(())).await;
    }

    /// Whether less than one and a half times the quota is held.
    pub fn has_headroom(&self) -> bool {
        self.held() < self.limit + self.limit / 2
    }

    /// Waits in turn for headroom, but only while some waiter gets its turn in each `patience`.
    pub async fn wait_for_headroom(&self, patience: Duration) {
        let mut turn = pin!(self.prompt_waiters.wait(|| self.has_headroom().then_some(())));
        let mut since = Instant::now();
        while tokio::time::timeout_at((since + patience).into(), &mut turn).await.is_err() {
            if self.served_at() <= since {
                return;
            }
            since = self.served_at();
        }
        *self.served_at.lock() = Instant::now();
    }

    /// Whether the rest of a frame would fit. Nothing is reserved, since a claim costs a peer
    /// nothing. Ordinary messages have headroom, so that the largest cannot keep them out.
    pub fn fits(&self, Intake { held, missing, .. }: Intake) -> bool {
        let headroom = if held + missing <= self.limit / 32 { self.limit / 2 } else { 0 };
        held + missing <= SMALL_FRAME || self.held() + missing <= self.limit + headroom
    }

    /// Waits until the frame fits, or else until it gets the overdraft.
    pub async fn wait_for_frame(self: Arc<Self>, intake: Intake) -> Option<Overdraft> {
        let attempt = || {
            if self.fits(intake) {
                return Some(None);
            }
            self.overdrawn.compare_exchange(0, 1, SeqCst, SeqCst).ok()?;
            Some(Some(Overdraft(self.clone())))
        };
        let overdraft = self.waiters.wait(attempt).await;
        *self.served_at.lock() = Instant::now();
        overdraft
    }
}

/// Lets one connection at a time finish a frame beyond the quota. Without it, unfinished frames
/// could fill the quota and all wait for ever.
pub(crate) struct Overdraft(Arc<Quota>);

impl Overdraft {
    pub fn set(&self, bytes: usize) {
        self.0.overdrawn.store(bytes.max(1), SeqCst);
    }
}

impl Drop for Overdraft {
    fn drop(&mut self) {
        self.0.overdrawn.store(0, SeqCst);
        self.0.waiters.wake();
    }
}
