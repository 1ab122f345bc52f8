//! The figures of a run over time, in a bounded number of intervals.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Sample, Tally};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// Once a run outgrows this many intervals, they double in length. A plot has room for about as many points.
const MAX_INTERVALS: usize = 128;

/// Intervals that have doubled this often cover 1,700 years.
const MAX_DOUBLINGS: u8 = 32;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::bench) struct Timeline {
    doublings: u8,
    intervals: Vec<Tally>,
}

impl Timeline {
    pub(super) fn record(&mut self, sample: &Sample) {
        self.interval_at(sample.at.as_secs_f64()).record(sample);
    }

    fn interval_seconds(&self) -> f64 {
        SHORTEST_INTERVAL.as_secs_f64() * (1u64 << self.doublings.min(MAX_DOUBLINGS)) as f64
    }

    fn interval_at(&mut self, seconds: f64) -> &mut Tally {
        while seconds / self.interval_seconds() >= MAX_INTERVALS as f64
            && self.doublings < MAX_DOUBLINGS
        {
            self.double();
        }
        let index = ((seconds / self.interval_seconds()) as usize).min(MAX_INTERVALS - 1);
        if index >= self.intervals.len() {
            self.intervals.resize_with(index + 1, Tally::default);
        }
        &mut self.intervals[index]
    }

    fn double(&mut self) {
        self.doublings += 1;
        self.intervals = self.intervals.chunks(2).map(sum).collect();
    }

    pub(super) fn merge(&mut self, other: &Self) {
        while self.doublings < other.doublings.min(MAX_DOUBLINGS) {
            self.double();
        }
        for (index, tally) in other.intervals.iter().enumerate() {
            self.interval_at((index as f64 + 0.5) * other.interval_seconds()).merge(tally);
        }
    }

    /// Returns each interval of a run that took this many seconds, with its start and its end. The last takes in a
    /// short remainder, whose rate would be mere chance.
    pub(in crate::bench) fn intervals(mut self, seconds: f64) -> Vec<(f64, f64, Tally)> {
        self.interval_at(seconds);
        let length = self.interval_seconds();
        let last = ((seconds / length).round() as usize).clamp(1, self.intervals.len()) - 1;
        let (whole, rest) = self.intervals.split_at(last);
        let whole = whole
            .iter()
            .zip(0..)
            .map(|(tally, n)| (f64::from(n) * length, f64::from(n + 1) * length, tally.clone()));
        whole.chain([(last as f64 * length, seconds, sum(rest))]).collect()
    }
}

fn sum(tallies: &[Tally]) -> Tally {
    let mut sum = Tally::default();
    tallies.iter().for_each(|tally| sum.merge(tally));
    sum
}

#[cfg(test)]
mod tests {
    use super::super::tally::tests::sample;
    use super::*;

    #[test]
    fn runs_of_any_length_merge_into_few_intervals_that_keep_every_operation_and_every_gap() {
        let of_seconds = |seconds: std::ops::Range<u64>| {
            let mut timeline = Timeline::default();
            seconds
                .for_each(|at| timeline.record(&sample(Duration::from_secs(at), Duration::ZERO)));
            timeline
        };
        let mut timeline = of_seconds(0..10);
        timeline.merge(&of_seconds(500..600));
        let intervals = timeline.intervals(1000.0);
        assert!((MAX_INTERVALS / 2..=MAX_INTERVALS).contains(&intervals.len()));
        assert_eq!((intervals[0].2.ops, intervals.last().unwrap().1), (10, 1000.0));
        assert_eq!(intervals.iter().map(|it| it.2.ops).sum::<u64>(), 110);
        assert!(intervals.iter().all(|(start, end, it)| it.ops == 0
            || *start == 0.0
            || (*end > 500.0 && *start < 600.0)));
    }
}
