//! `measure SECTION…` prints the figures of docs/performance.md, each beside its target.
//!
//! It needs a release build and an idle machine. The environment variable `ROUNDS` sets how many
//! runs each median is taken from.

#[allow(unsafe_code, reason = "it is an allocator")]
mod allocations;
mod ceilings;
mod depths;
mod echo;
mod light_client;
mod micro;
mod model;
mod namespaces;
mod overheads;
mod pool;
mod rails;
mod rdma;
mod real_osd;
mod shallow;
mod versus_ceph;
mod watch;
mod workloads;

use std::process::ExitCode;

use osd_net_tests::wait::block_on;

const SECTIONS: [(&str, fn()); 19] = [
    ("osd", real_osd::run),
    ("rados", real_osd::end_to_end),
    ("pool", pool::run),
    ("shallow", shallow::run),
    ("tcp", versus_ceph::tcp),
    ("namespaces", namespaces::run),
    ("depths", depths::run),
    ("workloads", workloads::run),
    ("light", light_client::run),
    ("overheads", || block_on(overheads::run())),
    ("tracker", overheads::tracker),
    ("watch", watch::run),
    ("micro", micro::run),
    ("peers", || block_on(overheads::peers())),
    ("model", model::run),
    // These sections must run in the Soft-RoCE guest.
    ("rdma", versus_ceph::rdma),
    ("verbs", || block_on(rdma::per_message())),
    ("rails", rails::run),
    ("heartbeats", || block_on(rdma::heartbeats())),
];

fn main() -> ExitCode {
    let find = |wanted: String| SECTIONS.into_iter().find(|(name, _)| *name == wanted);
    let sections: Option<Vec<_>> = std::env::args().skip(1).map(find).collect();
    let Some(sections) = sections.filter(|it| !it.is_empty()) else {
        eprintln!("usage: measure {}...", SECTIONS.map(|(name, _)| name).join("|"));
        return ExitCode::from(2);
    };
    let cpu = <procfs::CpuInfo as procfs::Current>::current().unwrap();
    println!("{}, {} CPUs\n", cpu.model_name(0).unwrap_or("An unknown processor"), cpu.num_cores());
    for (_, run) in sections {
        run();
        println!();
    }
    ExitCode::SUCCESS
}

fn rounds(default: usize) -> usize {
    std::env::var("ROUNDS").map_or(default, |it| it.parse().expect("ROUNDS is a number"))
}

fn quantile(mut values: Vec<f64>, quantile: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * quantile).round() as usize]
}

/// Returns the median of each figure. Each round measures all the figures, so that the machine's
/// drift affects them equally.
fn medians<const N: usize>(rounds: usize, mut round: impl FnMut() -> [f64; N]) -> [f64; N] {
    let all: Vec<_> = (0..rounds).map(|_| round()).collect();
    std::array::from_fn(|n| quantile(all.iter().map(|it| it[n]).collect(), 0.5))
}

/// Returns the median ratio of two rates. Each pair is measured back to back, because the machine drifts.
fn paired(rounds: usize, figure: impl Fn() -> f64, baseline: impl Fn() -> f64) -> f64 {
    medians(rounds, || [figure() / baseline()])[0]
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

fn at_least(what: &str, figure: f64, target: f64) {
    println!("{what}: {figure:.3} (at least {target}: {})", verdict(figure >= target));
}

fn at_most(what: &str, figure: f64, target: f64) {
    println!("{what}: {figure:.3} (at most {target}: {})", verdict(figure <= target));
}
