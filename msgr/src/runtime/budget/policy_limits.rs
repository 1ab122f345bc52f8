//! The limits that the connections under one policy share, and each connection's claims on them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{ALLOWANCE, Budget, Claim, SharedPool};
use crate::Policy;
use crate::fairness::Holding;
use crate::types::{Release, Shares};

/// A throttle without a limit has this one, which leaves room for sums.
const MAX_THROTTLE_BYTES: usize = 1 << 48;

pub(crate) struct PolicyLimits {
    pub budget: Arc<Budget>,
    /// This bounds the bytes that have been read and not yet dispatched.
    pub frames: Arc<SharedPool>,
    /// This bounds the messages that were dispatched, and that the embedder still holds.
    throttle: Arc<SharedPool>,
    /// Each message takes at least this much of the throttle, so that one limit bounds both bytes and messages.
    min_cost: usize,
    /// The cost of the largest recent reply that no handler had announced. It halves with each later message.
    recent_reply: AtomicUsize,
}

impl PolicyLimits {
    pub(crate) fn new(budget: &Arc<Budget>, policy: &Policy) -> Arc<Self> {
        let bytes = policy.throttle_bytes.clamp(1, MAX_THROTTLE_BYTES);
        let min_cost = bytes.div_ceil(policy.throttle_messages.max(1));
        let frames = if policy.server { &budget.client_frames } else { &budget.peer_frames };
        Arc::new(Self {
            budget: budget.clone(),
            frames: frames.clone(),
            throttle: SharedPool::new(bytes, Holding::Messages, 0),
            min_cost,
            recent_reply: AtomicUsize::new(0),
        })
    }

    /// Returns how much of the throttle a message takes. One that is larger than the limit takes all of it, and so
    /// is admitted alone.
    #[inline]
    pub(crate) fn throttle_cost(&self, size: usize) -> usize {
        size.clamp(self.min_cost, self.throttle.limit)
    }

    pub(crate) fn record_unannounced_reply(&self, cost: usize) {
        self.recent_reply.fetch_max(cost, Relaxed);
    }

    /// Returns the likely size of a reply that its handler cannot announce.
    #[inline]
    pub(crate) fn guess_reply_size(&self) -> usize {
        match self.recent_reply.load(Relaxed) {
            ..ALLOWANCE => 0,
            recent => recent,
        }
    }

    /// Records that a message has been dispatched with such a guess.
    pub(crate) fn age_guess(&self, guess: usize) {
        let _ = self.recent_reply.compare_exchange(guess, guess / 2, Relaxed, Relaxed);
    }
}

/// What one connection's dispatched messages hold. It lives as long as any of their permits.
pub(crate) struct Claims {
    pub throttle: Claim,
    /// This has the room that is reserved for replies, and the replies that are queued.
    pub replies: Claim,
}

impl Claims {
    pub(crate) fn new(limits: &PolicyLimits, id: u64) -> Arc<Self> {
        let (throttle, replies) = (&limits.throttle, &limits.budget.replies);
        Arc::new(Self { throttle: Claim::new(throttle, id), replies: Claim::new(replies, id) })
    }

    pub(crate) fn both(&self) -> [&Claim; 2] {
        [&self.throttle, &self.replies]
    }
}

impl Release for Claims {
    #[inline]
    fn release(&self, Shares { throttle, reply }: Shares) {
        self.replies.cancel(reply);
        self.throttle.finish(throttle);
    }
}
