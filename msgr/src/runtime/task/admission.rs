//! Decides when a session may dispatch its next message.
//!
//! A message waits for these in order: its own connection's queued replies, an injected delay, room
//! for its reply in the memory budget, the budget as a whole, and the policy's throttle.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::proto::Settings;
use crate::runtime::budget::PolicyLimits;
use crate::runtime::mailbox::Mailbox;
use crate::runtime::messenger_state::MessengerState;
use crate::runtime::queue_charges::ReplySize;
use crate::types::BoxFuture;
use crate::{Counter, Permit};

/// A message waits at most this long for room that other, slow peers hold.
const MAX_REPLY_WAIT: Duration = Duration::from_secs(1);

/// The way in which a message waits for room for its reply.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReplyWait {
    /// The first reply may well be small, so the wait is at most [`MAX_REPLY_WAIT`].
    First,
    /// The peer reads its large replies fast, so it may go on to the quota's hard limit.
    BelowHardLimit,
    /// The peer has lately been slow to read its large replies, so it waits for room in the quota.
    BelowLimit,
}

#[derive(Default)]
pub(super) struct Admission {
    /// The size of the message that waits.
    size: usize,
    has_admitted: bool,
    /// Whether the peer has lately been slow to read its replies.
    pub is_slow_reader: bool,
    waiting: Option<BoxFuture<Permit>>,
}

impl Admission {
    /// Begins the admission of a message of this size.
    pub(super) fn begin(&mut self, size: usize) {
        self.size = size;
        self.cancel();
    }

    /// Stops waiting, because the message will not be dispatched.
    pub(super) fn cancel(&mut self) {
        self.waiting = None;
    }

    /// Returns whether the message waits for something that its own peer has no part in.
    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Returns the message's permit, once it may be dispatched.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        messenger: &Arc<MessengerState>,
        mailbox: &Mailbox,
    ) -> Poll<Permit> {
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            // Only the task itself ends this pause, so no waker is needed.
            None if mailbox.is_dispatch_paused() => return Poll::Pending,
            None => {
                let (limits, size) = (&mailbox.limits, self.size);
                let is_first = !std::mem::replace(&mut self.has_admitted, true);
                let delay = injected_delay(&messenger.local.settings, mailbox);
                let reply_wait = reply_wait(mailbox, is_first, self.is_slow_reader);
                if (delay, reply_wait) == (None, None)
                    && !limits.budget.is_exceeded()
                    && let Some(permit) = limits.throttle.try_admit(size)
                {
                    return Poll::Ready(permit);
                }
                let wait = wait(messenger.clone(), limits.clone(), size, delay, reply_wait);
                self.waiting.insert(Box::pin(wait))
            }
        };
        let admitted = waiting.as_mut().poll(cx);
        if admitted.is_ready() {
            self.waiting = None;
        }
        admitted
    }
}

/// Chooses how a message waits for the memory of its reply. Connections with small replies never
/// wait for those with large ones.
fn reply_wait(mailbox: &Mailbox, is_first: bool, is_slow_reader: bool) -> Option<ReplyWait> {
    let quota = &mailbox.limits.replies;
    if quota.free() > 0 && !quota.has_waiters() {
        return None;
    }
    match mailbox.reply_size() {
        ReplySize::Large if is_slow_reader => Some(ReplyWait::BelowLimit),
        ReplySize::Large => Some(ReplyWait::BelowHardLimit),
        ReplySize::Unknown if is_first => Some(ReplyWait::First),
        ReplySize::Unknown | ReplySize::Small => None,
    }
}

async fn wait(
    messenger: Arc<MessengerState>,
    limits: Arc<PolicyLimits>,
    size: usize,
    delay: Option<Duration>,
    reply_wait: Option<ReplyWait>,
) -> Permit {
    if let Some(delay) = delay {
        tokio::time::sleep(delay).await;
    }
    if let Some(reply_wait) = reply_wait {
        messenger.counters.add(Counter::MemoryWaits);
        let quota = &limits.replies;
        match reply_wait {
            ReplyWait::First => {
                _ = tokio::time::timeout(MAX_REPLY_WAIT, quota.wait_below_limit()).await
            }
            ReplyWait::BelowHardLimit => quota.wait_below_hard_limit(MAX_REPLY_WAIT).await,
            ReplyWait::BelowLimit => quota.wait_below_limit().await,
        }
    }
    if limits.budget.is_exceeded() {
        limits.budget.wait_while_exceeded().await;
    }
    if let Some(permit) = limits.throttle.try_admit(size) {
        return permit;
    }
    messenger.counters.add(Counter::ThrottleWaits);
    limits.throttle.admit(size).await
}

fn injected_delay(settings: &Settings, mailbox: &Mailbox) -> Option<Duration> {
    let hit = settings.inject_delay_types.contains(&mailbox.peer_type)
        && fastrand::f64() < settings.inject_delay_probability;
    hit.then(|| settings.inject_delay_max.mul_f64(fastrand::f64()))
}
