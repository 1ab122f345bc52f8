//! The counters of the workers and messengers, and the current state of each thread.

pub mod activity;
mod counters;
mod shard;
mod table;

pub(crate) use counters::Counters;
pub use shard::{AvgCount, BUCKETS, Count, Direction, MESSAGE_TYPES, Shard, record_time};
pub(crate) use shard::{add, add_message, record};
pub use table::{Histogram, Stat};
