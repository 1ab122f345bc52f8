//! The way of a received message from its first byte to its handler.

use std::time::{Duration, Instant};

/// When a message arrived, and how long the messenger held it back.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// When its first byte was read. The time that it spent in the socket before that is not known.
    pub first_byte: Instant,
    /// When its last byte was read, or the latest so far.
    pub all_read: Instant,
    /// When it was given to the handler. Until then this is when its present [`Hold`] began.
    pub dispatched: Instant,
    /// The time that it waited for memory, for itself or for its reply.
    pub memory_wait: Duration,
    /// The time that it waited for its policy's throttle.
    pub throttle_wait: Duration,
}

impl Arrival {
    /// Returns the arrival of a message that has waited for nothing.
    pub fn at(now: Instant) -> Self {
        let (memory_wait, throttle_wait) = Default::default();
        Self { first_byte: now, all_read: now, dispatched: now, memory_wait, throttle_wait }
    }

    /// Returns the arrival after a hold that has lasted until `now`.
    #[inline]
    pub fn after(mut self, hold: Hold, now: Instant) -> Self {
        let since = std::mem::replace(&mut self.dispatched, now);
        match hold {
            Hold::Memory => self.memory_wait += now.saturating_duration_since(since),
            Hold::Throttle => self.throttle_wait += now.saturating_duration_since(since),
            Hold::Bytes | Hold::Dispatch => {}
        }
        self
    }
}

/// What keeps a connection's next message from its handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// The peer has not sent all of it.
    Bytes,
    /// `ms_memory_budget` has no room for it or for its reply, or its peer has left too many replies unread.
    Memory,
    /// Its policy's throttle is used up.
    Throttle,
    /// The connection is paused, its class of traffic has had its share, or the worker serves others first.
    Dispatch,
}
