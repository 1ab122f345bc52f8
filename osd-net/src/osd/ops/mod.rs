//! Tracks each request from its first byte until its reply has left, as Ceph's `OpTracker` does.
//!
//! | Module | Job |
//! | --- | --- |
//! | `record` | Holds the way of one request. |
//! | `tracker` | Holds the records of the requests in flight, and finds the slow ones. |
//! | `history` | Keeps the slowest of those that have finished. |
//! | `counters` | Counts requests, their bytes and their times, under Ceph's names. |

mod counters;
mod history;
mod record;
mod tracker;

pub(super) use self::record::Record;
pub(super) use self::tracker::{OpTracker, TrackedOp};
