//! The budget as a whole, and the charges on it.

use std::cmp::Reverse;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Quota;
use crate::Error;
use crate::proto::SessionId;
use crate::runtime::wait_queue::WaitQueue;

/// Charges are rounded down to a multiple of this, so that small messages seldom touch a shared
/// counter.
pub(crate) const CHARGE_UNIT: usize = 16 << 10;

const OPTION: &str = "ms_memory_budget";

pub(crate) const STALLED: Error =
    Error::TimedOut { during: "holding memory that other peers wait for", option: OPTION };

/// A messenger, as far as the budget needs to know it.
pub(crate) trait BudgetUser: Send + Sync {
    /// Returns the bytes that are held for peers which have no session yet.
    fn handshake_bytes(&self) -> usize;

    /// Returns each session with the bytes that dropping its link would free.
    fn droppable_links(&self) -> Vec<(SessionId, usize)>;

    fn drop_link(&self, id: SessionId, reason: Error);
}

pub(crate) struct Budget {
    limit: usize,
    /// The bytes that `send` has queued, and replies to lossless peers. These are never dropped.
    queued: AtomicUsize,
    /// The bytes in all quotas. Dropping a link frees its part of them.
    droppable: AtomicUsize,
    /// Messages wait here to be dispatched, until the dropped links have freed their memory.
    waiters: WaitQueue,
    users: Mutex<Vec<Weak<dyn BudgetUser>>>,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        let (queued, droppable, waiters, users) = Default::default();
        Arc::new(Self { limit, queued, droppable, waiters, users })
    }

    pub(crate) fn register(&self, user: Weak<dyn BudgetUser>) {
        let mut users = self.users.lock();
        users.retain(|it| it.strong_count() > 0);
        users.push(user);
    }

    /// Creates one messenger's quota for peers that have no session yet.
    pub(crate) fn handshake_quota(&self) -> Arc<Quota> {
        Quota::new(self.limit / 64)
    }

    /// Creates one policy's quota for one direction.
    pub(super) fn policy_quota(&self) -> Arc<Quota> {
        Quota::new(self.limit / 4)
    }

    fn queue_limit(&self) -> usize {
        self.limit / 2
    }

    /// Every send queue may hold one message, so `queued` can exceed its limit. The excess is not
    /// counted, because no peer should be dropped for it.
    fn counted_queued(&self) -> usize {
        self.queued.load(SeqCst).min(self.queue_limit())
    }

    pub(crate) fn is_exceeded(&self) -> bool {
        self.droppable.load(SeqCst) + self.counted_queued() > self.limit
    }

    pub(crate) async fn wait_while_exceeded(&self) {
        self.waiters.wait(|| (!self.is_exceeded()).then_some(())).await;
    }

    /// Drops the links that hold the most, if the budget is exceeded. Call this after a charge has
    /// grown, with no mailbox locked.
    ///
    /// It frees an eighth of the budget more than it must, because it looks at every connection.
    pub(crate) fn enforce(&self) {
        if !self.is_exceeded() {
            return;
        }
        let users = self.users.lock();
        // The total is summed anew, without the links that are being dropped already, because those
        // will free their memory at any moment.
        let (mut links, mut held) = (Vec::new(), self.counted_queued());
        for user in users.iter().filter_map(Weak::upgrade) {
            held += user.handshake_bytes();
            for (id, bytes) in user.droppable_links().into_iter().filter(|(_, bytes)| *bytes > 0) {
                held += bytes;
                links.push((bytes, id, user.clone()));
            }
        }
        if held <= self.limit {
            return;
        }
        let reason = over_limit("the memory held for peers", held, self.limit);
        links.sort_by_key(|(bytes, ..)| Reverse(*bytes));
        for (bytes, id, user) in links {
            if held <= self.limit - self.limit / 8 {
                break;
            }
            held -= bytes;
            user.drop_link(id, reason.clone());
        }
    }
}

/// The state of the memory budget, which any thread can read.
#[derive(Clone)]
pub struct BudgetView(pub(crate) Arc<Budget>);

impl BudgetView {
    /// Returns `ms_memory_budget`.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    /// Returns the bytes that dropping links would free: unfinished frames, and replies to lossy
    /// peers.
    pub fn droppable(&self) -> usize {
        self.0.droppable.load(SeqCst)
    }

    /// Returns the bytes that `send` has queued, and those of replies to lossless peers.
    pub fn queued(&self) -> usize {
        self.0.queued.load(SeqCst)
    }
}

fn over_limit(what: &'static str, found: usize, limit: usize) -> Error {
    Error::OverLimit { what, found: found as u64, limit: limit as u64, option: OPTION }
}

/// The bytes that one holder has on the budget. They are given back on drop.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    /// Without a quota, the bytes count as queued messages, which are never dropped.
    quota: Option<Arc<Quota>>,
    bytes: usize,
}

impl Charge {
    pub(crate) fn new(budget: &Arc<Budget>, quota: Option<&Arc<Quota>>) -> Self {
        Self { budget: budget.clone(), quota: quota.cloned(), bytes: 0 }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn droppable(&self) -> usize {
        if self.quota.is_some() { self.bytes } else { 0 }
    }

    /// Sets the bytes that the holder has now. Returns whether the charge has grown.
    #[inline]
    pub(crate) fn set(&mut self, bytes: usize) -> bool {
        let bytes = bytes - bytes % CHARGE_UNIT;
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes != before {
            let (budget, change) = (&self.budget, bytes.wrapping_sub(before));
            let total = if self.quota.is_some() { &budget.droppable } else { &budget.queued };
            total.fetch_add(change, SeqCst);
            self.quota.iter().for_each(|quota| quota.change(before, bytes));
            if bytes < before {
                budget.waiters.wake();
            }
        }
        bytes > before
    }

    /// Returns whether the holder has as much as half of what is free, and so must take no more.
    /// Those that hold the most are thus stopped first, and some room is left for a newcomer.
    pub(crate) fn is_at_share_limit(&self) -> bool {
        let free = || match &self.quota {
            Some(quota) => quota.free(),
            None => self.budget.queue_limit().saturating_sub(self.budget.queued.load(SeqCst)),
        };
        self.bytes > 0 && self.bytes >= free() / 2
    }

    /// Fails if the quota is exceeded. This is for a holder that cannot be made to wait.
    pub(crate) fn check(&self, what: &'static str) -> Result<(), Error> {
        match &self.quota {
            Some(quota) if self.bytes > 0 && quota.held() > quota.limit => {
                Err(over_limit(what, quota.held(), quota.limit))
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
