//! The counters of the workers and messengers, and the current state of each thread.

pub mod activity;
mod counter;
mod counters;
mod named_enum;
mod shard;
mod table;

pub use counter::Counter;
pub(crate) use counters::Counters;
pub use shard::{
    AvgCount, BUCKETS, Count, Direction, MESSAGE_TYPES, Shard, add_copy, counted_elsewhere,
    record_time,
};
pub(crate) use shard::{add, add_checksum, add_message, record};
pub use table::{Histogram, Stat};
