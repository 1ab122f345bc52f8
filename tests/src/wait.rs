//! Waits with a deadline, so that a hang becomes a failure that says what was awaited.

use std::time::{Duration, Instant};

/// The deadline of every wait. It is long enough for the emulated guest on a busy machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(360);

const POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Awaits `future`, and panics with `what` after [`WAIT_TIMEOUT`].
pub async fn with_timeout<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(WAIT_TIMEOUT, future).await.unwrap_or_else(|_| panic!("timed out: {what}"))
}

/// Polls until `condition` holds, and panics with `what` after [`WAIT_TIMEOUT`]. This is for state
/// that has no event to wait for, such as a counter or another process.
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while let (asked_at, false) = (Instant::now(), condition()) {
        assert!(asked_at < deadline, "timed out: {what}");
        // A condition that runs Ceph's tools must leave the processor to what it waits for.
        std::thread::sleep(asked_at.elapsed().clamp(POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}

/// Runs a test on a multi-threaded runtime, such as an embedder would have.
pub fn block_on<T>(test: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build().unwrap().block_on(test)
}
