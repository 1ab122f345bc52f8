//! The result of a run, for people and as JSON.

use std::fmt;
use std::time::{Duration, Instant};

use osd_net::{EntityAddr, Mode, Transport};
use serde::Serialize;

use super::tally::Tally;
use super::{Operation, Workload};

/// Keys are only ever added. This changes if one must change its meaning.
const SCHEMA: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    schema: u32,
    addr: String,
    op: Operation,
    size: usize,
    depth: u32,
    connections: u32,
    verified: bool,
    /// Only those that were answered and succeeded, here and in every figure below.
    ops: u64,
    pub errors: u64,
    pub first_error: Option<String>,
    seconds: f64,
    ops_per_sec: f64,
    bytes_per_sec: f64,
    /// Of this process, not of the OSD.
    cpu_us_per_op: f64,
    latency_us: Latencies,
    transport: String,
    fallback_reason: Option<String>,
    mode: String,
}

#[derive(Serialize)]
struct Latencies {
    p50: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Report {
    pub fn new(
        workload: &Workload,
        addr: EntityAddr,
        tally: Tally,
        (start, cpu): (Instant, Duration),
        (transport, mode, fallback_reason): (Transport, Mode, Option<String>),
    ) -> Self {
        let ops = tally.latencies.len();
        let seconds = tally.last_success.map_or(0.0, |last| (last - start).as_secs_f64());
        let per_op = |total: f64| if ops == 0 { 0.0 } else { total / ops as f64 };
        let ops_per_sec = if ops == 0 { 0.0 } else { ops as f64 / seconds };
        let micros = |quantile| tally.latencies.value_at_quantile(quantile) as f64 / 1e3;
        let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(micros);
        Self {
            schema: SCHEMA,
            addr: addr.to_string(),
            op: workload.op,
            size: workload.size,
            depth: workload.depth,
            connections: workload.connections,
            verified: workload.verify,
            ops,
            errors: tally.errors,
            first_error: tally.first_error,
            seconds,
            ops_per_sec,
            bytes_per_sec: ops_per_sec * workload.size as f64,
            cpu_us_per_op: per_op(cpu.as_secs_f64() * 1e6),
            latency_us: Latencies { p50, p99, p999, max },
            transport: transport.to_string(),
            fallback_reason,
            mode: mode.to_string(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { addr, depth, connections, ops, errors, seconds, transport, mode, .. } = self;
        let op = match self.op {
            Operation::Write => "writes",
            Operation::Read => "reads",
            Operation::Mixed => "reads and writes",
        };
        let size = match self.size {
            size if size > 0 && size % (1 << 20) == 0 => format!("{} MiB", size >> 20),
            size if size > 0 && size % (1 << 10) == 0 => format!("{} KiB", size >> 10),
            size => format!("{size} B"),
        };
        let verified = if self.verified { ", verified" } else { "" };
        writeln!(f, "target      {addr} over {transport}, {mode} mode")?;
        writeln!(
            f,
            "workload    {op} of {size}, depth {depth}, on {connections} connection(s){verified}"
        )?;
        writeln!(f, "operations  {ops} in {seconds:.2} s, {errors} errors")?;
        if *ops == 0 {
            return Ok(());
        }
        let Latencies { p50, p99, p999, max } = self.latency_us;
        writeln!(
            f,
            "rate        {:.0} ops/s, {:.1} MiB/s",
            self.ops_per_sec,
            self.bytes_per_sec / 1048576.0
        )?;
        writeln!(
            f,
            "latency     p50 {p50:.0} µs, p99 {p99:.0} µs, p99.9 {p999:.0} µs, max {max:.0} µs"
        )?;
        writeln!(f, "client CPU  {:.2} µs per operation", self.cpu_us_per_op)
    }
}
