//! Hands the counts to the `metrics` facade. A reset does not reach it, so every series only grows.

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};

use super::{Perf, Reading, Section, Value};

/// A recorder takes samples one by one, so a rare call must not give it all that it has missed.
const MOST_SAMPLES: u64 = 1 << 20;

impl Perf {
    pub fn export(&self) {
        let mut exported = self.exported.lock();
        for Section { name: section, family, labels, readings } in self.read() {
            for Reading { name, help, value } in readings {
                let mut labels = labels.clone();
                // Each driver has its own names for these, which need not suit a metric.
                let stem = if labels.iter().any(|(key, _)| *key == "port") {
                    labels.push(("name", name.to_string()));
                    format!("{family}_events")
                } else {
                    format!("{family}_{name}")
                };
                match value {
                    Value::Total(count) => {
                        describe_counter!(format!("{stem}_total"), help);
                        counter!(format!("{stem}_total"), &labels).absolute(count);
                    }
                    // The facade's counters are whole numbers.
                    Value::Time(nanos) => set(
                        stem.replace("_total_time", "_seconds"),
                        help,
                        &labels,
                        nanos as f64 / 1e9,
                    ),
                    Value::Level(level) => set(stem, help, &labels, level as f64),
                    Value::Histogram { .. } => {
                        let earlier = exported.insert((section.clone(), name), value.clone());
                        record(&stem, help, &labels, &value.since(earlier.as_ref()));
                    }
                }
            }
        }
    }
}

type Labels = Vec<(&'static str, String)>;

fn set(name: String, help: &'static str, labels: &Labels, value: f64) {
    describe_gauge!(name.clone(), help);
    gauge!(name, labels).set(value);
}

fn record(stem: &str, help: &'static str, labels: &Labels, new: &Value) {
    let Value::Histogram { is_time, buckets } = new else { return };
    let (name, unit) =
        if *is_time { (stem.replace("_lat", "_seconds"), 1e9) } else { (stem.into(), 1.0) };
    describe_histogram!(name.clone(), help);
    let histogram = histogram!(name, labels);
    for (n, [count, sum]) in buckets.iter().enumerate().filter(|(_, it)| it[0] > 0) {
        // The sum is read a moment after the count, and may be one value ahead or behind.
        let mean =
            (*sum as f64 / *count as f64).clamp((1u64 << n >> 1) as f64, ((1u64 << n) - 1) as f64);
        histogram.record_many(mean / unit, *count.min(&MOST_SAMPLES) as usize);
    }
}
