//! Keeps the round-trip times of one interface's pings for 15 minutes, for `dump_osd_network` and the manager.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MINUTE: Duration = Duration::from_secs(60);
const MINUTES_KEPT: usize = 15;

#[derive(Default)]
pub(crate) struct RoundTrips {
    /// The statistics of each minute, with the time at which the minute began. The newest is first.
    minutes: VecDeque<(Instant, RoundTripStats)>,
    /// When the latest reply arrived, and its round-trip time.
    pub(crate) last: Option<(Instant, Duration)>,
}

/// Summarises one or more round-trip times.
#[derive(Clone, Copy)]
pub(crate) struct RoundTripStats {
    pub(crate) min: Duration,
    pub(crate) max: Duration,
    sum: Duration,
    count: u32,
}

impl RoundTripStats {
    pub(crate) fn average(&self) -> Duration {
        self.sum / self.count
    }

    fn merge(self, other: Self) -> Self {
        Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            sum: self.sum.saturating_add(other.sum),
            count: self.count.saturating_add(other.count),
        }
    }
}

impl RoundTrips {
    pub(crate) fn record(&mut self, time: Duration, now: Instant) {
        let sample = RoundTripStats { min: time, max: time, sum: time, count: 1 };
        self.last = Some((now, time));
        match self.minutes.front_mut() {
            Some((began, stats)) if now < *began + MINUTE => *stats = stats.merge(sample),
            _ => {
                self.minutes.truncate(MINUTES_KEPT);
                self.minutes.push_front((now, sample));
            }
        }
    }

    /// Summarises the last `minutes` minutes, counting only minutes in which a reply arrived.
    pub(crate) fn over_last(&self, minutes: usize) -> Option<RoundTripStats> {
        self.minutes.iter().take(minutes).map(|(_, stats)| *stats).reduce(RoundTripStats::merge)
    }

    /// Does the same without the minute that has begun.
    pub(crate) fn over_whole(&self, minutes: usize) -> Option<RoundTripStats> {
        self.minutes
            .iter()
            .skip(1)
            .take(minutes)
            .map(|(_, stats)| *stats)
            .reduce(RoundTripStats::merge)
    }
}
