//! The count and the latencies of some operations. Sums saturate, since the figures may be another host's.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;
use serde::{Deserialize, Serialize};

use super::{Ending, Sample};

/// A latency is rounded to this many significant bits, which keeps it within 1%.
const SIGNIFICANT_BITS: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::bench) enum Kind {
    Read,
    Write,
}

/// One value for the reads, and one for the writes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::bench) struct ByKind<T> {
    pub(in crate::bench) read: T,
    pub(in crate::bench) write: T,
}

impl<T> Index<Kind> for ByKind<T> {
    type Output = T;

    fn index(&self, kind: Kind) -> &T {
        if kind == Kind::Read { &self.read } else { &self.write }
    }
}

impl<T> IndexMut<Kind> for ByKind<T> {
    fn index_mut(&mut self, kind: Kind) -> &mut T {
        if kind == Kind::Read { &mut self.read } else { &mut self.write }
    }
}

impl ByKind<Tally> {
    pub(in crate::bench) fn merge(&mut self, other: &Self) {
        self.read.merge(&other.read);
        self.write.merge(&other.write);
    }

    pub(in crate::bench) fn both(&self) -> Tally {
        let mut both = self.read.clone();
        both.merge(&self.write);
        both
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::bench) struct Tally {
    /// The operations that succeeded, and their bytes.
    pub(in crate::bench) ops: u64,
    pub(in crate::bench) bytes: u64,
    pub(in crate::bench) errors: u64,
    /// How many operations took each rounded number of nanoseconds. Only the values that occur take memory, since a
    /// run keeps two of these for each OSD.
    latencies: HashMap<u64, u64, RandomState>,
}

impl Tally {
    /// An operation without a reply counts with the time that it has waited, or a target that stalls would look fast.
    pub(super) fn record(&mut self, sample: &Sample) {
        match sample.ending {
            Ending::Succeeded => {
                (self.ops, self.bytes) = (self.ops + 1, self.bytes + sample.bytes as u64)
            }
            Ending::Failed => return self.errors += 1,
            Ending::Unanswered => self.errors += 1,
            Ending::Interrupted => {}
        }
        let nanos = sample.latency.as_nanos() as u64;
        let step = 1 << (u64::BITS - nanos.leading_zeros()).saturating_sub(SIGNIFICANT_BITS);
        *self.latencies.entry((nanos + step / 2) & !(step - 1)).or_default() += 1;
    }

    pub(in crate::bench) fn merge(&mut self, other: &Self) {
        self.ops = self.ops.saturating_add(other.ops);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.errors = self.errors.saturating_add(other.errors);
        for (nanos, count) in &other.latencies {
            let ours = self.latencies.entry(*nanos).or_default();
            *ours = ours.saturating_add(*count);
        }
    }

    /// Returns the latency at each of these quantiles in microseconds, unless there is none.
    pub(in crate::bench) fn micros_at<const N: usize>(
        &self,
        quantiles: [f64; N],
    ) -> Option<[f64; N]> {
        let mut counts =
            Vec::from_iter(self.latencies.iter().map(|(nanos, count)| (*nanos, *count as f64)));
        counts.sort_unstable_by_key(|(nanos, _)| *nanos);
        let mut total = 0.0;
        for (_, count) in &mut counts {
            total += *count;
            *count = total;
        }
        let last = counts.len().checked_sub(1)?;
        let place = |quantile: f64| {
            counts.partition_point(|(_, up_to)| *up_to < quantile * total).min(last)
        };
        Some(quantiles.map(|quantile| counts[place(quantile)].0 as f64 / 1e3))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::time::Duration;

    use super::*;

    pub(in crate::bench::stats) fn sample(at: Duration, latency: Duration) -> Sample {
        let (kind, ending) = (Kind::Write, Ending::Succeeded);
        Sample { kind, bytes: 1, ending, at, latency, service_time: latency, placement: None }
    }

    #[test]
    fn merged_quantiles_are_within_a_hundredth_of_the_exact_ones() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut nanos = Vec::from_iter((0..10_000).map(|_| (rng.f64() * 25.0).exp() as u64));
        let mut tallies = ByKind::<Tally>::default();
        for (index, nanos) in nanos.iter().enumerate() {
            let kind = if index % 3 == 0 { Kind::Read } else { Kind::Write };
            tallies[kind].record(&sample(Duration::ZERO, Duration::from_nanos(*nanos)));
        }
        nanos.sort();
        let found = tallies.both().micros_at([0.5, 0.99, 0.999, 1.0]).unwrap();
        for (found, rank) in found.into_iter().zip([5000, 9900, 9990, 10_000]) {
            assert!((found * 1e3 / nanos[rank - 1] as f64 - 1.0).abs() < 0.01, "{rank}");
        }
        assert_eq!(Tally::default().micros_at([0.5]), None);
    }
}
