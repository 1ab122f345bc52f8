//! The values that are read from the counters.

use std::borrow::Cow;

/// The counters of one worker, message type, device, port or peer table. Ceph calls this a logger,
/// or a `PerfCounters`.
pub(crate) struct Section {
    /// The section's name in `perf dump`.
    pub(crate) name: String,
    /// The start of the names of the section's metrics.
    pub(crate) metric_prefix: &'static str,
    pub(crate) labels: Labels,
    pub(crate) readings: Vec<Reading>,
}

/// The names and values of a metric's labels.
pub(super) type Labels = Vec<(&'static str, String)>;

/// Supplies a section whenever the counters are read.
pub(crate) trait SectionSource: Send + Sync {
    fn read_section(&self) -> Section;

    /// Hands the `metrics` facade any series that have no place in the section.
    fn export_metrics(&self) {}
}

/// One counter, with its present value.
pub(crate) struct Reading {
    pub(crate) name: Cow<'static, str>,
    pub(crate) help: &'static str,
    pub(crate) value: Value,
}

impl Reading {
    pub(crate) fn new(
        name: impl Into<Cow<'static, str>>,
        help: &'static str,
        value: Value,
    ) -> Self {
        Self { name: name.into(), help, value }
    }
}

#[derive(Clone)]
pub(crate) enum Value {
    /// A count that only grows.
    Total(u64),
    /// A total of nanoseconds.
    Time(u64),
    /// A value that rises and falls.
    Gauge(u64),
    /// Bucket `n` has the samples from 2^(n-1) to 2^n - 1, and bucket 0 has the zeros.
    Histogram { is_time: bool, buckets: Vec<Bucket> },
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Bucket {
    pub(crate) count: u64,
    pub(crate) sum: u64,
}

impl Bucket {
    /// Adds a sample to a histogram. The last bucket takes all that are too large for the others.
    #[inline]
    pub(crate) fn record(buckets: &mut [Self], sample: u64) {
        let index = ((u64::BITS - sample.leading_zeros()) as usize).min(buckets.len() - 1);
        buckets[index] = buckets[index].merge(Self { count: 1, sum: sample });
    }

    #[inline]
    pub(crate) fn merge(self, other: Self) -> Self {
        Self { count: self.count.wrapping_add(other.count), sum: self.sum.wrapping_add(other.sum) }
    }

    pub(crate) fn total(buckets: &[Self]) -> Self {
        buckets.iter().copied().fold(Self::default(), Self::merge)
    }

    /// Returns the smallest and the largest sample that belong in the bucket with this index.
    pub(super) fn bounds(index: usize) -> (u64, u64) {
        (1 << index >> 1, (1 << index) - 1)
    }
}

impl Value {
    /// Returns the growth since an earlier reading. A gauge is returned unchanged.
    pub(super) fn since(self, earlier: Option<&Self>) -> Self {
        // A device that was reopened counts from 0 again, so its earlier reading no longer applies.
        let growth = |now: u64, then: u64| now.checked_sub(then).unwrap_or(now);
        match (self, earlier) {
            (Self::Total(now), Some(Self::Total(then))) => Self::Total(growth(now, *then)),
            (Self::Time(now), Some(Self::Time(then))) => Self::Time(growth(now, *then)),
            (Self::Histogram { is_time, buckets }, Some(Self::Histogram { buckets: then, .. })) => {
                let buckets = buckets.iter().zip(then).map(|(now, then)| Bucket {
                    count: growth(now.count, then.count),
                    sum: growth(now.sum, then.sum),
                });
                Self::Histogram { is_time, buckets: buckets.collect() }
            }
            (value, _) => value,
        }
    }
}
