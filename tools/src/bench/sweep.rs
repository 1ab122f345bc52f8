//! `bench-osd sweep`, which runs a grid of sizes and depths, over TCP and over RDMA in turn.

use std::path::PathBuf;

use osd_net::Config;

use super::crew::Crew;
use super::results::Report;
use super::run;
use super::stop::StopFlag;
use super::target::TargetSpec;
use super::workload::{Workload, parse_object_size};
use crate::output::print_note;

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
    pub(super) fn largest(&self, base: &Workload) -> Workload {
        self.workloads(base).max_by_key(|it| (it.size, it.depth)).unwrap_or(base.clone())
    }

    pub(super) fn workloads(&self, base: &Workload) -> impl Iterator<Item = Workload> {
        let grid =
            self.sizes.iter().flat_map(|size| self.depths.iter().map(move |depth| (*size, *depth)));
        grid.map(|size_and_depth| {
            let mut workload = base.clone();
            (workload.size, workload.depth) = size_and_depth;
            workload
        })
    }

    /// Runs the grid. If it is stopped or a run fails, the finished runs are still returned. After
    /// one fallback to TCP, the rest of the grid leaves RDMA out.
    pub(super) async fn run(
        &self,
        config: &Config,
        spec: &TargetSpec,
        base: &Workload,
        stop: &StopFlag,
    ) -> (Vec<Report>, anyhow::Result<()>) {
        let mut runs = Vec::new();
        let outcome = async {
            let mut stacks = stacks(config)?;
            for workload in self.workloads(base) {
                for config in stacks.clone() {
                    if stop.is_set() {
                        return Ok(());
                    }
                    let report = run::run(config, spec, &workload, stop, &Crew::ALONE).await?;
                    if let Some(why) = report
                        .fallback_reason
                        .as_ref()
                        .filter(|_| report.details.leftovers.objects_left == 0)
                    {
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
