//! A check that runs four times a second while a connection is active or holds memory. It drops a
//! peer that has stalled while others wait for its memory, and frees what a burst has left.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admission::Admission;
use super::link_io::LinkIo;
use super::recv_charge::RecvCharge;
use crate::Counter;
use crate::proto::Session;
use crate::runtime::budget::{CHARGE_UNIT, STALLED};
use crate::runtime::mailbox::Mailbox;
use crate::runtime::messenger_state::MessengerState;
use crate::transport::Transport;

const INTERVAL: Duration = Duration::from_millis(250);

/// A peer has stalled if it has missed its target in this many checks in a row. Checks are counted
/// instead of seconds, so that no peer is blamed for a pause of our own.
const STALL_CHECKS: u32 = 4;
/// The target is this fraction of the memory that is held for the peer.
const STALL_FRACTION: usize = 16;

/// A peer that once needed over a second for its replies counts as a slow reader for this long.
const SLOW_READER_TIME: Duration = Duration::from_secs(10);

/// Fewer bytes than this cannot have grown a queue much, and so need no check.
const BURST_BYTES: u64 = 8 << 10;

/// A connection that moves this many bytes between two checks is busy. It keeps capacity for
/// [`BUSY_CAPACITY`] messages in each of its queues, because it would allocate that again at once.
const BUSY_BYTES: u64 = 256 << 10;
const BUSY_CAPACITY: usize = 128;
/// That capacity is not charged to the budget, so only this many of a worker's connections count as
/// busy at once.
const MAX_BUSY: usize = 8;

thread_local! {
    /// Each busy connection holds a clone, so the reference count gives their number.
    static BUSY: Arc<()> = Arc::default();
}

#[derive(Default)]
pub(super) struct StallCheck {
    pub due: Option<Instant>,
    /// The value of [`LinkIo::bytes_moved`] at the latest check.
    bytes_at_check: u64,
    /// This is set if the latest check found the connection busy.
    busy: Option<Arc<()>>,
    /// This watches the peer send the rest of the frame that we hold a part of.
    peer_sends: Progress,
    /// This watches the peer read its replies.
    peer_reads: Progress,
    /// This does the same, but its target is all of the replies.
    peer_reads_all: Progress,
    slow_reader_until: Option<Instant>,
}

/// A peer's progress in one direction.
#[derive(Default)]
struct Progress {
    /// The bytes that the peer had moved when it last reached its target.
    bytes_at_target: u64,
    missed_checks: u32,
}

impl Progress {
    /// Records one check. The peer has moved `bytes` in all, and should have moved `target` more
    /// since it last reached its target.
    fn has_stalled(&mut self, bytes: u64, target: usize) -> bool {
        if bytes.saturating_sub(self.bytes_at_target) >= target as u64 {
            *self = Self { bytes_at_target: bytes, missed_checks: 0 };
        } else {
            self.missed_checks = self.missed_checks.saturating_add(1);
        }
        self.missed_checks >= STALL_CHECKS
    }
}

/// Returns the bytes that a peer must move while `held` are held for it.
fn target(held: usize) -> usize {
    if held < CHARGE_UNIT { 0 } else { held / STALL_FRACTION }
}

impl StallCheck {
    /// Runs the check if it is due, and schedules the next. Returns whether it ran.
    pub(super) fn run(
        &mut self,
        session: &mut Session,
        io: &mut LinkIo,
        admission: &mut Admission,
        recv_charge: &RecvCharge,
        (messenger, mailbox): (&MessengerState, &Mailbox),
        now: Instant,
    ) -> bool {
        let is_due = self.due.take_if(|due| now >= *due).is_some();
        if is_due {
            admission.is_slow_reader = self.is_slow_reader(io, mailbox, now);
            if self.holds_up_others(session, io, admission, recv_charge, mailbox) {
                messenger.counters.add(Counter::MemoryDrops);
                io.fault(STALLED, session, now);
            }
            self.update_busy(io.bytes_moved() - self.bytes_at_check);
            self.free_spare_memory(session, io, mailbox);
            self.bytes_at_check = io.bytes_moved();
        }
        if self.due.is_none()
            && (self.busy.is_some()
                || io.bytes_moved() - self.bytes_at_check >= BURST_BYTES
                || recv_charge.bytes() > 0
                || mailbox.is_blocked_on_peer()
                || session.link().is_some_and(|link| !link.output().is_empty()))
        {
            self.due = Some(now + INTERVAL);
        }
        is_due
    }

    /// Returns for how many messages each of the connection's queues may keep spare capacity.
    pub(super) fn kept_capacity(&self) -> usize {
        if self.busy.is_some() { BUSY_CAPACITY } else { 0 }
    }

    fn update_busy(&mut self, bytes_moved: u64) {
        self.busy = None;
        if bytes_moved >= BUSY_BYTES {
            self.busy =
                Some(BUSY.with(Arc::clone)).filter(|it| Arc::strong_count(it) <= 1 + MAX_BUSY);
        }
    }

    fn is_slow_reader(&mut self, io: &LinkIo, mailbox: &Mailbox, now: Instant) -> bool {
        let replies = mailbox.queued_bytes().reply / CHARGE_UNIT * CHARGE_UNIT;
        if self.peer_reads_all.has_stalled(io.bytes_written, replies) {
            self.slow_reader_until = Some(now + SLOW_READER_TIME);
        }
        self.slow_reader_until.is_some_and(|until| now < until)
    }

    /// Returns whether the peer has stalled, and other connections wait for the memory it holds.
    fn holds_up_others(
        &mut self,
        session: &Session,
        io: &mut LinkIo,
        admission: &Admission,
        recv_charge: &RecvCharge,
        mailbox: &Mailbox,
    ) -> bool {
        let replies = mailbox.queued_bytes().reply;
        let stalls_reading = self.peer_reads.has_stalled(io.bytes_written, target(replies));
        // The peer is not to blame while we leave its bytes unread for a reason of our own.
        let waits_for_us = recv_charge.is_waiting() && io.has_input()
            || admission.is_waiting()
            || session.is_throttled() && !stalls_reading;
        let held = if waits_for_us { 0 } else { recv_charge.stall_check_bytes() };
        let arrived = io.bytes_read + io.footprint() as u64;
        let stalls_sending = self.peer_sends.has_stalled(arrived, target(held));
        stalls_reading && session.is_lossy() && mailbox.limits.replies.has_waiters()
            || stalls_sending && mailbox.limits.recv.has_waiters()
    }

    fn free_spare_memory(&self, session: &mut Session, io: &mut LinkIo, mailbox: &Mailbox) {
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
        if io.bytes_moved() != self.bytes_at_check {
            session.unshare_output();
        }
        mailbox.recheck_limits();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_few_of_a_workers_connections_keep_capacity() {
        let mut checks: Vec<_> = (0..100).map(|_| StallCheck::default()).collect();
        let mut keepers = |first_moves| {
            checks[0].update_busy(first_moves);
            checks[1..].iter_mut().for_each(|check| check.update_busy(BUSY_BYTES));
            (0..100).filter(|n| checks[*n].kept_capacity() > 0).collect::<Vec<_>>()
        };
        assert_eq!(keepers(BUSY_BYTES), Vec::from_iter(0..MAX_BUSY));
        assert_eq!(keepers(BUSY_BYTES - 1), Vec::from_iter(1..=MAX_BUSY));
    }
}
