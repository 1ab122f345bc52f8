//! The limits that the connections under one policy share.

use std::sync::Arc;

use super::{Budget, Quota};
use crate::Policy;
use crate::runtime::throttle::Throttle;

/// Each policy has limits of its own, so that clients hold up no OSD and no heartbeat.
pub(crate) struct PolicyLimits {
    pub budget: Arc<Budget>,
    /// This bounds the messages that were dispatched, and that the embedder still holds.
    pub throttle: Arc<Throttle>,
    /// This bounds the bytes that have been read and not yet dispatched.
    pub recv: Arc<Quota>,
    /// This bounds the replies that are queued for lossy peers.
    pub replies: Arc<Quota>,
}

impl PolicyLimits {
    pub(crate) fn new(budget: &Arc<Budget>, policy: &Policy) -> Arc<Self> {
        Arc::new(Self {
            budget: budget.clone(),
            throttle: Throttle::new(policy.throttle_bytes, policy.throttle_messages),
            recv: budget.policy_quota(),
            replies: budget.policy_quota(),
        })
    }
}
