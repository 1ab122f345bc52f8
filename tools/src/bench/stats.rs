//! The latencies and errors that a load generator has counted.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

#[derive(Clone)]
pub(super) struct Stats {
    /// The latency of each measured operation that succeeded, in nanoseconds, to within 1%.
    pub(super) latencies: Histogram<u64>,
    pub(super) last_success: Option<Instant>,
    /// How many operations were due at a fixed rate, but were never issued.
    pub(super) not_started: u64,
    pub(super) errors: u64,
    pub(super) first_error: Option<String>,
}

impl Stats {
    pub(super) fn new() -> Self {
        let latencies = Histogram::new(2).expect("a valid precision");
        Self { latencies, last_success: None, not_started: 0, errors: 0, first_error: None }
    }

    pub(super) fn record_success(&mut self, latency: Duration, now: Instant) {
        // The histogram grows to fit any value.
        let _ = self.latencies.record(latency.as_nanos() as u64);
        self.last_success = Some(now);
    }

    pub(super) fn record_errors(&mut self, count: u64, why: impl ToString) {
        self.errors += count;
        self.first_error.get_or_insert_with(|| why.to_string());
    }

    pub(super) fn merge(mut self, other: Self) -> Self {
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
