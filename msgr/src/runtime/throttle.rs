//! A policy's throttle, which bounds the received messages that an embedder holds.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::wait_queue::WaitQueue;
use crate::types::{Permit, Release};

/// The counts of messages and of bytes share a word, so that one instruction changes both.
const BYTE_BITS: u32 = 40;
const MAX_BYTES: u64 = (1 << BYTE_BITS) - 1;
const MAX_MESSAGES: u64 = u64::MAX >> BYTE_BITS;

/// While the embedder holds fewer bytes than this, no message is copied out of its chunks.
const SHARED_BYTES: u64 = 8 << 20;

/// A limit on bytes and messages. Waiters are served in order, so a large message is not starved.
pub(crate) struct Throttle {
    byte_limit: u64,
    message_limit: u64,
    held: AtomicU64,
    waiters: WaitQueue,
}

impl Throttle {
    pub(super) fn new(bytes: usize, messages: usize) -> Arc<Self> {
        let (held, waiters) = Default::default();
        let (byte_limit, message_limit) =
            ((bytes as u64).clamp(1, MAX_BYTES), (messages as u64).clamp(1, MAX_MESSAGES));
        Arc::new(Self { byte_limit, message_limit, held, waiters })
    }

    /// Returns a permit if there is room and nobody waits for it.
    pub(super) fn try_admit(self: &Arc<Self>, size: usize) -> Option<Permit> {
        if self.waiters.is_empty() { self.take(size) } else { None }
    }

    pub(super) async fn admit(self: &Arc<Self>, size: usize) -> Permit {
        self.waiters.wait(|| self.take(size)).await
    }

    /// Returns whether the embedder holds so much that sparsely used chunks are worth a copy.
    pub(super) fn is_filling(&self) -> bool {
        self.held.load(SeqCst) & MAX_BYTES > (self.byte_limit / 64).min(SHARED_BYTES)
    }

    /// A message that is larger than the limit takes all of it, and so is admitted alone.
    fn take(self: &Arc<Self>, size: usize) -> Option<Permit> {
        let bytes = (size as u64).min(self.byte_limit);
        let share = 1 << BYTE_BITS | bytes;
        let fits = |held| {
            held >> BYTE_BITS < self.message_limit && (held & MAX_BYTES) + bytes <= self.byte_limit
        };
        self.held.fetch_update(SeqCst, SeqCst, |held| fits(held).then(|| held + share)).ok()?;
        Some(Permit::new(self.clone(), share))
    }
}

impl Release for Throttle {
    fn release(&self, share: u64) {
        let held = self.held.fetch_sub(share, SeqCst);
        debug_assert!(held >= share, "a permit gives back only its own share");
        self.waiters.wake();
    }
}
