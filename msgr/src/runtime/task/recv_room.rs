//! Reserves memory for the frame that a session is reading, and pauses its reads while there is no room.
//!
//! A frame gets room for all of its rest at once. If frames took memory as their bytes came, a crowd of them would
//! fill the pool with beginnings, and could then finish only one at a time.

use std::task::Context;
use std::time::Instant;

use super::link_io::LinkIo;
use crate::Counter;
use crate::proto::{Backpressure, RecvUsage, Session};
use crate::runtime::budget::{ALLOWANCE, Claim};
use crate::runtime::mailbox::Mailbox;
use crate::runtime::messenger_state::MessengerState;

/// A read may always take this many bytes.
const MIN_READ: usize = 4 << 10;

/// A frame asks for room once this much of it has arrived. Claiming a length costs a peer nothing.
const ASK_FROM: usize = ALLOWANCE - MIN_READ;

pub(super) struct RecvRoom {
    pub claim: Claim,
    /// The usage at the end of the latest turn.
    usage: RecvUsage,
    /// The bytes that had been read when the latest frame ended, and those that have arrived since.
    frame_end: u64,
    arrived: usize,
    /// The memory that the unfinished frame may take in all, or 0 if it has not been given room.
    reserved: usize,
    /// When the frame began to wait, and for how many bytes.
    waiting: Option<(Instant, usize)>,
}

impl RecvRoom {
    pub(super) fn new(mailbox: &Mailbox) -> Self {
        let (usage, frame_end, arrived, reserved, waiting) = Default::default();
        let claim = Claim::new(&mailbox.limits.frames, mailbox.id);
        Self { claim, usage, frame_end, arrived, reserved, waiting }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Returns about how many more bytes the unfinished frame needs.
    pub(super) fn missing(&self) -> usize {
        self.usage.missing
    }

    /// Returns how much this turn may read, or `None` if it must wait for room.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        session: &mut Session,
        (messenger, mailbox): (&MessengerState, &Mailbox),
        now: Instant,
    ) -> Option<usize> {
        let (RecvUsage { held, missing, .. }, is_scarce) =
            (self.usage, self.claim.pool.is_scarce());
        // While memory is plentiful, `held` counts whole chunks, and so says little of what has arrived.
        let has_begun = self.arrived >= ASK_FROM || is_scarce && held >= ASK_FROM;
        if self.reserved == 0 && missing > 0 && has_begun && session.wants_input() {
            let (since, size) = self.waiting.unwrap_or((now, missing));
            // A lossless session may have to read on, to find its acks.
            let is_paused = mailbox.is_dispatch_paused() && session.is_lossy();
            if is_paused {
                self.claim.withdraw();
            }
            if !is_paused && self.claim.poll_take(cx, size).is_ready() {
                (self.reserved, self.waiting) = (self.claim.used(), None);
            } else if self.waiting.replace((since, size)).is_none() && !is_paused {
                messenger.counters.add(Counter::MemoryWaits);
            }
        } else if self.waiting.take().is_some() {
            self.claim.withdraw();
        }
        let served_since = |since| self.claim.pool.served_at().map_or(since, |at| at.max(since));
        session.set_backpressure(Backpressure {
            no_progress_since: self.waiting.map(|(since, _)| served_since(since)),
            is_blocked_on_peer: mailbox.is_blocked_on_peer(),
        });
        let max = match self.reserved {
            _ if !is_scarce => usize::MAX,
            0 => ALLOWANCE.saturating_sub(held).max(MIN_READ),
            _ => missing + ALLOWANCE,
        };
        self.waiting.is_none().then_some(max)
    }

    /// Measures and books what is held now. Call this at the end of each turn.
    pub(super) fn update(&mut self, session: &mut Session, io: &mut LinkIo) {
        let measure = |session: &Session, io: &mut LinkIo| {
            let usage = session.recv_usage();
            RecvUsage { held: usage.held + io.footprint(), ..usage }
        };
        let before = std::mem::replace(&mut self.usage, measure(session, io));
        let has_ended = self.usage.frames != before.frames || self.usage.held == 0;
        if has_ended {
            (self.frame_end, self.reserved) = (io.bytes_read, 0);
        }
        self.arrived = io.bytes_read.saturating_sub(self.frame_end) as usize;
        if self.usage.held > self.reserved.max(ASK_FROM) && self.claim.pool.is_scarce() {
            session.unshare_input();
            self.usage = measure(session, io);
        }
        let (used, needed) = (self.claim.used(), self.usage.held.max(self.reserved));
        if needed > used {
            self.claim.add(needed - used);
            self.claim.settle_if_more_is_held();
        } else if needed < used {
            // Only a message that has left shows how fast the connection is.
            let has_left = has_ended || self.usage.missing == 0;
            if has_left {
                self.claim.finish(used - needed)
            } else {
                self.claim.cancel(used - needed)
            }
        }
    }

    /// Gives back all memory, and the place in the pool's queue.
    pub(super) fn release(&mut self) {
        self.claim.withdraw();
        self.claim.cancel(self.claim.used());
    }
}
