//! Accounts for the messages that a connection has queued for its peer, and says when they are too
//! many.

use super::budget::{Charge, Limits};
use crate::Error;
use crate::engine::{Account, Settings};

/// If both sides stopped reading because of their own replies, neither would read the other's. So
/// the connecting side stops only at this many times `ms_send_queue_bytes`.
const DIALER_QUEUES: usize = 16;

/// Requests that were delivered before reading stopped are still answered. A peer that lets those
/// answers pile up to this many times `ms_send_queue_bytes` is dropped.
const MOST_QUEUES: usize = 32;

const LARGE_REPLY: usize = 64 << 10;

/// The likely size of a connection's next reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Replies {
    /// The connection has not sent a reply yet.
    Unknown,
    Small,
    Large,
}

pub(super) struct Backlog {
    /// The cost of the messages that were queued and not yet released, by [`QueueKind`].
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

    /// Takes note of a link that has become ready. Replies to a lossy peer become droppable.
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

    /// Returns whether `send` must wait or, for [`QueueKind::Reply`], whether delivery must pause.
    pub fn is_full(&self, account: Account) -> bool {
        let bytes = self.bytes[account as usize];
        match account {
            Account::Replied if self.dialled => bytes >= DIALER_QUEUES * self.limit,
            _ => bytes >= self.limit || self.charges[account as usize].has_fair_share(),
        }
    }

    /// Fails if the peer has left so many replies unread that it must be dropped.
    pub fn check_replies(&self) -> Result<(), Error> {
        let found = self.bytes[Account::Replied as usize] as u64;
        let limit = (MOST_QUEUES * self.limit + self.max_message) as u64;
        Error::check_limit("a backlog of replies", found, limit, "ms_send_queue_bytes")
    }

    /// Adds a message. Returns whether the charge on the memory budget has grown.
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
