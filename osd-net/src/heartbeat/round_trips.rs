//! A path's round-trip times over the last quarter of an hour.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MINUTE: Duration = Duration::from_secs(60);
const MINUTES_KEPT: usize = 15;

#[derive(Default)]
pub struct RoundTrips {
    /// The latest first, each with the time at which it began.
    minutes: VecDeque<(Instant, Summary)>,
    pub last: Option<(Instant, Duration)>,
}

#[derive(Clone, Copy)]
pub struct Summary {
    pub min: Duration,
    pub max: Duration,
    sum: Duration,
    count: u32,
}

impl Summary {
    pub fn average(&self) -> Duration {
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
    pub fn record(&mut self, time: Duration, now: Instant) {
        let one = Summary { min: time, max: time, sum: time, count: 1 };
        self.last = Some((now, time));
        match self.minutes.front_mut() {
            Some((began, minute)) if now < *began + MINUTE => *minute = minute.merge(one),
            _ => {
                self.minutes.truncate(MINUTES_KEPT - 1);
                self.minutes.push_front((now, one));
            }
        }
    }

    /// Of the latest so many minutes that had a reply.
    pub fn over(&self, minutes: usize) -> Option<Summary> {
        self.minutes.iter().take(minutes).map(|(_, minute)| *minute).reduce(Summary::merge)
    }
}
