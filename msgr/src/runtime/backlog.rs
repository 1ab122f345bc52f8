//! Accounts for the messages that a connection has queued for its peer, and says when they are too
//! many.

use super::budget::{Charge, PolicyLimits};
use crate::Error;
use crate::proto::{QueueKind, Settings, Side};

/// If both sides stopped reading because of their own replies, neither would read the other's. So
/// the connecting side stops only at this many times `ms_send_queue_bytes`.
const CONNECTING_SIDE_QUEUES: usize = 16;

/// Requests that were dispatched before reading stopped are still answered. A peer that lets those
/// answers pile up to this many times `ms_send_queue_bytes` is dropped.
const MAX_QUEUES: usize = 32;

const LARGE_REPLY: usize = 64 << 10;

/// The likely size of a connection's next reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReplySize {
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
    /// This is set if this side opened the latest link.
    is_connecting_side: bool,
    /// The cost of the largest recent reply. It halves with each later one.
    recent_reply: Option<usize>,
}

impl Backlog {
    pub fn new(settings: &Settings, limits: &PolicyLimits) -> Self {
        Self {
            bytes: [0; 2],
            charges: [(); 2].map(|()| Charge::new(&limits.budget, None)),
            limit: settings.send_queue_bytes as usize,
            max_message: settings.max_message_bytes as usize,
            is_connecting_side: false,
            recent_reply: None,
        }
    }

    /// Takes note of a link that has become ready. Replies to a lossy peer become droppable.
    pub fn handle_link_ready(&mut self, side: Side, lossy: bool, limits: &PolicyLimits) {
        self.is_connecting_side = side == Side::Connecting;
        if lossy {
            let charge = &mut self.charges[QueueKind::Reply as usize];
            *charge = Charge::new(&limits.budget, Some(&limits.replies));
            charge.set(self.bytes[QueueKind::Reply as usize]);
        }
    }

    pub fn bytes(&self) -> [usize; 2] {
        self.bytes
    }

    pub fn droppable(&self) -> usize {
        self.charges[QueueKind::Reply as usize].droppable()
    }

    /// Returns whether `send` must wait or, for [`QueueKind::Reply`], whether dispatch must pause.
    pub fn is_full(&self, kind: QueueKind) -> bool {
        let bytes = self.bytes[kind as usize];
        match kind {
            QueueKind::Reply if self.is_connecting_side => {
                bytes >= CONNECTING_SIDE_QUEUES * self.limit
            }
            _ => bytes >= self.limit || self.charges[kind as usize].has_fair_share(),
        }
    }

    /// Fails if the peer has left so many replies unread that it must be dropped.
    pub fn check_replies(&self) -> Result<(), Error> {
        let found = self.bytes[QueueKind::Reply as usize] as u64;
        let limit = (MAX_QUEUES * self.limit + self.max_message) as u64;
        Error::check_limit("a backlog of replies", found, limit, "ms_send_queue_bytes")
    }

    /// Adds a message. Returns whether the charge on the memory budget has grown.
    pub fn add(&mut self, kind: QueueKind, cost: usize) -> bool {
        if let QueueKind::Reply = kind {
            self.recent_reply = Some(cost.max(self.recent_reply.unwrap_or(0) / 2));
        }
        self.bytes[kind as usize] += cost;
        self.charges[kind as usize].set(self.bytes[kind as usize])
    }

    pub fn release(&mut self, costs: [usize; 2]) {
        for ((bytes, charge), cost) in self.bytes.iter_mut().zip(&mut self.charges).zip(costs) {
            *bytes -= cost;
            charge.set(*bytes);
        }
    }

    pub fn reply_size(&self) -> ReplySize {
        match self.recent_reply {
            _ if self.is_connecting_side => ReplySize::Small,
            None => ReplySize::Unknown,
            Some(..LARGE_REPLY) => ReplySize::Small,
            Some(_) => ReplySize::Large,
        }
    }
}
