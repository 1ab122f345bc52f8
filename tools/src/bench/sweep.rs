//! `bench-osd sweep`: a grid of sizes and depths, on TCP and on RDMA in turn.

use std::path::PathBuf;

use osd_net::Config;

use super::report::Report;
use super::run::{self, Stop, note};
use super::target::Aim;
use super::{Workload, size};
use crate::table::{self, Table};

#[derive(clap::Args)]
pub struct Sweep {
    /// Write the results as one HTML page, with plots
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// The sizes
    #[arg(long, value_delimiter = ',', default_value = "4K,16K,64K,256K,1M,4M", value_parser = size)]
    pub sizes: Vec<usize>,
    /// The depths
    #[arg(long, value_delimiter = ',', default_value = "1,8,32", value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub depths: Vec<u32>,
}

impl Sweep {
    /// The workload that takes the most room.
    pub fn largest(&self, base: Workload) -> Workload {
        let (size, depth) = (self.sizes.iter().copied().max(), self.depths.iter().copied().max());
        Workload { size: size.unwrap_or(0), depth: depth.unwrap_or(1), ..base }
    }

    /// Gives the runs so far if it is stopped, or if one cannot be made.
    pub async fn run(
        &self,
        config: &Config,
        aims: &[Aim],
        base: Workload,
        stop: &Stop,
    ) -> (Vec<Report>, anyhow::Result<()>) {
        let mut runs = Vec::new();
        let outcome = async {
            let mut stacks = stacks(config)?;
            for (&size, &depth) in self
                .sizes
                .iter()
                .flat_map(|size| self.depths.iter().map(move |depth| (size, depth)))
            {
                for config in stacks.clone() {
                    if stop.is_asked() {
                        return Ok(());
                    }
                    let report =
                        run::run(config, aims, Workload { size, depth, ..base }, stop).await?;
                    if let Some(why) = &report.fallback_reason {
                        note(format_args!("bench-osd: the sweep leaves RDMA out: {why}"));
                        stacks.pop();
                    } else {
                        note(format_args!(
                            "{}, {}: {:.0} ops/s",
                            report.workload(),
                            report.transport,
                            report.ops_per_sec
                        ));
                        runs.push(report);
                    }
                }
            }
            Ok(())
        };
        let outcome = outcome.await;
        (runs, outcome)
    }
}

/// TCP and then RDMA, as far as the options and this build allow.
fn stacks(config: &Config) -> anyhow::Result<Vec<Config>> {
    let has_tcp = config.get("ms_async_rdma_required").as_deref() != Some("true");
    let stacks = [has_tcp.then_some("async+posix"), cfg!(feature = "rdma").then_some("async+rdma")];
    stacks
        .into_iter()
        .flatten()
        .map(|stack| Ok(config.clone().with("ms_public_type", stack)?))
        .collect()
}

/// The headings of a table of runs, and a run's cells under them.
pub const HEADINGS: [&str; 10] = [
    "transport",
    "size",
    "depth",
    "ops/s",
    "MiB/s",
    "p50 µs",
    "p99 µs",
    "p99.9 µs",
    "CPU µs/op",
    "errors",
];

pub fn cells(run: &Report) -> [String; 10] {
    let latency = &run.latency_us;
    [
        run.transport.clone(),
        table::size(run.size),
        run.depth.to_string(),
        format!("{:.0}", run.ops_per_sec),
        format!("{:.1}", run.mib_per_sec()),
        format!("{:.0}", latency.p50),
        format!("{:.0}", latency.p99),
        format!("{:.0}", latency.p999),
        format!("{:.2}", run.cpu_us_per_op),
        run.errors.to_string(),
    ]
}

pub fn table(runs: &[Report]) -> Table {
    let mut table = Table::new(HEADINGS);
    runs.iter().for_each(|run| table.add(cells(run)));
    table
}
