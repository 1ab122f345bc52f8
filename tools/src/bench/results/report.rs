//! [`Report`], the result of one run. Its fields are the keys of the JSON.

use std::collections::BTreeMap;

use osd_net::Connection;
use serde::{Deserialize, Serialize};

use super::figures::Figures;
use crate::bench::pool::{PoolAccess, Suspect};
use crate::bench::size_mix::Share;
use crate::bench::stats::{ByKind, Tally, TargetStats};
use crate::bench::target::TargetSpec;
use crate::bench::workload::{Operation, RateProcess, Workload};

/// The version of the JSON format. A new key needs only a default, so that old files still open.
/// The version changes only if a key changes its meaning.
pub(super) const SCHEMA: u32 = 1;

fn always() -> bool {
    true
}

#[derive(Serialize, Deserialize)]
pub(in crate::bench) struct Report {
    schema: u32,
    pub(super) addr: String,
    pub(super) op: Operation,
    /// For a mix of sizes, this is their mean.
    pub(super) size: usize,
    pub(super) depth: u32,
    /// The number of connections to each OSD.
    pub(super) connections: u32,
    #[serde(default)]
    pub(super) rate: Option<f64>,
    #[serde(default)]
    warmup_seconds: f64,
    pub(super) verified: bool,
    /// A file without this key is from a release that checksummed every write.
    #[serde(default = "always")]
    fresh_data: bool,
    #[serde(flatten)]
    pub(super) variant: Variant,
    /// The operations that succeeded. The rates count only these.
    pub(super) ops: u64,
    #[serde(default)]
    pub(super) not_started: u64,
    pub(in crate::bench) errors: u64,
    pub(in crate::bench) first_error: Option<String>,
    pub(super) seconds: f64,
    pub(in crate::bench) ops_per_sec: f64,
    pub(super) bytes_per_sec: f64,
    /// The CPU time of `bench-osd` itself, not of the OSD.
    pub(super) cpu_us_per_op: f64,
    pub(super) latency_us: Latencies,
    pub(in crate::bench) transport: String,
    pub(in crate::bench) fallback_reason: Option<String>,
    pub(super) mode: String,
    /// A report for each target, if there were several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) targets: Vec<Report>,
    #[serde(flatten)]
    pub(in crate::bench) details: Details,
}

/// How a workload departs from the plain one. Each key is left out where it has its default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Variant {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) pool: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) whole_pool: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) random: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) read_percent: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) bssplit: Option<Vec<Share>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) objects: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) object_size: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) rate_process: Option<RateProcess>,
}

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
    /// Only a run on a whole pool looks for these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) suspects: Option<Vec<Suspect>>,
    /// Each host that has made load, if there were several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) clients: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) timeline: Vec<Interval>,
    /// How many of the run's objects may not have been removed, and why.
    pub(in crate::bench) objects_left: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(in crate::bench) cleanup_error: Option<String>,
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

/// What a run was asked to do, and where.
pub(in crate::bench) struct Setting<'a> {
    pub(in crate::bench) workload: &'a Workload,
    pub(in crate::bench) spec: &'a TargetSpec,
    /// Each target's connections.
    pub(in crate::bench) connections: &'a [Vec<Connection>],
    pub(in crate::bench) pool: Option<&'a PoolAccess>,
}

impl Part {
    fn new(tally: &Tally, seconds: f64) -> Self {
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
        figures: Figures,
        clients: &[(String, Figures)],
        host_of: Option<impl Fn(u32) -> String>,
    ) -> Self {
        let Figures { stats, leftovers, .. } = figures;
        let TargetStats { tallies, seconds, .. } = stats.total();
        let (mut osds, mut hosts) = (Vec::new(), BTreeMap::<_, ByKind<Tally>>::new());
        for (host_of, (osd, tallies)) in
            host_of.iter().flat_map(|it| std::iter::repeat(it).zip(&stats.osds))
        {
            osds.push(Row::new(Some(*osd), host_of(*osd), tallies, seconds));
            hosts.entry(host_of(*osd)).or_default().merge(tallies);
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
            suspects: None,
            clients: clients.iter().map(of_client).collect(),
            timeline: intervals
                .map(|(start, until, it)| Interval { until, all: Part::new(&it, until - start) })
                .collect(),
            objects_left: leftovers.count,
            cleanup_error: leftovers.why.filter(|_| leftovers.count > 0),
        }
    }
}

