//! What has been counted so far.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

#[derive(Clone)]
pub struct Tally {
    /// The latency of each measured operation that succeeded, in nanoseconds, to within 1%.
    pub latencies: Histogram<u64>,
    pub last_success: Option<Instant>,
    /// Operations that were due at a fixed rate, and never had their turn.
    pub not_started: u64,
    pub errors: u64,
    pub first_error: Option<String>,
}

impl Tally {
    pub fn new() -> Self {
        let latencies = Histogram::new(2).expect("a valid precision");
        Self { latencies, last_success: None, not_started: 0, errors: 0, first_error: None }
    }

    pub fn succeed(&mut self, latency: Duration, now: Instant) {
        // The histogram grows to fit any value.
        let _ = self.latencies.record(latency.as_nanos() as u64);
        self.last_success = Some(now);
    }

    pub fn fail(&mut self, count: u64, why: impl ToString) {
        self.errors += count;
        self.first_error.get_or_insert_with(|| why.to_string());
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.latencies += other.latencies;
        Self {
            latencies: self.latencies,
            last_success: self.last_success.max(other.last_success),
            not_started: self.not_started + other.not_started,
            errors: self.errors + other.errors,
            first_error: self.first_error.or(other.first_error),
        }
    }
}
