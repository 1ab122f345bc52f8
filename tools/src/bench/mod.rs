//! `bench-osd`.

mod lane;
mod local;
mod report;
mod run;
mod tally;
mod target;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use clap::{Parser, ValueEnum};
use osd_net::EntityAddr;

use self::local::LocalDaemon;
use self::target::Aim;
use crate::cli::{self, Options, Usage};

/// The largest object that an OSD takes by default.
const LARGEST_SIZE: u64 = 128 << 20;

/// Measures an OSD with real object operations. With no --addr or --osd it starts a local osd-netd and
/// measures that. It works on objects of its own, and removes them afterwards.
#[derive(Parser)]
#[command(name = "bench-osd", version)]
struct Args {
    /// An osd-netd or a ceph_perf_msgr_server
    #[arg(long)]
    addr: Option<EntityAddr>,
    /// One OSD of the Ceph cluster that -c names
    #[arg(long, value_name = "ID", requires = "pool", conflicts_with_all = ["addr", "store", "dispatch", "dump_threads"])]
    osd: Option<u32>,
    /// The pool to use there
    #[arg(long, value_name = "NAME", requires = "osd")]
    pool: Option<String>,
    #[command(flatten)]
    workload: Workload,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The local daemon's store
    #[arg(long, value_parser = ["memory", "null"], conflicts_with = "addr")]
    store: Option<String>,
    /// Where the local daemon serves operations
    #[arg(long, value_parser = ["inline", "queued"], conflicts_with = "addr")]
    dispatch: Option<String>,
    /// Afterwards, show the local daemon's threads
    #[arg(long, conflicts_with_all = ["addr", "json"])]
    dump_threads: bool,
}

#[derive(Clone, Copy, clap::Args)]
struct Workload {
    /// The operation
    #[arg(long, value_enum, default_value_t = Operation::Write)]
    op: Operation,
    /// The bytes in each
    #[arg(long, default_value = "4K", value_parser = size)]
    size: usize,
    /// How many are in flight on each connection
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    depth: u32,
    /// How many connections there are
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    connections: u32,
    /// Stop after this many operations
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    ops: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "S", default_value = "3", value_parser = seconds, conflicts_with = "ops")]
    seconds: Duration,
    /// Start this many a second. A latency then counts from when its operation was due
    #[arg(long, value_name = "R", value_parser = positive)]
    rate: Option<f64>,
    /// Read every write back, and compare every read. The reading back lowers the rate
    #[arg(long)]
    verify: bool,
    /// Give up on a connection that answers nothing for this long
    #[arg(long, value_name = "S", default_value = "30", value_parser = seconds)]
    timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Write,
    Read,
    Mixed,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let size = cli::size(text)?;
    if size <= LARGEST_SIZE { Ok(size as usize) } else { Err("an object has at most 128 MiB") }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| (0.001..=1e9).contains(number))
        .ok_or("expected a number from 0.001 to 1e9")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    positive(text).map(Duration::from_secs_f64)
}

/// Runs the benchmark.
pub fn main() -> ExitCode {
    cli::main(measure)
}

async fn measure(args: Args, options: Options) -> anyhow::Result<()> {
    let config = options.config("client.admin")?;
    if args.workload.verify && args.store.as_deref() == Some("null") {
        bail!(Usage(
            "--verify needs a store that keeps what is written: use --store memory".into()
        ));
    }
    // Each fault is reported once, below, and not also logged.
    cli::start_logging(&config, tracing::Level::ERROR);
    cli::raise_file_limit();
    let stop = cli::stop_signal()?;

    let (aim, daemon) = match (args.addr, args.osd.zip(args.pool.clone())) {
        (Some(addr), _) => (Aim::Addr(addr), None),
        (_, Some((id, pool))) => (Aim::Osd { id, pool }, None),
        _ => LocalDaemon::start(&args, &options).await.map(|it| (Aim::Addr(it.addr), Some(it)))?,
    };
    let report = run::run(config, aim, args.workload, stop).await?;

    let mut out = std::io::stdout();
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        write!(out, "{report}")?;
    }
    if let Some(daemon) = daemon {
        if args.dump_threads {
            write!(out, "\n{}", daemon.thread_table().await?)?;
        }
        daemon.stop().await?;
    }
    match report.first_error {
        Some(first) => bail!("{} errors; the first: {first}", report.errors),
        None => Ok(()),
    }
}
