//! The result of one run, as text and as JSON.

use std::fmt;
use std::time::{Duration, Instant};

use osd_net::Connection;
use serde::{Deserialize, Serialize};

use super::stats::Stats;
use super::workload::{Operation, Workload};
use crate::table::{self, Table};

/// The version of the JSON format. A new key needs only a default, so that old files still open.
/// The version changes only if a key changes its meaning.
pub(super) const SCHEMA: u32 = 1;

fn always() -> bool {
    true
}

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    schema: u32,
    pub(super) addr: String,
    pub(super) op: Operation,
    pub(super) size: usize,
    pub(super) depth: u32,
    /// The number of connections to each target.
    pub(super) connections: u32,
    #[serde(default)]
    rate: Option<f64>,
    #[serde(default)]
    warmup_seconds: f64,
    verified: bool,
    /// A file without this key is from a release that checksummed every write.
    #[serde(default = "always")]
    fresh_data: bool,
    /// The operations that succeeded. The rates and latencies below count only these.
    ops: u64,
    #[serde(default)]
    not_started: u64,
    pub(super) errors: u64,
    pub(super) first_error: Option<String>,
    seconds: f64,
    pub(super) ops_per_sec: f64,
    bytes_per_sec: f64,
    /// The CPU time of `bench-osd` itself, not of the OSD.
    pub(super) cpu_us_per_op: f64,
    pub(super) latency_us: Latencies,
    pub(super) transport: String,
    pub(super) fallback_reason: Option<String>,
    pub(super) mode: String,
    /// A report for each target, if there were several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    targets: Vec<Report>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Latencies {
    pub(super) p50: f64,
    pub(super) p99: f64,
    pub(super) p999: f64,
    max: f64,
}

impl Report {
    /// Merges the statistics of `connections`, which are grouped by target. The measurement began
    /// at `start`, and took `cpu` of this process's CPU time.
    pub(super) fn new(
        workload: &Workload,
        connections: &[(&Connection, Stats)],
        start: Instant,
        cpu: Duration,
    ) -> Self {
        let stats =
            connections.iter().map(|(_, stats)| stats.clone()).fold(Stats::new(), Stats::merge);
        let ops = stats.latencies.len();
        let seconds = stats.last_success.map_or(0.0, |last| (last - start).as_secs_f64());
        let ops_per_sec = if ops == 0 { 0.0 } else { ops as f64 / seconds };
        let micros = |quantile| stats.latencies.value_at_quantile(quantile) as f64 / 1e3;
        let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(micros);

        let by_target: Vec<_> = connections.chunks(workload.connections as usize).collect();
        let addrs: Vec<_> = by_target.iter().map(|it| it[0].0.peer_addr().to_string()).collect();
        let of_target = |connections: &&[(&Connection, Stats)]| {
            let share = connections.iter().map(|(_, it)| it.latencies.len()).sum::<u64>() as f64
                / ops.max(1) as f64;
            Self::new(workload, connections, start, cpu.mul_f64(share))
        };
        // If even one connection fell back to TCP, the figures are not those of RDMA.
        let representative = connections
            .iter()
            .find(|(it, _)| it.fallback_reason().is_some())
            .unwrap_or(&connections[0])
            .0;
        Self {
            schema: SCHEMA,
            addr: addrs.join(","),
            op: workload.op,
            size: workload.size,
            depth: workload.depth,
            connections: workload.connections,
            rate: workload.rate,
            warmup_seconds: workload.warmup.as_secs_f64(),
            verified: workload.verify,
            fresh_data: workload.has_fresh_data(),
            ops,
            not_started: stats.not_started,
            errors: stats.errors,
            first_error: stats.first_error,
            seconds,
            ops_per_sec,
            bytes_per_sec: ops_per_sec * workload.size as f64,
            cpu_us_per_op: if ops == 0 { 0.0 } else { cpu.as_secs_f64() * 1e6 / ops as f64 },
            latency_us: Latencies { p50, p99, p999, max },
            transport: representative.transport().to_string(),
            fallback_reason: representative.fallback_reason(),
            mode: representative.mode().to_string(),
            targets: by_target.iter().filter(|_| by_target.len() > 1).map(of_target).collect(),
        }
    }

    pub(super) fn mib_per_sec(&self) -> f64 {
        self.bytes_per_sec / f64::from(1 << 20)
    }

    /// Describes the workload in words. `compare` pairs runs by this text and their transport.
    pub(super) fn workload(&self) -> String {
        let mut text =
            format!("{} of {}, depth {}", self.op.plural(), table::size(self.size), self.depth);
        text.extend(
            (self.connections > 1).then(|| format!(" on each of {} connections", self.connections)),
        );
        text.extend(self.rate.map(|rate| format!(", at {rate} a second")));
        text.extend(self.verified.then_some(", verified"));
        text
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { addr, ops, errors, seconds, transport, mode, .. } = self;
        writeln!(f, "target      {addr} over {transport}, {mode} mode")?;
        writeln!(f, "workload    {}", self.workload())?;
        writeln!(f, "operations  {ops} in {seconds:.2} s, {errors} errors")?;
        if self.not_started > 0 {
            writeln!(
                f,
                "overload    {} more were due and never started: lower --rate",
                self.not_started
            )?;
        }
        if *ops == 0 {
            return Ok(());
        }
        let Latencies { p50, p99, p999, max } = self.latency_us;
        writeln!(f, "rate        {:.0} ops/s, {:.1} MiB/s", self.ops_per_sec, self.mib_per_sec())?;
        writeln!(
            f,
            "latency     p50 {p50:.0} µs, p99 {p99:.0} µs, p99.9 {p999:.0} µs, max {max:.0} µs"
        )?;
        writeln!(f, "client CPU  {:.2} µs per operation", self.cpu_us_per_op)?;
        if self.targets.is_empty() {
            return Ok(());
        }
        let mut table = Table::new(["target", "transport", "ops/s", "p50 µs", "p99 µs", "errors"]);
        for it in &self.targets {
            let figures = [it.ops_per_sec, it.latency_us.p50, it.latency_us.p99, it.errors as f64];
            table.add(
                [it.addr.clone(), it.transport.clone()]
                    .into_iter()
                    .chain(figures.map(|it| format!("{it:.0}"))),
            );
        }
        write!(f, "\n{table}")
    }
}
