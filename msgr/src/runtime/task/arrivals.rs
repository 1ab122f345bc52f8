//! Times the way of each message from its first byte to its handler, with no read of the clock of its own.

use std::time::Instant;

use crate::runtime::mailbox::Mailbox;
use crate::{Arrival, Hold};

pub(super) struct Arrivals {
    /// This is about the next message, as far as it has come.
    next: Arrival,
    /// What that message waited for at the end of the latest turn.
    hold: Option<Hold>,
    /// Whether the mailbox shows a message that waits.
    is_published: bool,
}

impl Arrivals {
    pub(super) fn new(now: Instant) -> Self {
        Self { next: Arrival::at(now), hold: None, is_published: false }
    }

    /// Takes note of a read. `is_first` says that nothing of a message had arrived before.
    #[inline]
    pub(super) fn handle_read(&mut self, is_first: bool, now: Instant) {
        if is_first {
            (self.next, self.hold) = (Arrival::at(now), None);
        }
        self.next.all_read = now;
    }

    /// Returns the arrival of the message that is about to be dispatched.
    #[inline]
    pub(super) fn dispatch(&mut self, mailbox: &Mailbox, now: Instant) -> Arrival {
        if std::mem::take(&mut self.is_published) {
            mailbox.publish_held_message(None);
        }
        let arrival = self.next.after(self.hold.take().unwrap_or(Hold::Dispatch), now);
        // A session reads only once it has dispatched all that it has. So whatever is left came with the latest read.
        self.next = Arrival::at(arrival.all_read);
        arrival
    }

    /// Takes note of what the next message waits for at the end of a turn, if any of it has arrived.
    #[inline]
    pub(super) fn end_turn(&mut self, hold: Option<Hold>, mailbox: &Mailbox, now: Instant) {
        if hold != self.hold || hold.is_some() != self.is_published {
            self.next = self.next.after(self.hold.unwrap_or(Hold::Dispatch), now);
            (self.hold, self.is_published) = (hold, hold.is_some());
            mailbox.publish_held_message(hold.map(|hold| (self.next, hold)));
        }
    }
}
