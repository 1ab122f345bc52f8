//! A connection that is busy, or that holds memory, looks at itself four times a second.

use std::time::{Duration, Instant};

use super::SessionTask;
use crate::Counter;
use crate::driver::budget::{GRAIN, STALLED};
use crate::engine::Account;

const INTERVAL: Duration = Duration::from_millis(250);

/// A peer has stalled if it has not moved a sixteenth of what is held for it in so many reviews.
/// Reviews are counted, not seconds, so that a pause of our own is blamed on nobody.
const STALL_REVIEWS: u32 = 4;
const STALL_FRACTION: usize = 16;

/// A peer that once needed over a second for its replies counts as a slow reader for this long.
const SLOW_READER_TIME: Duration = Duration::from_secs(10);

/// Fewer bytes than this cannot have grown a queue much.
const BURST_BYTES: u64 = 8 << 10;

#[derive(Default)]
pub(super) struct Review {
    pub due: Option<Instant>,
    /// The bytes that had been read and written at the latest review.
    moved: u64,
    reading: Pace,
    writing: Pace,
    /// Like `writing`, but the peer must take all that is held for it.
    draining: Pace,
    slow_reader_until: Option<Instant>,
}

/// How well a peer keeps up in one direction.
#[derive(Default)]
struct Pace {
    /// The bytes that it had moved when it last kept up.
    mark: u64,
    slow_reviews: u32,
}

impl Pace {
    fn has_stalled(&mut self, moved: u64, held: usize) -> bool {
        if held < GRAIN || moved.saturating_sub(self.mark) >= (held / STALL_FRACTION) as u64 {
            *self = Self { mark: moved, slow_reviews: 0 };
        } else {
            self.slow_reviews = self.slow_reviews.saturating_add(1);
        }
        self.slow_reviews >= STALL_REVIEWS
    }
}

impl SessionTask {
    /// Call it at the end of each turn. Says whether another turn may find more to do.
    pub(super) fn review_if_due(&mut self, now: Instant) -> bool {
        let is_due = self.review.due.take_if(|due| now >= *due).is_some();
        if is_due {
            self.drop_if_stalled(now);
            self.free_spare_memory();
            self.review.moved = self.voice.total_moved();
        }
        if self.review.due.is_none() && self.needs_review() {
            self.review.due = Some(now + INTERVAL);
        }
        is_due
    }

    fn needs_review(&mut self) -> bool {
        self.voice.total_moved() - self.review.moved >= BURST_BYTES
            || self.intake.bytes() > 0
            || self.voice.mailbox().is_full()
            || self.session.link().is_some_and(|link| !link.output().is_empty())
    }

    /// A slow peer is left alone until another needs its memory.
    fn drop_if_stalled(&mut self, now: Instant) {
        let mailbox = self.voice.mailbox();
        let replies = mailbox.backlog()[Account::Replied as usize];
        let reads_slowly = self.review.writing.has_stalled(self.voice.written.get(), replies);
        if self
            .review
            .draining
            .has_stalled(self.voice.written.get(), replies / GRAIN * GRAIN * STALL_FRACTION)
        {
            self.review.slow_reader_until = Some(now + SLOW_READER_TIME);
        }
        self.admission.is_slow_reader = self.review.slow_reader_until.is_some_and(|it| now < it);
        // A peer that has sent nothing more is not held up by its wait for memory.
        let is_held_up = self.intake.is_waiting() && self.stream.has_input()
            || self.admission.is_waiting()
            || self.session.awaits_admission() && !reads_slowly;
        let (arrived, intake) =
            (self.voice.read.get() + self.stream.footprint() as u64, self.intake.stake());
        let writes_slowly =
            self.review.reading.has_stalled(arrived, if is_held_up { 0 } else { intake });
        if reads_slowly && self.session.is_lossy() && mailbox.limits.replies.has_waiters()
            || writes_slowly && mailbox.limits.intake.has_waiters()
        {
            self.voice.hub.counters.add(Counter::MemoryDrops);
            self.stream.fail(STALLED, &mut self.session, now);
        }
    }

    fn free_spare_memory(&mut self) {
        self.mail.messages.shrink_to_fit();
        self.voice.mailbox().shrink();
        self.session.shrink();
        self.session.unshare_intake();
        self.stream.unshare();
        if self.voice.total_moved() != self.review.moved {
            self.session.unshare_output();
        }
        // The budget may have room again, though this connection has released nothing.
        self.voice.mailbox().release([0; 2]);
    }
}
