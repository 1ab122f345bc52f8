//! Shares one worker's time among its connections, by start-time fair queueing.
//!
//! A *turn* here is all that a connection does until its task yields, which may be several reads and writes.
//!
//! A worker runs its ready tasks in order of arrival, and polls the sockets only between them. So a connection
//! whose turn is not due waits here instead, and waiters are let go in *slices* of time, with a poll of the sockets
//! before each. These invariants hold:
//!
//! 1. A connection that has used less than its share waits for at most two slices, besides the turns that began
//!    in them.
//! 2. Connections that always have work get equal time, whatever their requests cost.
//! 3. But none waits for much more than a second, or than one turn of each other.

use std::collections::BTreeMap;
use std::time::Duration;

/// A slice is short beside a light client's patience, and long beside the 2 µs that a poll takes.
const SLICE: Duration = Duration::from_micros(500);

/// A connection that has been idle may use this much before it has to wait like the busy ones.
const CREDIT: Duration = Duration::from_millis(1);

/// A connection waits while each other one catches up with it. So it gets no further ahead than they can all
/// come in this time, or its peer would take the silence for a fault.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// The most bytes that a small turn moves.
const SMALL_BYTES: u64 = 16 << 10;
/// The longest time that a small turn takes.
pub const SMALL_TIME: Duration = Duration::from_micros(200);
/// Most of a small turn's time goes to system calls that a busy connection spreads over many requests, so it is
/// charged only this fraction.
const SMALL_FRACTION: u32 = 8;

/// A handler that blocks uses no CPU, so the time in handlers counts too. But the kernel may have run another thread
/// meanwhile. So that time counts only up to twice a recent turn's length, plus this.
const SUDDEN_TIME: Duration = Duration::from_micros(50);

/// A turn whose CPU time is not measured costs at least the kernel's copy of its bytes, at this speed.
const BYTES_PER_NANOSECOND: u64 = 4;

/// What one turn has taken.
#[derive(Clone, Copy)]
pub struct Turn {
    /// The time from its beginning to its end. That is not charged, since a write often makes the kernel run the reader.
    pub length: Duration,
    /// The CPU time. It need not be measured while nobody waits, or for a turn under [`SMALL_TIME`].
    pub on_cpu: Duration,
    /// The part of `length` that handlers have taken, with the reads of their messages.
    pub in_handlers: Duration,
    /// The bytes that were read and written.
    pub bytes: u64,
}

/// The worker's time that one connection has used.
#[derive(Default)]
pub struct TimeUsed {
    /// The virtual time at which the connection's next turn is due.
    due: Duration,
    /// The length of the longest recent turn. It falls by an eighth with each later one.
    longest: Duration,
}

/// One worker's queue of turns. `T` is whatever wakes a connection.
pub struct Turns<T> {
    /// The waiters with the likely lengths of their turns, by when they are due and by their ids.
    waiters: BTreeMap<(Duration, u64), (Duration, T)>,
    /// The virtual time at which the latest turn was due.
    clock: Duration,
    spent_in_slice: Duration,
    latest_id: u64,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        let (waiters, clock, spent_in_slice, latest_id) = Default::default();
        Self { waiters, clock, spent_in_slice, latest_id }
    }
}

impl<T> Turns<T> {
    /// Returns whether a connection may take a turn now. If not, it waits for [`next_slice`](Self::next_slice).
    #[inline]
    pub fn ask(&mut self, id: u64, used: &mut TimeUsed, waker: impl FnOnce() -> T) -> bool {
        used.due =
            used.due.clamp(self.clock.saturating_sub(CREDIT), self.clock + self.max_lead() / 2);
        let has_time = self.spent_in_slice < SLICE || self.latest_id == id;
        let may_begin = has_time && self.waiters.is_empty();
        if may_begin {
            self.clock = self.clock.max(used.due);
        } else {
            self.waiters.insert((used.due, id), (used.longest, waker()));
        }
        may_begin
    }

    /// Returns whether a connection that had to wait still does.
    pub fn is_waiting(&self, id: u64, used: &TimeUsed) -> bool {
        self.waiters.contains_key(&(used.due, id))
    }

    /// Returns whether any connection waits.
    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// Records a turn.
    #[inline]
    pub fn end(
        &mut self,
        id: u64,
        used: &mut TimeUsed,
        Turn { length, on_cpu, in_handlers, bytes }: Turn,
    ) {
        self.spent_in_slice += length;
        self.latest_id = id;
        let in_handlers = in_handlers.min(2 * used.longest + SUDDEN_TIME);
        let time = on_cpu.max(in_handlers).max(Duration::from_nanos(bytes / BYTES_PER_NANOSECOND));
        used.longest = time.max(used.longest - used.longest / 8);
        let is_small = bytes <= SMALL_BYTES && time <= SMALL_TIME;
        used.due += if is_small { time / SMALL_FRACTION } else { time };
    }

    /// Records that the worker polls its sockets for a reason of its own.
    pub fn end_slice(&mut self) {
        self.spent_in_slice = Duration::ZERO;
    }

    /// Begins a slice, and adds the waiters whose turns fill it to `due`, in their order. Those that are far ahead
    /// of the first stay, so that a connection with short turns gets more of them.
    pub fn next_slice(&mut self, due: &mut Vec<T>) {
        self.spent_in_slice = Duration::ZERO;
        let mut planned = Duration::ZERO;
        let Some(horizon) = self.waiters.first_key_value().map(|((due, _), _)| *due + SLICE) else {
            return;
        };
        while planned < SLICE
            && let Some(first) = self.waiters.first_entry().filter(|it| it.key().0 <= horizon)
        {
            self.clock = self.clock.max(first.key().0);
            let (length, waker) = first.remove();
            // The length of a first turn is not known.
            planned += if length.is_zero() { SUDDEN_TIME } else { length };
            due.push(waker);
        }
        // A crowd may have come since the last waiter asked.
        let too_late = self.clock + self.max_lead();
        due.extend(
            self.waiters.last_entry().filter(|it| it.key().0 > too_late).map(|it| it.remove().1),
        );
    }

    fn max_lead(&self) -> Duration {
        LONGEST_WAIT / (1 + self.waiters.len() as u32)
    }
}
