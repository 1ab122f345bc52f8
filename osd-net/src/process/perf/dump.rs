//! Answers the `perf` commands, in the JSON formats that Ceph's tools read.

use serde_json::{Map, Value as Json, json};

use super::collection::PerfCollection;
use super::section::{Bucket, Reading, Section, Value};

// The bits of a counter's type in `perf schema`, which are Ceph's `perfcounter_type_d`.
const TIME: u8 = 1;
const INTEGER: u8 = 2;
const AVERAGE: u8 = 4;
const COUNTER: u8 = 8;

/// The counters that `ceph daemonperf` shows, each with its nick, which is the column heading.
const DAEMONPERF_COLUMNS: [(&str, &str); 5] = [
    ("msgr_recv_messages", "rmsg"),
    ("msgr_send_messages", "smsg"),
    ("msgr_recv_bytes", "rbyt"),
    ("msgr_send_bytes", "sbyt"),
    ("msgr_active_connections", "conn"),
];

/// The priority that makes `ceph daemonperf` show a counter.
const PRIO_INTERESTING: u8 = 8;

/// The priority that makes ceph-exporter export a counter.
const PRIO_USEFUL: u8 = 5;

/// The section and the counter that a command is limited to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Filter<'a> {
    pub(crate) section: Option<&'a str>,
    pub(crate) counter: Option<&'a str>,
}

impl PerfCollection {
    /// Answers `perf dump`.
    pub(crate) fn dump(&self, filter: Filter<'_>) -> Result<Json, String> {
        self.to_json(filter, |reading| {
            Some(match &reading.value {
                Value::Total(count) | Value::Gauge(count) => json!(count),
                Value::Time(nanos) => json!(seconds(*nanos)),
                Value::Histogram { is_time, buckets } => average(buckets, *is_time),
            })
        })
    }

    /// Answers `perf schema`.
    pub(crate) fn schema(&self) -> Result<Json, String> {
        self.to_json(Filter::default(), |Reading { name, help, value }| {
            let is_of_requests = name == "op" || name.starts_with("op_");
            let (bits, metric_type, value_type) = match value {
                Value::Total(_) => (INTEGER | COUNTER, "counter", "integer"),
                Value::Time(_) => (TIME | COUNTER, "counter", "real"),
                Value::Gauge(_) => (INTEGER, "gauge", "integer"),
                Value::Histogram { is_time: true, .. } => {
                    (TIME | AVERAGE, "gauge", "real-integer-pair")
                }
                Value::Histogram { .. } => (INTEGER | AVERAGE, "gauge", "integer-integer-pair"),
            };
            let nick = DAEMONPERF_COLUMNS
                .iter()
                .find(|(counter, _)| counter == name)
                .map(|(_, nick)| *nick);
            Some(json!({
                "type": bits,
                "metric_type": metric_type,
                "value_type": value_type,
                "description": help,
                "nick": nick.unwrap_or_default(),
                "priority": nick.map_or(if is_of_requests { PRIO_USEFUL } else { 0 }, |_| PRIO_INTERESTING),
                "units": if name.contains("bytes") { "bytes" } else { "none" },
            }))
        })
    }

    /// Answers `perf histogram dump`.
    pub(crate) fn histograms(&self, filter: Filter<'_>) -> Result<Json, String> {
        self.to_json(filter, |reading| {
            let Value::Histogram { is_time, buckets } = &reading.value else { return None };
            let range = |index: usize| match Bucket::bounds(index) {
                (min, max) if index + 1 < buckets.len() => json!({ "min": min, "max": max }),
                (min, _) => json!({ "min": min }),
            };
            let axis = json!({
                "name": if *is_time { "Latency (ns)" } else { "Messages" },
                "min": 0,
                "quant_size": 1,
                "buckets": buckets.len(),
                "scale_type": "log2",
                "ranges": (0..buckets.len()).map(range).collect::<Json>(),
            });
            let counts: Json = buckets.iter().map(|bucket| bucket.count).collect();
            Some(json!({ "axes": [axis], "values": counts }))
        })
    }

    /// Answers `perf reset`: stores the present values of one section, or of `all`, as the
    /// baseline. The reply has the totals up to now, so that no increment is lost between resets.
    pub(crate) fn reset(&self, section: &str) -> Result<Json, String> {
        let filter = Filter { section: Some(section).filter(|name| *name != "all"), counter: None };
        let mut baseline = self.baseline.lock();
        let mut before = Map::new();
        for Section { name: section, readings, .. } in self.read_filtered(filter)? {
            let mut totals = Map::new();
            for Reading { name, value, .. } in readings {
                let earlier = baseline.insert((section.clone(), name.clone()), value.clone());
                if let Value::Total(count @ 1..) = value.since(earlier.as_ref()) {
                    totals.insert(name.into(), count.into());
                }
            }
            if !totals.is_empty() {
                before.insert(section, totals.into());
            }
        }
        Ok(json!({ "success": format!("perf reset {section}"), "before": before }))
    }

    fn read_filtered(&self, filter: Filter<'_>) -> Result<Vec<Section>, String> {
        let mut sections = self.read_sections();
        sections.retain_mut(|section| {
            let readings = &mut section.readings;
            readings.retain(|reading| filter.counter.is_none_or(|name| name == reading.name));
            filter.section.is_none_or(|name| name == section.name) && !readings.is_empty()
        });
        if sections.is_empty() {
            Err("nothing has that name: see `perf schema`".into())
        } else {
            Ok(sections)
        }
    }

    /// Formats each reading, less its baseline, with `format`. A reading for which that returns
    /// `None` is left out, and so is a section that ends up empty.
    fn to_json(
        &self,
        filter: Filter<'_>,
        format: impl Fn(&Reading) -> Option<Json>,
    ) -> Result<Json, String> {
        let baseline = self.baseline.lock();
        let format_section = |Section { name: section, readings, .. }| {
            let format_reading = |Reading { name, help, value }| {
                let value = value.since(baseline.get(&(section.clone(), name.clone())));
                Some((name.to_string(), format(&Reading { name, help, value })?))
            };
            let shown: Map<_, _> = readings.into_iter().filter_map(format_reading).collect();
            (!shown.is_empty()).then_some((section, shown))
        };
        Ok(self.read_filtered(filter)?.into_iter().filter_map(format_section).collect())
    }
}

/// Formats a histogram as Ceph formats a long-running average.
fn average(buckets: &[Bucket], is_time: bool) -> Json {
    let Bucket { count, sum } = Bucket::total(buckets);
    if is_time {
        json!({ "avgcount": count, "sum": seconds(sum), "avgtime": seconds(sum / count.max(1)) })
    } else {
        json!({ "avgcount": count, "sum": sum })
    }
}

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}
