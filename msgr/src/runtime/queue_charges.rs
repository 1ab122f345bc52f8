//! Accounts for the messages that a connection has queued for its peer, and says when they are too
//! many.

use super::budget::{Charge, PolicyLimits};
use crate::Error;
use crate::proto::{QueueLimit, QueuedBytes, Settings, Side};

/// If both sides stopped reading because of their own replies, neither would read the other's. So
/// the connecting side stops only at this many times `ms_send_queue_bytes`.
const CONNECTING_SIDE_REPLY_FACTOR: usize = 16;

/// Requests that were dispatched before reading stopped are still answered. A peer that lets those
/// answers pile up to this many times `ms_send_queue_bytes` is dropped.
const MAX_REPLY_FACTOR: usize = 32;

const LARGE_REPLY: usize = 64 << 10;

/// The likely size of a connection's next reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReplySize {
    /// The connection has not sent a reply yet.
    Unknown,
    Small,
    Large,
}

pub(super) struct QueueCharges {
    /// The messages that were queued and not yet released.
    bytes: QueuedBytes,
    send_charge: Charge,
    reply_charge: Charge,
    send_queue_bytes: usize,
    max_message: usize,
    /// This is set if this side opened the latest link.
    is_connecting_side: bool,
    /// The cost of the largest recent reply. It halves with each later one.
    recent_reply: Option<usize>,
}

impl QueueCharges {
    pub(super) fn new(settings: &Settings, limits: &PolicyLimits) -> Self {
        Self {
            bytes: QueuedBytes::default(),
            send_charge: Charge::new(&limits.budget, None),
            reply_charge: Charge::new(&limits.budget, None),
            send_queue_bytes: settings.send_queue_bytes as usize,
            max_message: settings.max_message_bytes as usize,
            is_connecting_side: false,
            recent_reply: None,
        }
    }

    /// Takes note of a link that has become ready. Replies to a lossy peer become droppable.
    pub(super) fn handle_link_ready(&mut self, side: Side, lossy: bool, limits: &PolicyLimits) {
        self.is_connecting_side = side == Side::Connecting;
        if lossy {
            self.reply_charge = Charge::new(&limits.budget, Some(&limits.replies));
            self.reply_charge.set(self.bytes.reply);
        }
    }

    pub(super) fn bytes(&self) -> QueuedBytes {
        self.bytes
    }

    pub(super) fn droppable(&self) -> usize {
        self.reply_charge.droppable()
    }

    /// Returns whether `send` must wait.
    pub(super) fn is_send_full(&self) -> bool {
        self.bytes.send >= self.send_queue_bytes || self.send_charge.is_at_share_limit()
    }

    /// Returns whether dispatch must pause, so that no more replies are made.
    pub(super) fn is_reply_full(&self) -> bool {
        if self.is_connecting_side {
            return self.bytes.reply >= CONNECTING_SIDE_REPLY_FACTOR * self.send_queue_bytes;
        }
        self.bytes.reply >= self.send_queue_bytes || self.reply_charge.is_at_share_limit()
    }

    /// Fails if the peer has left so many replies unread that it must be dropped.
    pub(super) fn check_replies(&self) -> Result<(), Error> {
        let (found, limit) =
            (self.bytes.reply, MAX_REPLY_FACTOR * self.send_queue_bytes + self.max_message);
        Error::check_limit(
            "a backlog of replies",
            found as u64,
            limit as u64,
            "ms_send_queue_bytes",
        )
    }

    /// Adds a message. Returns whether the charge on the memory budget has grown.
    pub(super) fn add(&mut self, limit: QueueLimit, cost: usize) -> bool {
        self.bytes.add(limit, cost);
        match limit {
            QueueLimit::Send => self.send_charge.set(self.bytes.send),
            QueueLimit::Reply => {
                self.recent_reply = Some(cost.max(self.recent_reply.unwrap_or(0) / 2));
                self.reply_charge.set(self.bytes.reply)
            }
        }
    }

    pub(super) fn release(&mut self, released: QueuedBytes) {
        debug_assert!(
            released.send <= self.bytes.send && released.reply <= self.bytes.reply,
            "a message is released once"
        );
        self.bytes.send -= released.send;
        self.bytes.reply -= released.reply;
        self.send_charge.set(self.bytes.send);
        self.reply_charge.set(self.bytes.reply);
    }

    pub(super) fn reply_size(&self) -> ReplySize {
        match self.recent_reply {
            // Only large replies wait for memory. The connecting side must not, for the same reason
            // as it has a higher limit.
            _ if self.is_connecting_side => ReplySize::Small,
            None => ReplySize::Unknown,
            Some(..LARGE_REPLY) => ReplySize::Small,
            Some(_) => ReplySize::Large,
        }
    }
}
