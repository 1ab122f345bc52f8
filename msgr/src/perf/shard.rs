//! One worker's counters. Each worker writes only its own [`Shard`], with plain stores, and a
//! reader sums the shards. No counter is ever reset.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::Counter;
use super::table::{Histogram, Stat};

/// Each message type below this has its own counters. Higher types share the last entry, so that no
/// peer can make the table grow.
pub const MESSAGE_TYPES: usize = 128;

/// Bucket `n` of a histogram counts the values from 2^(n-1) to below 2^n. The last bucket also
/// counts all larger values.
pub const BUCKETS: usize = 40;

thread_local! {
    static CURRENT: OnceCell<Arc<Shard>> = const { OnceCell::new() };
}

static ELSEWHERE: [AtomicU64; Stat::ALL.len()] = [const { AtomicU64::new(0) }; _];

/// A number that only one thread writes, so it needs no atomic read-modify-write.
#[derive(Debug, Default)]
pub struct Count(AtomicU64);

impl Count {
    /// Returns the value.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub(super) fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    pub(super) fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }
}

/// The number of values and their sum, as in Ceph's `avgcount` and `sum`.
#[derive(Default)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct AvgCount {
    pub count: Count,
    pub sum: Count,
}

impl AvgCount {
    fn add(&self, value: u64) {
        self.count.add(1);
        self.sum.add(value);
    }
}

/// The direction of a message.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Direction {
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
    pub by_type: [[AvgCount; 2]; MESSAGE_TYPES],
    /// The buckets, indexed by [`Histogram`].
    pub histograms: [[AvgCount; BUCKETS]; Histogram::ALL.len()],
}

impl Shard {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            stats: std::array::from_fn(|_| Count::default()),
            events: Default::default(),
            by_type: std::array::from_fn(|_| Default::default()),
            histograms: std::array::from_fn(|_| std::array::from_fn(|_| AvgCount::default())),
        })
    }

    /// Makes this the shard that the calling thread counts in.
    pub(crate) fn set_current(self: Arc<Self>) {
        CURRENT.with(|current| _ = current.set(self));
    }
}

/// A thread that is not a worker has no shard.
#[inline]
fn with_current<T>(write: impl FnOnce(&Shard) -> T) -> Option<T> {
    CURRENT.try_with(|current| current.get().map(|shard| write(shard))).ok()?
}

#[inline]
pub(crate) fn add(stat: Stat, amount: usize) {
    with_current(|shard| shard.stats[stat as usize].add(amount as u64));
}

/// Counts bytes of a payload that were copied. Any thread may do that, as when it sends a message.
#[inline]
pub fn add_copy(bytes: usize) {
    add_anywhere(Stat::CopiedBytes, bytes);
}

/// Counts bytes of a payload that were summed.
#[inline]
pub(crate) fn add_checksum(bytes: usize) {
    add_anywhere(Stat::ChecksummedBytes, bytes);
}

#[inline]
fn add_anywhere(stat: Stat, amount: usize) {
    if amount > 0 && with_current(|shard| shard.stats[stat as usize].add(amount as u64)).is_none() {
        ELSEWHERE[stat as usize].fetch_add(amount as u64, Ordering::Relaxed);
    }
}

/// Returns what the threads that are no workers have counted.
pub fn counted_elsewhere(stat: Stat) -> u64 {
    ELSEWHERE[stat as usize].load(Ordering::Relaxed)
}

pub(super) fn add_event(counter: Counter) {
    with_current(|shard| shard.events[counter as usize].add(1));
}

/// Counts a message. Returns how many of its type this worker has counted in that direction.
#[inline]
pub(crate) fn add_message(direction: Direction, (kind, size): (u16, usize)) -> Option<u64> {
    with_current(|shard| {
        let messages = &shard.by_type[usize::from(kind).min(MESSAGE_TYPES - 1)][direction as usize];
        messages.add(size as u64);
        messages.count.get()
    })
}

#[inline]
pub(crate) fn record(histogram: Histogram, value: u64) {
    let bucket = ((u64::BITS - value.leading_zeros()) as usize).min(BUCKETS - 1);
    with_current(|shard| shard.histograms[histogram as usize][bucket].add(value));
}

/// Adds a time to one of the calling worker's histograms.
#[inline]
pub fn record_time(histogram: Histogram, time: Duration) {
    record(histogram, time.as_nanos() as u64);
}
