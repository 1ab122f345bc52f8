//! Bounds what the kernel buffers for a connection. Those that move bulk data share a part of the budget for that, and
//! all others keep the small buffers that they began with.

use std::sync::Arc;

use super::link_io::LinkIo;
use crate::proto::Session;
use crate::runtime::budget::Budget;

/// The shares add up to this fraction of the budget, in each direction. By default that is 128 MiB, or twice
/// what 100 Gbit/s has in flight at a round trip of 5 ms.
const BUDGET_FRACTION: usize = 8;

/// A connection counts once it has moved this many bytes. Its limits are then renewed after each sixteenth of its share.
const BULK_BYTES: u64 = 64 << 10;

/// A socket holds at most this fraction of what has been written to it, so a peer that never reads gets no share.
const WRITTEN_FRACTION: u64 = 4;

#[derive(Default)]
pub(super) struct SocketShare {
    /// This is set while the connection counts among the budget's bulk sockets.
    membership: Option<Arc<()>>,
    /// The values of [`LinkIo::bytes_moved`] when the limits were last set, and at the latest check.
    bytes_at_limit: u64,
    bytes_at_check: u64,
}

impl SocketShare {
    pub(super) fn needs_check(&self) -> bool {
        self.membership.is_some()
    }

    /// Renews the socket's limits if that is due. Call this at the end of each turn.
    #[inline]
    pub(super) fn update(&mut self, io: &mut LinkIo, budget: &Budget) {
        let moved = io.bytes_moved() - self.bytes_at_limit;
        if moved < BULK_BYTES {
            return;
        }
        let is_new = self.membership.is_none();
        let members = self.membership.get_or_insert_with(|| budget.bulk_sockets.clone());
        let share = budget.limit / BUDGET_FRACTION / (Arc::strong_count(members) - 1);
        if is_new || moved >= share as u64 / 16 {
            self.bytes_at_limit = io.bytes_moved();
            let unsent = (io.bytes_written / WRITTEN_FRACTION).min(share as u64) as usize;
            io.transport().into_iter().for_each(|it| it.limit_socket_buffers(share, unsent));
        }
    }

    /// Runs the periodic check. A connection that has gone quiet leaves its share to the others, unless its socket is in use.
    pub(super) fn check(&mut self, session: &mut Session, io: &mut LinkIo) {
        let earlier = std::mem::replace(&mut self.bytes_at_check, io.bytes_moved());
        let is_quiet = self.bytes_at_check - earlier < BULK_BYTES;
        let has_output = session.link().is_some_and(|link| !link.output().is_empty());
        self.membership.take_if(|_| is_quiet && !has_output && !io.has_input());
    }
}
