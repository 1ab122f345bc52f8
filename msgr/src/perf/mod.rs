//! One worker's counters. Each worker writes only its own [`Shard`], with plain stores, and a
//! reader sums the shards. No counter is ever reset.

pub mod activity;
mod table;

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use self::table::{Spread, Stat};
use crate::{Counter, Message};

/// Each message type below this has its own counters. Higher types share the last entry, so that no
/// peer can make the table grow.
pub const KINDS: usize = 128;

/// Bucket `n` of a histogram counts the values from 2^(n-1) to below 2^n. The last bucket also
/// counts all larger values.
pub const BUCKETS: usize = 40;

thread_local! {
    static OWN: OnceCell<Arc<Shard>> = const { OnceCell::new() };
}

/// A number that only one thread writes, so it needs no atomic read-modify-write.
#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    /// Returns the value.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }
}

/// The number of values and their sum, as in Ceph's `avgcount` and `sum`.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Tally {
    pub count: Count,
    pub sum: Count,
}

impl Tally {
    fn add(&self, value: u64) {
        self.count.add(1);
        self.sum.add(value);
    }
}

/// The direction of a message.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Way {
    In,
    Out,
}

/// One worker's counters, on cache lines of their own.
#[repr(align(128))]
pub struct Shard {
    /// The totals, indexed by [`Stat`].
    pub stats: [Count; Stat::ALL.len()],
    /// The events, indexed by [`Counter`].
    pub events: [Count; Counter::ALL.len()],
    /// The messages and their bytes, indexed by message type and then by [`Direction`].
    pub kinds: [[Tally; 2]; KINDS],
    /// The buckets, indexed by [`Histogram`].
    pub histograms: [[Tally; BUCKETS]; Spread::ALL.len()],
}

impl Shard {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            stats: std::array::from_fn(|_| Count::default()),
            events: Default::default(),
            kinds: std::array::from_fn(|_| Default::default()),
            histograms: std::array::from_fn(|_| std::array::from_fn(|_| Tally::default())),
        })
    }

    /// Makes this the shard that the calling thread counts in.
    pub(crate) fn adopt(self: Arc<Self>) {
        OWN.with(|own| _ = own.set(self));
    }
}

/// A thread that is not a worker has no shard, and counts nothing.
#[inline]
fn with_own<T>(write: impl FnOnce(&Shard) -> T) -> Option<T> {
    OWN.try_with(|own| own.get().map(|shard| write(shard))).ok()?
}

#[inline]
pub(crate) fn add(stat: Stat, amount: usize) {
    with_own(|shard| shard.stats[stat as usize].add(amount as u64));
}

pub(crate) fn add_event(counter: Counter) {
    with_own(|shard| shard.events[counter as usize].add(1));
}

/// Counts a message. Returns how many of its type this worker has counted in that direction.
#[inline]
pub(crate) fn add_message(way: Way, message: &Message) -> Option<u64> {
    with_own(|shard| {
        let tally = &shard.kinds[usize::from(message.kind).min(KINDS - 1)][way as usize];
        tally.add(message.size() as u64);
        tally.count.get()
    })
}

#[inline]
pub(crate) fn record(spread: Spread, value: u64) {
    let bucket = ((u64::BITS - value.leading_zeros()) as usize).min(BUCKETS - 1);
    with_own(|shard| shard.histograms[spread as usize][bucket].add(value));
}

/// Adds a time to one of the calling worker's histograms.
#[inline]
pub fn record_time(spread: Spread, time: Duration) {
    record(spread, time.as_nanos() as u64);
}