impl Report {
    pub(in crate::bench) fn new(
        setting: &Setting<'_>,
        figures: Figures,
        clients: &[(String, Figures)],
        suspects: Option<Vec<Suspect>>,
    ) -> Self {
        let total = figures.stats.total();
        let cpu_us_per_op = match total.tallies.both().ops {
            0 => 0.0,
            ops => figures.cpu_seconds * 1e6 / ops as f64,
        };
        let of_target = |(stats, connections)| {
            Self::of(setting, stats, std::slice::from_ref(connections), cpu_us_per_op)
        };
        let has_several = setting.connections.len() > 1;
        let targets = figures
            .stats
            .targets
            .iter()
            .zip(setting.connections)
            .filter(|_| has_several)
            .map(of_target)
            .collect();
        let host_of = setting.pool.map(|access| |osd| access.host_of(osd));
        let details = Details { suspects, ..Details::new(figures, clients, host_of) };
        Self { targets, details, ..Self::of(setting, &total, setting.connections, cpu_us_per_op) }
    }

    /// Makes the report of the targets that have these connections.
    fn of(
        Setting { workload, spec, .. }: &Setting<'_>,
        stats: &TargetStats,
        targets: &[Vec<Connection>],
        cpu_us_per_op: f64,
    ) -> Self {
        let Part { ops, ops_per_sec, bytes_per_sec, latency_us, .. } =
            Part::new(&stats.tallies.both(), stats.seconds);
        let addrs = Vec::from_iter(
            targets.iter().map(|connections| connections[0].peer_addr().to_string()),
        );
        // If even one connection fell back to TCP, the figures are not those of RDMA.
        let fallen_back = targets.iter().flatten().find(|it| it.fallback_reason().is_some());
        let representative = fallen_back.unwrap_or(&targets[0][0]);
        let variant = Variant {
            pool: spec.pool().map(|pool| pool.name.clone()),
            whole_pool: matches!(spec, TargetSpec::Pool(_)),
            random: workload.is_random(),
            read_percent: (workload.operation() == Operation::Mixed)
                .then(|| workload.read_percent()),
            bssplit: workload.bssplit.clone().map(|mix| mix.0),
            objects: workload.objects,
            object_size: workload.object_size,
            rate_process: Some(workload.rate_process).filter(|it| *it != RateProcess::default()),
        };
        Self {
            schema: SCHEMA,
            addr: if let TargetSpec::Pool(pool) = spec {
                format!("pool {}", pool.name)
            } else {
                addrs.join(",")
            },
            op: workload.operation(),
            size: workload
                .sizes()
                .iter()
                .map(|it| it.size as f64 * it.percent / 100.0)
                .sum::<f64>()
                .round() as usize,
            depth: workload.depth,
            connections: workload.connections,
            rate: workload.rate,
            warmup_seconds: workload.warmup.as_secs_f64(),
            verified: workload.verify,
            fresh_data: workload.has_fresh_data(),
            variant,
            ops,
            not_started: stats.not_started,
            errors: stats.errors(),
            first_error: stats.first_error.clone(),
            seconds: stats.seconds,
            ops_per_sec,
            bytes_per_sec,
            cpu_us_per_op: if ops == 0 { 0.0 } else { cpu_us_per_op },
            latency_us,
            transport: representative.transport().to_string(),
            fallback_reason: representative.fallback_reason(),
            mode: representative.mode().to_string(),
            targets: Vec::new(),
            details: Details::default(),
        }
    }

    pub(super) fn mib_per_sec(&self) -> f64 {
        self.bytes_per_sec / f64::from(1 << 20)
    }
}
