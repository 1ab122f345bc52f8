//! Hands the counters to the `metrics` facade. `perf reset` has no effect here, so a total never
//! drops back to 0.

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};

use super::collection::PerfCollection;
use super::section::{Bucket, Labels, Reading, Section, Value};

/// Limits the samples that one export records for a bucket. A recorder takes samples one by one,
/// so an export after a long gap could otherwise take very long.
const MAX_SAMPLES: u64 = 1 << 20;

impl PerfCollection {
    pub(crate) fn export(&self) {
        let mut exported = self.exported.lock();
        self.live_sources().iter().for_each(|source| source.export_metrics());
        for Section { name: section, metric_prefix, labels, readings } in self.read_sections() {
            for Reading { name, help, value } in readings {
                let mut labels = labels.clone();
                // A driver's names for port counters may not be valid metric names, so they go
                // into a label.
                let stem = if labels.iter().any(|(key, _)| *key == "port") {
                    labels.push(("name", name.to_string()));
                    format!("{metric_prefix}_events")
                } else {
                    format!("{metric_prefix}_{name}")
                };
                match value {
                    Value::Total(count) => {
                        describe_counter!(format!("{stem}_total"), help);
                        counter!(format!("{stem}_total"), &labels).absolute(count);
                    }
                    // The facade's counters are integers, so a total of seconds has to be a gauge.
                    Value::Time(nanos) => set_gauge(
                        stem.replace("_total_time", "_seconds"),
                        help,
                        &labels,
                        nanos as f64 / 1e9,
                    ),
                    Value::Gauge(level) => set_gauge(stem, help, &labels, level as f64),
                    Value::Histogram { .. } => {
                        let earlier = exported.insert((section.clone(), name), value.clone());
                        record_samples(&stem, help, &labels, &value.since(earlier.as_ref()));
                    }
                }
            }
        }
    }
}

fn set_gauge(name: String, help: &'static str, labels: &Labels, value: f64) {
    describe_gauge!(name.clone(), help);
    gauge!(name, labels).set(value);
}

/// Records the samples that a histogram has gained. Each one is recorded as the mean of its bucket.
fn record_samples(stem: &str, help: &'static str, labels: &Labels, gained: &Value) {
    let Value::Histogram { is_time, buckets } = gained else { return };
    let (name, unit) = if *is_time {
        (stem.trim_end_matches("_lat").to_owned() + "_seconds", 1e9)
    } else {
        (stem.into(), 1.0)
    };
    describe_histogram!(name.clone(), help);
    let histogram = histogram!(name, labels);
    for (index, bucket) in buckets.iter().enumerate().filter(|(_, bucket)| bucket.count > 0) {
        // The sum is read a moment after the count, so it may be a sample ahead or behind. The
        // clamp keeps the mean inside its bucket.
        let (min, max) = Bucket::bounds(index);
        let mean = (bucket.sum as f64 / bucket.count as f64).clamp(min as f64, max as f64);
        histogram.record_many(mean / unit, bucket.count.min(MAX_SAMPLES) as usize);
    }
}
