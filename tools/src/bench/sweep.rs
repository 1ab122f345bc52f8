//! `bench-osd sweep`, which runs a grid of sizes and depths, over TCP and over RDMA in turn.

use std::path::PathBuf;

use osd_net::Config;

use super::report::Report;
use super::run::{self, StopFlag};
use super::target::TargetSpec;
use super::workload::{Workload, parse_object_size};
use crate::output::print_note;
use crate::table::{self, Table};

#[derive(clap::Args)]
pub(super) struct Sweep {
    /// Write the results as one HTML page, with plots
    #[arg(long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,
    /// The object sizes to run
    #[arg(long, value_delimiter = ',', default_value = "4K,16K,64K,256K,1M,4M", value_parser = parse_object_size)]
    pub(super) sizes: Vec<usize>,
    /// The depths to run at each size
    #[arg(long, value_delimiter = ',', default_value = "1,8,32", value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub(super) depths: Vec<u32>,
}

impl Sweep {
    /// Returns the workload that needs the most room in the store.
    pub(super) fn largest(&self, base: Workload) -> Workload {
        let (size, depth) = (self.sizes.iter().copied().max(), self.depths.iter().copied().max());
        Workload { size: size.unwrap_or(0), depth: depth.unwrap_or(1), ..base }
    }

    /// Runs the grid. If it is stopped or a run fails, the finished runs are still returned. After
    /// one fallback to TCP, the rest of the grid leaves RDMA out.
    pub(super) async fn run(
        &self,
        config: &Config,
        specs: &[TargetSpec],
        base: Workload,
        stop: &StopFlag,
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
                    if stop.is_set() {
                        return Ok(());
                    }
                    let report =
                        run::run(config, specs, Workload { size, depth, ..base }, stop).await?;
                    if let Some(why) = &report.fallback_reason {
                        print_note(format_args!("bench-osd: the sweep leaves RDMA out: {why}"));
                        stacks.pop();
                    } else {
                        print_note(format_args!(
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

/// Returns a configuration for TCP and then one for RDMA, as far as the options and this build
/// allow them.
fn stacks(config: &Config) -> anyhow::Result<Vec<Config>> {
    let has_tcp = config.get("ms_async_rdma_required").as_deref() != Some("true");
    let stacks = [has_tcp.then_some("async+posix"), cfg!(feature = "rdma").then_some("async+rdma")];
    stacks
        .into_iter()
        .flatten()
        .map(|stack| Ok(config.clone().with("ms_public_type", stack)?))
        .collect()
}

/// The headings of a table of runs.
pub(super) const HEADINGS: [&str; 10] = [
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

/// Returns a run's row under [`HEADINGS`].
pub(super) fn cells(run: &Report) -> [String; 10] {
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

pub(super) fn table(runs: &[Report]) -> Table {
    let mut table = Table::new(HEADINGS);
    runs.iter().for_each(|run| table.add(cells(run)));
    table
}
