//! The result of a run, for people and as JSON.

use std::fmt;
use std::time::{Duration, Instant};

use osd_net::Connection;
use serde::{Deserialize, Serialize};

use super::tally::Tally;
use super::{Operation, Workload};
use crate::table::{self, Table};

/// Keys are only ever added, each with a default. This changes if one must change its meaning.
pub const SCHEMA: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Report {
    schema: u32,
    pub addr: String,
    pub op: Operation,
    pub size: usize,
    pub depth: u32,
    /// To each target.
    pub connections: u32,
    #[serde(default)]
    rate: Option<f64>,
    #[serde(default)]
    warmup_seconds: f64,
    verified: bool,
    /// Only those that were answered and succeeded, here and in every figure below.
    ops: u64,
    #[serde(default)]
    not_started: u64,
    pub errors: u64,
    pub first_error: Option<String>,
    seconds: f64,
    pub ops_per_sec: f64,
    bytes_per_sec: f64,
    /// Of this process, not of the OSD.
    pub cpu_us_per_op: f64,
    pub latency_us: Latencies,
    pub transport: String,
    pub fallback_reason: Option<String>,
    pub mode: String,
    /// Each target's own, if there were several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    targets: Vec<Report>,
}

#[derive(Serialize, Deserialize)]
pub struct Latencies {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    max: f64,
}

impl Report {
    /// Of some connections, each with its tally, which began at `start` and cost `cpu` in all.
    pub fn new(
        workload: &Workload,
        lanes: &[(&Connection, Tally)],
        start: Instant,
        cpu: Duration,
    ) -> Self {
        let tally = lanes.iter().map(|(_, tally)| tally.clone()).fold(Tally::new(), Tally::merge);
        let ops = tally.latencies.len();
        let seconds = tally.last_success.map_or(0.0, |last| (last - start).as_secs_f64());
        let ops_per_sec = if ops == 0 { 0.0 } else { ops as f64 / seconds };
        let micros = |quantile| tally.latencies.value_at_quantile(quantile) as f64 / 1e3;
        let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(micros);

        let by_target: Vec<_> = lanes.chunks(workload.connections as usize).collect();
        let addrs: Vec<_> = by_target.iter().map(|it| it[0].0.peer_addr().to_string()).collect();
        let of_target = |lanes: &&[(&Connection, Tally)]| {
            let share = lanes.iter().map(|(_, it)| it.latencies.len()).sum::<u64>() as f64
                / ops.max(1) as f64;
            Self::new(workload, lanes, start, cpu.mul_f64(share))
        };
        // If even one has fallen back, the figures are not those of RDMA.
        let slowest =
            lanes.iter().find(|(it, _)| it.fallback_reason().is_some()).unwrap_or(&lanes[0]).0;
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
            ops,
            not_started: tally.not_started,
            errors: tally.errors,
            first_error: tally.first_error,
            seconds,
            ops_per_sec,
            bytes_per_sec: ops_per_sec * workload.size as f64,
            cpu_us_per_op: if ops == 0 { 0.0 } else { cpu.as_secs_f64() * 1e6 / ops as f64 },
            latency_us: Latencies { p50, p99, p999, max },
            transport: slowest.transport().to_string(),
            fallback_reason: slowest.fallback_reason(),
            mode: slowest.mode().to_string(),
            targets: by_target.iter().filter(|_| by_target.len() > 1).map(of_target).collect(),
        }
    }

    pub fn mib_per_sec(&self) -> f64 {
        self.bytes_per_sec / f64::from(1 << 20)
    }

    pub fn workload(&self) -> String {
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
