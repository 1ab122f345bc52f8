//! Spreads connections over the workers by the time that they take.
//!
//! A connection moves only if that lowers the greater of the two workers' loads by a margin. So moves end once the
//! loads are steady, and one busy connection never chases an idle worker.

use std::time::Duration;

/// A load is a share of a worker's time, of which this is the whole.
pub const FULL_LOAD: u32 = 1 << 20;

/// A worker with less load than this has time for all its connections, and keeps them.
const RELAXED: u32 = FULL_LOAD / 2;

/// Loads that differ by less than this count as equal, since they vary as much by chance.
const MARGIN: u32 = FULL_LOAD / 8;

/// Returns a connection's load, after it has been `busy` in the time that has `elapsed`. The `earlier` load has half
/// of the weight, so that one burst moves nothing.
pub fn next_load(earlier: u32, busy: Duration, elapsed: Duration) -> u32 {
    if busy.is_zero() {
        return 0;
    }
    let latest = busy.div_duration_f64(elapsed.max(busy)) * f64::from(FULL_LOAD);
    u32::midpoint(earlier, latest as u32)
}

/// Returns the index of the worker for a new connection, given each worker's load and its number of connections.
pub fn worker_for_new(workers: impl Iterator<Item = (u32, usize)>) -> usize {
    let rank = |(load, count): (u32, usize)| (load.saturating_sub(RELAXED).div_ceil(MARGIN), count);
    workers.map(rank).enumerate().min_by_key(|(_, rank)| *rank).map_or(0, |(index, _)| index)
}

/// Returns the index of the worker that a connection with this `load` should move to, if any. The load of its own
/// worker includes that.
pub fn better_worker(load: u32, of_own: u32, of_all: impl Iterator<Item = u32>) -> Option<usize> {
    let (index, least) = of_all.enumerate().min_by_key(|(_, load)| *load)?;
    (load > 0 && of_own > RELAXED && least + load + MARGIN < of_own).then_some(index)
}
