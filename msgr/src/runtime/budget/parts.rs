//! The budget as a whole, and how it is divided.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{ALLOWANCE, SharedPool, Tally};
use crate::Error;
use crate::fairness::{Congestion, Crowd, Holding};

const OPTION: &str = "ms_memory_budget";

pub(crate) const STALLED: Error =
    Error::TimedOut { during: "holding memory that other peers wait for", option: OPTION };

pub(crate) fn over_limit(what: &'static str, found: usize, limit: usize) -> Error {
    Error::OverLimit { what, found: found as u64, limit: limit as u64, option: OPTION }
}

pub(crate) struct Budget {
    pub limit: usize,
    /// The replies to lossy clients.
    pub replies: Arc<SharedPool>,
    /// The frames that are being read under a server's policy.
    pub client_frames: Arc<SharedPool>,
    /// The frames of all other peers. A client's write may wait for a replica, so the two cannot share a pool.
    pub peer_frames: Arc<SharedPool>,
    /// The messages that `send` has queued, and all other replies. These are never dropped.
    pub queues: Arc<Tally>,
    pub congestion: Mutex<Congestion>,
    /// Each connection that moves bulk data holds a clone, so the reference count gives their number.
    pub bulk_sockets: Arc<()>,
    pub crowd: Mutex<Crowd>,
    /// The members of the crowd are counted in the same way.
    pub crowded_sockets: Arc<()>,
}

impl Budget {
    /// The largest message is a quarter of the budget, which is what the slow lane of each pool for clients holds.
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        let pool =
            |sixteenths, holding| SharedPool::new(limit / 16 * sixteenths, holding, ALLOWANCE);
        Arc::new(Self {
            limit,
            replies: pool(5, Holding::Messages),
            client_frames: pool(5, Holding::Frames),
            peer_frames: pool(2, Holding::Frames),
            queues: Tally::new(limit / 4),
            congestion: Mutex::default(),
            bulk_sockets: Arc::default(),
            crowd: Mutex::default(),
            crowded_sockets: Arc::default(),
        })
    }

    /// Creates one messenger's tally for peers that have no session yet.
    pub(crate) fn handshake_tally(&self) -> Arc<Tally> {
        Tally::new(self.limit / 64)
    }

    /// Returns the bytes that all parts hold. Every send queue may hold one message, so the queues can exceed
    /// their part. The excess is not counted, because no client should be dropped for it.
    pub(crate) fn held(&self) -> usize {
        self.droppable() + self.queues.held().min(self.queues.limit)
    }

    fn droppable(&self) -> usize {
        self.replies.held() + self.client_frames.held() + self.peer_frames.held()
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

    /// Returns the bytes that dropping links would free: those held or reserved for unfinished frames, and for
    /// replies to lossy clients.
    pub fn droppable(&self) -> usize {
        self.0.droppable()
    }

    /// Returns the bytes that `send` has queued, and those of all other replies.
    pub fn queued(&self) -> usize {
        self.0.queues.held()
    }
}
