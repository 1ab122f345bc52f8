//! The counts of events that [`Messenger::count`](crate::Messenger::count) returns.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{Counter, shard};

/// One messenger's counters. No counter changes with every message, so they may share cache lines.
#[derive(Default)]
pub(crate) struct Counters([AtomicU64; Counter::ALL.len()]);

impl Counters {
    pub(crate) fn add(&self, counter: Counter) {
        self.0[counter as usize].fetch_add(1, Ordering::Relaxed);
        shard::add_event(counter);
    }

    pub(crate) fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].load(Ordering::Relaxed)
    }
}
