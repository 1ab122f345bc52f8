//! [`Details`], the parts of a report: by kind of operation, by OSD, by host and over time. The fields are keys of the JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::figures::Figures;
use crate::bench::load::Leftovers;
use crate::bench::pool::Findings;
use crate::bench::stats::{ByKind, Stats, Tally, TargetStats};

/// The parts of a run's figures. The report of one target among several has none.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::bench) struct Details {
    #[serde(flatten)]
    pub(super) by_kind: Kinds,
    /// Each OSD as a primary, and each host with its OSDs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) osds: Option<Vec<Row>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) hosts: Option<Vec<Row>>,
    /// Only a run on a whole pool has these.
    #[serde(flatten)]
    pub(in crate::bench) findings: Option<Findings>,
    /// How many operations went to other OSDs than `--osd` names, since the map has changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ops_elsewhere: Option<u64>,
    /// Each host that has made load, if there were several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) clients: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) timeline: Vec<Interval>,
    #[serde(flatten)]
    pub(in crate::bench) leftovers: Leftovers,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Latencies {
    pub(super) p50: f64,
    pub(super) p99: f64,
    pub(super) p999: f64,
    pub(super) max: f64,
}

/// The figures of some of a run's operations.
#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) ops: u64,
    pub(super) errors: u64,
    pub(super) ops_per_sec: f64,
    pub(super) bytes_per_sec: f64,
    pub(super) latency_us: Latencies,
}

/// The reads and the writes apart, as far as there were any.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Kinds {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reads: Option<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) writes: Option<Part>,
}

/// The figures of an OSD or of a host.
#[derive(Serialize, Deserialize)]
pub(super) struct Row {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) osd: Option<u32>,
    pub(super) host: String,
    #[serde(flatten)]
    pub(super) all: Part,
    #[serde(flatten)]
    pub(super) by_kind: Kinds,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Interval {
    /// The seconds from the run's start to the interval's end.
    pub(super) until: f64,
    #[serde(flatten)]
    pub(super) all: Part,
}

impl Part {
    pub(super) fn new(tally: &Tally, seconds: f64) -> Self {
        let per_second = |count: u64| if seconds > 0.0 { count as f64 / seconds } else { 0.0 };
        let [p50, p99, p999, max] = tally.micros_at([0.5, 0.99, 0.999, 1.0]).unwrap_or_default();
        Self {
            ops: tally.ops,
            errors: tally.errors,
            ops_per_sec: per_second(tally.ops),
            bytes_per_sec: per_second(tally.bytes),
            latency_us: Latencies { p50, p99, p999, max },
        }
    }
}

impl Kinds {
    fn new(tallies: &ByKind<Tally>, seconds: f64) -> Self {
        let part = |tally| {
            Some(Part::new(tally, seconds)).filter(|it| it.latency_us.max > 0.0 || it.errors > 0)
        };
        Self { reads: part(&tallies.read), writes: part(&tallies.write) }
    }
}

impl Row {
    fn new(osd: Option<u32>, host: String, tallies: &ByKind<Tally>, seconds: f64) -> Self {
        Self {
            osd,
            host,
            all: Part::new(&tallies.both(), seconds),
            by_kind: Kinds::new(tallies, seconds),
        }
    }
}

impl Details {
    /// `host_of` is given in a cluster.
    pub(in crate::bench) fn new(
        stats: Stats,
        clients: &[(String, Figures)],
        host_of: Option<impl Fn(u32) -> String>,
    ) -> Self {
        let TargetStats { tallies, seconds, .. } = stats.total();
        let (mut osds, mut hosts) = (Vec::new(), BTreeMap::<_, ByKind<Tally>>::new());
        for (osd, tallies) in &stats.osds {
            let host = host_of.as_ref().map(|host_of| host_of(*osd)).unwrap_or_default();
            osds.push(Row::new(Some(*osd), host.clone(), tallies, seconds));
            hosts.entry(host).or_default().merge(tallies);
        }
        let of_client = |(host, figures): &(String, Figures)| {
            let total = figures.stats.total();
            let mut row = Row::new(None, host.clone(), &total.tallies, total.seconds);
            row.all.errors = total.errors();
            row
        };
        let intervals =
            stats.timeline.intervals(seconds).into_iter().filter(|(start, until, _)| until > start);
        Self {
            by_kind: Kinds::new(&tallies, seconds),
            osds: host_of.is_some().then_some(osds),
            hosts: host_of.map(|_| {
                hosts.into_iter().map(|(host, it)| Row::new(None, host, &it, seconds)).collect()
            }),
            clients: clients.iter().map(of_client).collect(),
            timeline: intervals
                .map(|(start, until, it)| Interval { until, all: Part::new(&it, until - start) })
                .collect(),
            ..Self::default()
        }
    }
}
