//! How much a connection has queued for its peer, and when that is too much.

use super::budget::{Charge, Limits};
use crate::Error;
use crate::engine::{Account, Settings};

/// If both sides paused for their replies, neither would read the other's. So the side that
/// dialled the link pauses only at this many times `ms_send_queue_bytes`.
const DIALER_QUEUES: usize = 16;

/// Requests that were delivered before a pause are still answered. A peer that lets those
/// answers pile up to this many times `ms_send_queue_bytes` is dropped.
const MOST_QUEUES: usize = 32;

const LARGE_REPLY: usize = 64 << 10;

/// What a connection's next reply is likely to cost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Replies {
    /// It has had none.
    Unknown,
    Small,
    Large,
}

pub(super) struct Backlog {
    /// The cost of the messages that were taken and not yet released, by account.
    bytes: [usize; 2],
    charges: [Charge; 2],
    limit: usize,
    max_message: usize,
    dialled: bool,
    /// The cost of the largest recent reply. It halves with each later one.
    recent_reply: Option<usize>,
}

impl Backlog {
    pub fn new(settings: &Settings, limits: &Limits) -> Self {
        Self {
            bytes: [0; 2],
            charges: [(); 2].map(|()| Charge::new(&limits.budget, None)),
            limit: settings.send_queue_bytes as usize,
            max_message: settings.max_message_bytes as usize,
            dialled: false,
            recent_reply: None,
        }
    }

    /// A link has come into service.
    pub fn link(&mut self, dialled: bool, lossy: bool, limits: &Limits) {
        self.dialled = dialled;
        if lossy {
            let charge = &mut self.charges[Account::Replied as usize];
            *charge = Charge::new(&limits.budget, Some(&limits.replies));
            charge.set(self.bytes[Account::Replied as usize]);
        }
    }

    pub fn bytes(&self) -> [usize; 2] {
        self.bytes
    }

    pub fn droppable(&self) -> usize {
        self.charges[Account::Replied as usize].droppable()
    }

    /// Whether `send` must wait, or for replies, whether deliveries must.
    pub fn is_full(&self, account: Account) -> bool {
        let bytes = self.bytes[account as usize];
        match account {
            Account::Replied if self.dialled => bytes >= DIALER_QUEUES * self.limit,
            _ => bytes >= self.limit || self.charges[account as usize].has_fair_share(),
        }
    }

    pub fn check_replies(&self) -> Result<(), Error> {
        let found = self.bytes[Account::Replied as usize] as u64;
        let limit = (MOST_QUEUES * self.limit + self.max_message) as u64;
        Error::check_limit("a backlog of replies", found, limit, "ms_send_queue_bytes")
    }

    /// Says whether its charge has grown.
    pub fn add(&mut self, account: Account, cost: usize) -> bool {
        if let Account::Replied = account {
            self.recent_reply = Some(cost.max(self.recent_reply.unwrap_or(0) / 2));
        }
        self.bytes[account as usize] += cost;
        self.charges[account as usize].set(self.bytes[account as usize])
    }

    pub fn release(&mut self, costs: [usize; 2]) {
        for ((bytes, charge), cost) in self.bytes.iter_mut().zip(&mut self.charges).zip(costs) {
            *bytes -= cost;
            charge.set(*bytes);
        }
    }

    pub fn replies(&self) -> Replies {
        match self.recent_reply {
            _ if self.dialled => Replies::Small,
            None => Replies::Unknown,
            Some(..LARGE_REPLY) => Replies::Small,
            Some(_) => Replies::Large,
        }
    }
}
