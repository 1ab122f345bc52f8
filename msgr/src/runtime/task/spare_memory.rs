//! Frees the memory that a burst has left with a connection, and bounds what the kernel buffers for it.

use std::sync::Arc;

use super::link_io::LinkIo;
use crate::proto::Session;
use crate::runtime::budget::Budget;
use crate::runtime::mailbox::Mailbox;
use crate::transport::Transport;

/// Fewer bytes than this cannot have grown a queue much, and so need no check.
const BURST_BYTES: u64 = 8 << 10;

/// A connection that moves this many bytes between two checks is busy. It keeps capacity for
/// [`BUSY_CAPACITY`] messages in each of its queues, because it would allocate that again at once.
const BUSY_BYTES: u64 = 256 << 10;
const BUSY_CAPACITY: usize = 128;
/// That capacity is not charged to the budget, so only this many of a worker's connections count as
/// busy at once.
const MAX_BUSY: usize = 8;

/// The connections that receive in bulk share socket buffers of this fraction of the budget. By default that fills
/// 100 Gbit/s at a round trip of 5 ms.
const BUFFERS_FRACTION: usize = 8;

/// The kernel grows a buffer as its bytes are read. So a connection's is checked after this many bytes at first, and
/// then after each sixteenth of its share.
const MIN_LIMIT_INTERVAL: u64 = 64 << 10;

thread_local! {
    /// Each busy connection holds a clone, so the reference count gives their number.
    static BUSY: Arc<()> = Arc::default();
}

#[derive(Default)]
pub(super) struct SpareMemory {
    /// The value of [`LinkIo::bytes_moved`] at the latest check.
    bytes_at_check: u64,
    /// This is set if the latest check found the connection busy.
    busy: Option<Arc<()>>,
    /// This is set while the connection counts among the budget's bulk receivers.
    bulk_receiver: Option<Arc<()>>,
    /// The bytes that had been read when the socket's buffer was last limited.
    read_at_limit: u64,
}

impl SpareMemory {
    /// Returns whether a check may find memory to free.
    pub(super) fn needs_check(&self, io: &LinkIo) -> bool {
        self.busy.is_some()
            || self.bulk_receiver.is_some()
            || io.bytes_moved() - self.bytes_at_check >= BURST_BYTES
    }

    /// Returns for how many messages each of the connection's queues may keep spare capacity.
    pub(super) fn kept_capacity(&self) -> usize {
        if self.busy.is_some() { BUSY_CAPACITY } else { 0 }
    }

    /// Limits the socket's receive buffer to its share. Otherwise each of a crowd of writers could leave megabytes in
    /// the kernel while it waits.
    #[inline]
    pub(super) fn limit_recv_buffer(&mut self, io: &mut LinkIo, budget: &Budget) {
        let read = io.bytes_read - self.read_at_limit;
        if read < MIN_LIMIT_INTERVAL {
            return;
        }
        let is_new = self.bulk_receiver.is_none();
        let receivers = self.bulk_receiver.get_or_insert_with(|| budget.bulk_receivers.clone());
        let share = budget.limit / BUFFERS_FRACTION / (Arc::strong_count(receivers) - 1);
        if is_new || read >= share as u64 / 16 {
            self.read_at_limit = io.bytes_read;
            io.transport().into_iter().for_each(|it| it.limit_recv_buffer(share));
        }
    }

    /// Runs the periodic check.
    pub(super) fn free(&mut self, session: &mut Session, io: &mut LinkIo, mailbox: &Mailbox) {
        let moved = io.bytes_moved() - self.bytes_at_check;
        self.update_busy(moved);
        self.bulk_receiver.take_if(|_| moved < BURST_BYTES && !io.has_input());
        mailbox.shrink(self.kept_capacity());
        session.shrink(self.kept_capacity());
        // Input is charged for the chunks that it keeps alive, so this only saves memory. A busy
        // connection would copy its bytes back at once.
        if self.busy.is_none() {
            session.unshare_input();
            io.unshare();
        }
        // A few paused connections would otherwise hold the whole pool, and all others would have to copy.
        if self.busy.is_none()
            && session.is_throttled()
            && let Some(transport) = io.transport().filter(|it| it.buffer_pool().is_some())
        {
            transport.release_buffers();
            session.copy_waiting_messages();
        }
        if moved > 0 {
            session.unshare_output();
        }
        self.bytes_at_check = io.bytes_moved();
    }

    fn update_busy(&mut self, bytes_moved: u64) {
        self.busy = None;
        if bytes_moved >= BUSY_BYTES {
            self.busy =
                Some(BUSY.with(Arc::clone)).filter(|it| Arc::strong_count(it) <= 1 + MAX_BUSY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_few_of_a_workers_connections_keep_capacity() {
        let mut checks: Vec<_> = (0..100).map(|_| SpareMemory::default()).collect();
        let mut keepers = |first_moves| {
            checks[0].update_busy(first_moves);
            checks[1..].iter_mut().for_each(|check| check.update_busy(BUSY_BYTES));
            (0..100).filter(|n| checks[*n].kept_capacity() > 0).collect::<Vec<_>>()
        };
        assert_eq!(keepers(BUSY_BYTES), Vec::from_iter(0..MAX_BUSY));
        assert_eq!(keepers(BUSY_BYTES - 1), Vec::from_iter(1..=MAX_BUSY));
    }
}
