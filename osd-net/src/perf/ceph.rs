//! The `perf` commands, in the shapes that Ceph's tools read.

use serde_json::{Map, Value as Json, json};

use super::{Perf, Reading, Section, Value};

/// The bits of a counter's type.
const TIME: u8 = 1;
const INTEGER: u8 = 2;
const AVERAGE: u8 = 4;
const COUNTER: u8 = 8;

/// What `ceph daemonperf` shows, and under which heading.
const COLUMNS: [(&str, &str); 5] = [
    ("msgr_recv_messages", "rmsg"),
    ("msgr_send_messages", "smsg"),
    ("msgr_recv_bytes", "rbyt"),
    ("msgr_send_bytes", "sbyt"),
    ("msgr_active_connections", "conn"),
];
const INTERESTING: u8 = 8;

/// The section and the counter that a command is limited to.
pub(crate) type Filter<'a> = [Option<&'a str>; 2];

impl Perf {
    pub fn dump(&self, filter: Filter<'_>) -> Result<Json, String> {
        self.show(filter, |reading| {
            Some(match &reading.value {
                Value::Total(count) | Value::Level(count) => json!(count),
                Value::Time(nanos) => json!(seconds(*nanos)),
                Value::Histogram { is_time, buckets } => {
                    let [count, sum] = [0, 1].map(|n| buckets.iter().map(|it| it[n]).fold(0, u64::wrapping_add));
                    match is_time {
                        true => json!({ "avgcount": count, "sum": seconds(sum), "avgtime": seconds(sum / count.max(1)) }),
                        false => json!({ "avgcount": count, "sum": sum }),
                    }
                }
            })
        })
    }

    pub fn schema(&self) -> Result<Json, String> {
        self.show([None; 2], |Reading { name, help, value }| {
            let (bits, metric_type, value_type) = match value {
                Value::Total(_) => (INTEGER | COUNTER, "counter", "integer"),
                Value::Time(_) => (TIME | COUNTER, "counter", "real"),
                Value::Level(_) => (INTEGER, "gauge", "integer"),
                Value::Histogram { is_time: true, .. } => {
                    (TIME | AVERAGE, "gauge", "real-integer-pair")
                }
                Value::Histogram { .. } => (INTEGER | AVERAGE, "gauge", "integer-integer-pair"),
            };
            let nick = COLUMNS.iter().find(|(it, _)| it == name).map(|(_, nick)| *nick);
            Some(json!({
                "type": bits,
                "metric_type": metric_type,
                "value_type": value_type,
                "description": help,
                "nick": nick.unwrap_or_default(),
                "priority": nick.map_or(0, |_| INTERESTING),
                "units": if name.contains("bytes") { "bytes" } else { "none" },
            }))
        })
    }

    pub fn histograms(&self, filter: Filter<'_>) -> Result<Json, String> {
        self.show(filter, |reading| {
            let Value::Histogram { is_time, buckets } = &reading.value else { return None };
            let range = |n: usize| match (1u64 << n >> 1, n + 1 < buckets.len()) {
                (min, true) => json!({ "min": min, "max": (1u64 << n) - 1 }),
                (min, false) => json!({ "min": min }),
            };
            let axis = json!({
                "name": if *is_time { "Latency (ns)" } else { "Messages" },
                "min": 0,
                "quant_size": 1,
                "buckets": buckets.len(),
                "scale_type": "log2",
                "ranges": (0..buckets.len()).map(range).collect::<Json>(),
            });
            Some(json!({ "axes": [axis], "values": buckets.iter().map(|it| it[0]).collect::<Json>() }))
        })
    }

    /// Takes the counts of one section, or of `all`, as its new zero. Gives what they had reached,
    /// so that a series of resets accounts for every increment.
    pub fn reset(&self, section: &str) -> Result<Json, String> {
        let filter = [Some(section).filter(|it| *it != "all"), None];
        let (mut baseline, mut reached) = (self.baseline.lock(), Map::new());
        for Section { name: section, readings, .. } in self.sections(filter)? {
            let mut totals = Map::new();
            for Reading { name, value, .. } in readings {
                let earlier = baseline.insert((section.clone(), name.clone()), value.clone());
                if let Value::Total(count @ 1..) = value.since(earlier.as_ref()) {
                    totals.insert(name.into(), count.into());
                }
            }
            reached.extend((!totals.is_empty()).then(|| (section, totals.into())));
        }
        Ok(json!({ "success": format!("perf reset {section}"), "before": reached }))
    }

    fn sections(&self, [section, counter]: Filter<'_>) -> Result<Vec<Section>, String> {
        let mut sections = self.read();
        sections.retain_mut(|it| {
            it.readings.retain(|reading| counter.is_none_or(|name| name == reading.name));
            section.is_none_or(|name| name == it.name) && !it.readings.is_empty()
        });
        if sections.is_empty() {
            Err("nothing has that name: see `perf schema`".into())
        } else {
            Ok(sections)
        }
    }

    fn show(
        &self,
        filter: Filter<'_>,
        show: impl Fn(&Reading) -> Option<Json>,
    ) -> Result<Json, String> {
        let baseline = self.baseline.lock();
        let section = |Section { name: section, readings, .. }| {
            let reading = |Reading { name, help, value }| {
                let value = value.since(baseline.get(&(section.clone(), name.clone())));
                Some((name.to_string(), show(&Reading { name, help, value })?))
            };
            let shown: Map<_, _> = readings.into_iter().filter_map(reading).collect();
            (!shown.is_empty()).then_some((section, shown))
        };
        Ok(self.sections(filter)?.into_iter().filter_map(section).collect())
    }
}

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}
