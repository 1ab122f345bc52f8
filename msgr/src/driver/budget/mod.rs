//! `ms_memory_budget`: one bound on the memory that all of a process's peers make it hold.
//!
//! Back-pressure comes first, and keeps each use within its own part of the budget. But a reply
//! cannot be refused, and the parts of several policies add up to more than the whole. So if the
//! whole is passed, the connections that hold the most are dropped.

mod quota;

use std::cmp::Reverse;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub(super) use self::quota::{Overdraft, Quota};
use super::hub::Hub;
use crate::throttle::Throttle;
use crate::wait_queue::WaitQueue;
use crate::{Counter, Error, Policy};

/// Charges are rounded down to this, so that small messages seldom touch a shared counter.
pub(super) const GRAIN: usize = 16 << 10;

const OPTION: &str = "ms_memory_budget";

pub(super) const STALLED: Error =
    Error::TimedOut { during: "holding memory that other peers wait for", option: OPTION };

pub(super) struct Budget {
    limit: usize,
    /// What `send` has queued, and lossless replies. It can only be pushed back on.
    queued: AtomicUsize,
    /// The sum of all quotas. Dropping a link frees it.
    droppable: AtomicUsize,
    /// Deliveries that wait until the dropped connections have let go.
    waiters: WaitQueue,
    messengers: Mutex<Vec<Weak<Hub>>>,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        let (queued, droppable, waiters, messengers) = Default::default();
        Arc::new(Self { limit, queued, droppable, waiters, messengers })
    }

    pub fn register(&self, hub: &Arc<Hub>) {
        let mut all = self.messengers.lock();
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(hub));
    }

    /// One messenger's part, for peers that have no session yet.
    pub fn handshake_quota(&self) -> Arc<Quota> {
        Quota::new(self.limit / 64)
    }

    fn queue_limit(&self) -> usize {
        self.limit / 2
    }

    /// Every queue may hold one message, so `queued` can pass its part. Nobody is dropped for that.
    fn held(&self) -> usize {
        self.droppable.load(SeqCst) + self.queued.load(SeqCst).min(self.queue_limit())
    }

    pub fn is_exceeded(&self) -> bool {
        self.held() > self.limit
    }

    pub async fn wait_until_kept(&self) {
        self.waiters.wait(|| (!self.is_exceeded()).then_some(())).await;
    }

    /// Call it after a charge has grown, with no mailbox locked. It frees an eighth more than it
    /// must, since it looks at every connection.
    pub fn enforce(&self) {
        if !self.is_exceeded() {
            return;
        }
        let messengers = self.messengers.lock();
        // The total is summed anew, without the links that are being dropped, since those give their
        // memory back at any moment.
        let (mut holders, mut held) =
            (Vec::new(), self.queued.load(SeqCst).min(self.queue_limit()));
        for hub in messengers.iter().filter_map(Weak::upgrade) {
            held += hub.handshake_bytes.held();
            for connection in hub.connections() {
                if let (bytes @ 1.., false) = connection.0.droppable() {
                    held += bytes;
                    holders.push((bytes, connection, hub.clone()));
                }
            }
        }
        if held <= self.limit {
            return;
        }
        let reason = over_limit("the memory held for peers", held, self.limit);
        holders.sort_by_key(|(bytes, ..)| Reverse(*bytes));
        for (bytes, connection, hub) in holders {
            if held <= self.limit - self.limit / 8 {
                break;
            }
            held -= bytes;
            hub.counters.add(Counter::MemoryDrops);
            connection.0.drop_link(reason.clone());
        }
    }
}

/// What can be read of the budget from any thread.
#[derive(Clone)]
pub struct BudgetView(pub(super) Arc<Budget>);

impl BudgetView {
    /// `ms_memory_budget`.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    /// The bytes that dropping links would free: unfinished frames, and replies to lossy peers.
    pub fn droppable(&self) -> usize {
        self.0.droppable.load(SeqCst)
    }

    /// The bytes that `send` has queued, and replies to lossless peers.
    pub fn queued(&self) -> usize {
        self.0.queued.load(SeqCst)
    }
}

fn over_limit(what: &'static str, found: usize, limit: usize) -> Error {
    Error::OverLimit { what, found: found as u64, limit: limit as u64, option: OPTION }
}

/// What the connections under one policy share. Each policy has its own, so that clients hold
/// up no OSD and no heartbeat.
pub(super) struct Limits {
    pub budget: Arc<Budget>,
    pub throttle: Arc<Throttle>,
    /// For what has been read and not yet delivered.
    pub intake: Arc<Quota>,
    /// For replies to lossy peers.
    pub replies: Arc<Quota>,
}

impl Limits {
    pub fn new(budget: &Arc<Budget>, policy: &Policy) -> Arc<Self> {
        Arc::new(Self {
            budget: budget.clone(),
            throttle: Throttle::new(policy.throttle_bytes, policy.throttle_messages),
            intake: Quota::new(budget.limit / 4),
            replies: Quota::new(budget.limit / 4),
        })
    }
}

/// The bytes that one holder has on the budget. They are given back on drop.
pub(super) struct Charge {
    budget: Arc<Budget>,
    /// Without one, the bytes are queued messages.
    quota: Option<Arc<Quota>>,
    bytes: usize,
}

impl Charge {
    pub fn new(budget: &Arc<Budget>, quota: Option<&Arc<Quota>>) -> Self {
        Self { budget: budget.clone(), quota: quota.cloned(), bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn droppable(&self) -> usize {
        if self.quota.is_some() { self.bytes } else { 0 }
    }

    /// Says whether it has grown.
    #[inline]
    pub fn set(&mut self, bytes: usize) -> bool {
        let bytes = bytes - bytes % GRAIN;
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

    /// A holder may take half of what is free. So those that hold the most are stopped first, and
    /// some room is always left for a newcomer.
    pub fn has_fair_share(&self) -> bool {
        let free = || match &self.quota {
            Some(quota) => quota.free(),
            None => self.budget.queue_limit().saturating_sub(self.budget.queued.load(SeqCst)),
        };
        self.bytes > 0 && self.bytes >= free() / 2
    }

    /// For a holder that cannot be pushed back.
    pub fn check(&self, what: &'static str) -> Result<(), Error> {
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
