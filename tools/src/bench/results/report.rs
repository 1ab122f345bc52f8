//! [`Report`], the result of one run. Its fields are the keys of the JSON.

use osd_net::Connection;
use serde::{Deserialize, Serialize};

use super::details::{Details, Latencies, Part};
use super::figures::Figures;
use crate::bench::pool::PoolAccess;
use crate::bench::size_mix::Share;
use crate::bench::stats::TargetStats;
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

/// What a run was asked to do, and where.
pub(in crate::bench) struct Setting<'a> {
    pub(in crate::bench) workload: &'a Workload,
    pub(in crate::bench) spec: &'a TargetSpec,
    /// Each target's connections.
    pub(in crate::bench) connections: &'a [Vec<Connection>],
    pub(in crate::bench) pool: Option<&'a PoolAccess>,
}

impl Report {
    pub(in crate::bench) fn new(
        setting: &Setting<'_>,
        figures: Figures,
        clients: &[(String, Figures)],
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
        let mut details = Details::new(figures.stats, clients, host_of);
        if let TargetSpec::Osds(_, named) = setting.spec {
            let others = details
                .osds
                .iter()
                .flatten()
                .filter(|row| row.osd.is_some_and(|osd| !named.contains(&osd)));
            details.ops_elsewhere =
                Some(others.map(|row| row.all.ops).fold(0, u64::saturating_add));
        }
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
