//! `bench-osd`.

mod compare;
mod lane;
mod local;
mod page;
mod plot;
mod report;
mod run;
mod saved;
mod sweep;
mod tally;
mod target;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use clap::{Parser, Subcommand, ValueEnum};
use osd_net::EntityAddr;

use self::local::LocalDaemon;
use self::run::{Stop, note};
use self::saved::{Output, Saved};
use self::sweep::Sweep;
use self::target::Aim;
use crate::cli::{self, Options, Usage, positive, seconds};
use crate::logging::Log;

/// The largest object that an OSD takes by default.
const LARGEST_SIZE: u64 = 128 << 20;

/// Measures an OSD with real object operations. With no --addr or --osd it starts a local osd-netd and
/// measures that. It works on objects of its own, and removes them afterwards.
#[derive(Parser)]
#[command(name = "bench-osd", version)]
struct Args {
    #[command(subcommand)]
    job: Option<Job>,
    /// An osd-netd or a ceph_perf_msgr_server. Several are loaded at once
    #[arg(long, global = true, value_delimiter = ',')]
    addr: Vec<EntityAddr>,
    /// An OSD of the Ceph cluster that -c names, or several
    #[arg(long, global = true, value_name = "ID", value_delimiter = ',', requires = "pool")]
    #[arg(conflicts_with_all = ["addr", "store", "dispatch"])]
    osd: Vec<u32>,
    /// The pool to use there
    #[arg(long, global = true, value_name = "NAME", requires = "osd")]
    pool: Option<String>,
    #[command(flatten)]
    workload: Workload,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
    /// Save the results, for `compare`
    #[arg(long, global = true, value_name = "FILE")]
    save: Option<PathBuf>,
    /// The local daemon's store
    #[arg(long, global = true, value_parser = ["memory", "null"], conflicts_with = "addr")]
    store: Option<String>,
    /// Where the local daemon serves operations
    #[arg(long, global = true, value_parser = ["inline", "queued"], conflicts_with = "addr")]
    dispatch: Option<String>,
    /// Afterwards, show the local daemon's threads
    #[arg(long, conflicts_with_all = ["addr", "osd", "json"])]
    dump_threads: bool,
}

#[derive(Subcommand)]
enum Job {
    /// Run a grid of sizes and depths, over TCP and over RDMA where that works
    Sweep(Sweep),
    /// Compare two saved results
    Compare {
        /// The earlier file
        before: PathBuf,
        /// The later one
        after: PathBuf,
    },
}

#[derive(Clone, Copy, clap::Args)]
struct Workload {
    /// The operation
    #[arg(long, global = true, value_enum, default_value_t = Operation::Write)]
    op: Operation,
    /// The bytes in each
    #[arg(long, default_value = "4K", value_parser = size)]
    size: usize,
    /// How many are in flight on each connection
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    depth: u32,
    /// How many connections there are to each target
    #[arg(long, global = true, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    connections: u32,
    /// Stop after this many operations
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    ops: Option<u64>,
    /// Stop after this long
    #[arg(long, global = true, value_name = "S", default_value = "3", value_parser = seconds, conflicts_with = "ops")]
    seconds: Duration,
    /// First run for this long without measuring
    #[arg(long, global = true, value_name = "S", default_value = "0", value_parser = warmup)]
    warmup: Duration,
    /// Start this many a second. A latency then counts from when its operation was due
    #[arg(long, global = true, value_name = "R", value_parser = positive)]
    rate: Option<f64>,
    /// Read every write back, and compare every read. The reading back lowers the rate
    #[arg(long, global = true)]
    verify: bool,
    /// Give up on a connection that answers nothing for this long
    #[arg(long, global = true, value_name = "S", default_value = "30", value_parser = seconds)]
    timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Write,
    Read,
    Mixed,
}

impl Operation {
    fn plural(self) -> &'static str {
        match self {
            Self::Write => "writes",
            Self::Read => "reads",
            Self::Mixed => "reads and writes",
        }
    }
}

fn size(text: &str) -> Result<usize, &'static str> {
    let size = cli::size(text)?;
    if size <= LARGEST_SIZE { Ok(size as usize) } else { Err("an object has at most 128 MiB") }
}

fn warmup(text: &str) -> Result<Duration, &'static str> {
    if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { seconds(text) }
}

/// Runs the benchmark.
pub fn main() -> ExitCode {
    cli::main(measure)
}

async fn measure(args: Args, options: Options) -> anyhow::Result<()> {
    let sweep = match &args.job {
        Some(Job::Compare { before, after }) => return compare::run(before, after, args.json),
        Some(Job::Sweep(sweep)) => Some(sweep),
        None => None,
    };
    let config = options.config("client.admin")?;
    if args.workload.verify && args.store.as_deref() == Some("null") {
        bail!(Usage(
            "--verify needs a store that keeps what is written: use --store memory".into()
        ));
    }
    let open = |path: Option<&PathBuf>| path.map(|path| Output::new(path)).transpose();
    let (save, page) = (open(args.save.as_ref())?, open(sweep.and_then(|it| it.report.as_ref()))?);
    // Each fault is reported once, below, and not also logged.
    let _log = Log::start(&config, tracing::Level::ERROR)?;
    cli::raise_file_limit();
    let stop = Stop::new()?;

    let in_cluster = |id: &u32| Aim::Osd { id: *id, pool: args.pool.clone().unwrap_or_default() };
    let mut aims: Vec<_> =
        args.addr.iter().copied().map(Aim::Addr).chain(args.osd.iter().map(in_cluster)).collect();
    let daemon = if aims.is_empty() {
        Some(LocalDaemon::start(&args, sweep, &options).await?)
    } else {
        None
    };
    aims.extend(daemon.iter().map(|it| Aim::Addr(it.addr)));

    let (runs, outcome) = match sweep {
        Some(sweep) => sweep.run(&config, &aims, args.workload, &stop).await,
        None => (vec![run::run(config, &aims, args.workload, &stop).await?], Ok(())),
    };
    if runs.is_empty() {
        return outcome;
    }
    let saved = Saved::new(runs);
    let (first, mut out) = (&saved.runs[0], std::io::stdout());
    first
        .fallback_reason
        .iter()
        .for_each(|why| note(format_args!("bench-osd: measured TCP, not RDMA: {why}")));
    // The results are printed even if a file cannot be written, and the other way round.
    let printed = match (sweep, args.json) {
        (None, true) => writeln!(out, "{}", serde_json::to_string(first)?),
        (None, false) => write!(out, "{first}"),
        (Some(_), true) => writeln!(out, "{}", serde_json::to_string(&saved)?),
        (Some(_), false) => write!(out, "{}", sweep::table(&saved.runs)),
    };
    let page = page.map(|file| file.write(&page::render(&saved)));
    save.map(|file| file.write(&saved.to_json()?))
        .into_iter()
        .chain(page)
        .collect::<anyhow::Result<()>>()?;
    printed?;

    if let Some(daemon) = daemon {
        if args.dump_threads {
            write!(out, "\n{}", daemon.thread_table().await?)?;
        }
        daemon.stop().await?;
    }
    match saved.runs.iter().find_map(|run| run.first_error.as_ref()) {
        Some(first) => bail!(
            "{} errors; the first: {first}",
            saved.runs.iter().map(|run| run.errors).sum::<u64>()
        ),
        None => outcome,
    }
}
