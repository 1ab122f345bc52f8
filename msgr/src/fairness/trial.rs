//! Lets a new connection show that it is fast, while slow ones fill the rest of a pool.
//!
//! A crowd behind one slow link looks the same at first. So only one connection is on trial at a time, only
//! soon after it has asked, and a failed trial is paid for out of a credit.

use std::time::Duration;

use super::pace::Lap;

/// A new waiter can get a trial for this long. That outlasts two failed trials of others.
pub(super) const WINDOW: Duration = Duration::from_secs(3);

/// The credit grows by this fraction of what the slow lane is granted. So failed trials take at most a
/// fifth of the memory that returns, and clients that keep reconnecting cannot starve those that wait.
const REFILL_FRACTION: usize = 4;

pub(super) struct Trials {
    /// The connection that is on trial, and the credit that it has taken.
    current: Option<(u64, usize)>,
    credit: usize,
    max_credit: usize,
}

impl Trials {
    pub(super) fn new(max_credit: usize) -> Self {
        Self { current: None, credit: max_credit, max_credit }
    }

    pub(super) fn allows(&self, size: usize) -> bool {
        self.current.is_none() && size <= self.credit
    }

    pub(super) fn is_of(&self, id: u64) -> bool {
        self.current.is_some_and(|(current, _)| current == id)
    }

    pub(super) fn begin(&mut self, id: u64, size: usize) {
        debug_assert!(self.allows(size));
        (self.current, self.credit) = (Some((id, size)), self.credit - size);
    }

    /// Ends this connection's trial. Returns `false` if it had none.
    pub(super) fn end(&mut self, id: u64, lap: Lap) -> bool {
        let Some((_, size)) = self.current.take_if(|(current, _)| *current == id) else {
            return false;
        };
        self.add_credit(if lap == Lap::Prompt { size } else { 0 });
        true
    }

    pub(super) fn record_slow_grant(&mut self, size: usize) {
        self.add_credit(size / REFILL_FRACTION);
    }

    fn add_credit(&mut self, bytes: usize) {
        self.credit = (self.credit + bytes).min(self.max_credit);
    }
}
