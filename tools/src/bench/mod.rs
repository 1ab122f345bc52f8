//! `bench-osd`, which measures an OSD with real object operations.
//!
//! `args` and `workload` hold the flags. `target` finds each OSD, and `local_daemon` starts one if
//! none is named. `run` takes one workload through its phases, with a `load` generator on each
//! connection, and merges their `stats` into a `report`. `sweep` repeats that for a grid of
//! workloads. `saved`, `compare`, `html`, `plot` and `page` store, compare and draw the reports. `mesh`
//! measures the paths between hosts instead of an OSD.

mod args;
mod compare;
mod content;
mod html;
mod load;
mod local_daemon;
mod mesh;
mod page;
mod plot;
mod progress;
mod report;
mod run;
mod saved;
mod stats;
mod sweep;
mod target;
mod workload;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;

use self::args::{Args, Command};
use self::local_daemon::LocalDaemon;
#[doc(hidden)]
pub use self::mesh::fuzzing::read_mesh_input;
use self::run::StopFlag;
use self::saved::{OutputFile, SavedResults};
use self::target::TargetSpec;
use crate::cli::{self, Options, Usage};
use crate::logging::Log;
use crate::output::{Format, print_note};

/// Runs `bench-osd` with the process's arguments.
pub fn main() -> ExitCode {
    cli::main(measure)
}

async fn measure(args: Args, options: Options) -> anyhow::Result<()> {
    let format = args.format.get(Format::Json);
    let sweep = match &args.command {
        Some(Command::Compare(compare)) => return compare.run(format),
        Some(Command::Mesh(mesh)) => {
            return mesh::run(mesh, &options.config("client.admin")?, format).await;
        }
        Some(Command::Sweep(sweep)) => Some(sweep),
        None => None,
    };
    let uses_cluster = !args.osd.is_empty();
    let mut config =
        if uses_cluster { options.cluster_config(None) } else { options.config("client.admin") }?;
    if args.workload.verify && args.store.as_deref() == Some("null") {
        bail!(Usage(
            "--verify needs a store that keeps what is written: use --store memory".into()
        ));
    }
    let open = |path: Option<&PathBuf>| path.map(|path| OutputFile::new(path)).transpose();
    let (save, page) = (open(args.save.as_ref())?, open(sweep.and_then(|it| it.report.as_ref()))?);
    // Warnings are not logged, because the report already names each fault.
    let _log = Log::start(&config, tracing::Level::ERROR)?;
    cli::raise_file_limit();
    if uses_cluster {
        config = osd_net::cluster::fetch_config(&config).await?;
    }
    let stop = StopFlag::new()?;

    let in_cluster =
        |id: &u32| TargetSpec::Osd { id: *id, pool: args.pool.clone().unwrap_or_default() };
    let mut specs: Vec<_> = args
        .addr
        .iter()
        .copied()
        .map(TargetSpec::Addr)
        .chain(args.osd.iter().map(in_cluster))
        .collect();
    let daemon = if specs.is_empty() {
        Some(LocalDaemon::start(&args, sweep, &options).await?)
    } else {
        None
    };
    specs.extend(daemon.iter().map(|it| TargetSpec::Addr(it.addr)));

    let (runs, outcome) = match sweep {
        Some(sweep) => sweep.run(&config, &specs, args.workload, &stop).await,
        None => (vec![run::run(config, &specs, args.workload, &stop).await?], Ok(())),
    };
    if runs.is_empty() {
        return outcome;
    }
    let saved = SavedResults::new(runs);
    let (first, mut out) = (&saved.runs[0], std::io::stdout());
    first
        .fallback_reason
        .iter()
        .for_each(|why| print_note(format_args!("bench-osd: measured TCP, not RDMA: {why}")));
    // Try every output before returning an error, so that one failure loses no other output.
    let printed = match sweep {
        None => format.print(first, || first),
        Some(_) => format.print(&saved, || sweep::table(&saved.runs)),
    };
    let page = page.map(|file| file.write(&html::render(&saved)));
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
