//! Accounts for the messages that a connection has queued for its peer, and says when they are too
//! many.

use super::budget::{ALLOWANCE, Budget, Charge};
use crate::Error;
use crate::proto::{QueueLimit, QueuedBytes, Settings, Side};

/// If both sides stopped reading because of their own replies, neither would read the other's. So
/// the connecting side stops only at this many times `ms_send_queue_bytes`.
const CONNECTING_SIDE_REPLY_FACTOR: usize = 16;

/// Requests that were dispatched before reading stopped are still answered. A peer that lets those
/// answers pile up to this many times `ms_send_queue_bytes` is dropped.
const MAX_REPLY_FACTOR: usize = 32;

pub(super) struct QueueCharges {
    /// The messages that were queued and not yet released.
    bytes: QueuedBytes,
    send_charge: Charge,
    /// This is `None` for a lossy client, whose replies count against the pool for those.
    reply_charge: Option<Charge>,
    send_queue_bytes: usize,
    max_message: usize,
    /// This is set if this side opened the latest link.
    is_connecting_side: bool,
}

impl QueueCharges {
    pub(super) fn new(settings: &Settings, budget: &Budget) -> Self {
        Self {
            bytes: QueuedBytes::default(),
            send_charge: Charge::new(&budget.queues),
            reply_charge: Some(Charge::new(&budget.queues)),
            send_queue_bytes: settings.send_queue_bytes as usize,
            max_message: settings.max_message_bytes as usize,
            is_connecting_side: false,
        }
    }

    /// Takes note of a link that has become ready. Returns the bytes of the replies that now belong to a lossy client.
    pub(super) fn handle_link_ready(&mut self, side: Side, lossy: bool) -> usize {
        self.is_connecting_side = side == Side::Connecting;
        let is_client = lossy && !self.is_connecting_side;
        self.reply_charge.take_if(|_| is_client).map_or(0, |_| self.bytes.reply)
    }

    pub(super) fn is_for_lossy_client(&self) -> bool {
        self.reply_charge.is_none()
    }

    pub(super) fn bytes(&self) -> QueuedBytes {
        self.bytes
    }

    /// Returns whether `send` must wait with a message of this band. A queue that is full of less urgent messages
    /// still has a part for each band, so that together they can add at most its size again.
    #[inline]
    pub(super) fn is_send_full(&self, band: u8) -> bool {
        let as_urgent = || self.bytes.send_from(band);
        self.bytes.send >= self.send_queue_bytes
            && as_urgent() >= self.send_queue_bytes / QueuedBytes::BANDS
            || self.send_charge.is_at_share_limit() && as_urgent() >= ALLOWANCE
    }

    /// Returns whether dispatch must pause, so that no more replies are made.
    pub(super) fn is_reply_full(&self) -> bool {
        if self.is_connecting_side {
            return self.bytes.reply >= CONNECTING_SIDE_REPLY_FACTOR * self.send_queue_bytes;
        }
        self.bytes.reply >= self.send_queue_bytes
            || self.reply_charge.as_ref().is_some_and(Charge::is_at_share_limit)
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

    #[inline]
    pub(super) fn add(&mut self, limit: QueueLimit, band: u8, cost: usize) {
        self.bytes.add(limit, band, cost);
        self.update_charges();
    }

    pub(super) fn release(&mut self, released: &QueuedBytes) {
        self.bytes.subtract(released);
        self.update_charges();
    }

    #[inline]
    fn update_charges(&mut self) {
        self.send_charge.set(self.bytes.send);
        self.reply_charge.iter_mut().for_each(|charge| charge.set(self.bytes.reply));
    }
}
