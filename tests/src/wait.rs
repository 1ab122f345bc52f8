//! Waiting with a deadline, so that a hang is a failure with a name.

use std::time::{Duration, Instant};

/// Long enough for the emulated guest on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(360);

const POLL: Duration = Duration::from_millis(5);

pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("timed out: {what}"))
}

/// Polls, for state that has no event: a counter, or another process.
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out: {what}");
        std::thread::sleep(POLL);
    }
}

/// Runs a test on a runtime like an embedder's own.
pub fn block_on<T>(test: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build().unwrap().block_on(test)
}
