//! `bench-osd`, which measures a pool or an OSD with real object operations.
//!
//! | Module | Job |
//! | --- | --- |
//! | `args`, `workload`, `size_mix` | Hold the flags. |
//! | `target`, `local_daemon` | Connect to what is measured, and start a daemon if nothing is named. |
//! | `run`, `sweep` | Take one workload through its phases, and repeat that for a grid of them. |
//! | `load` | Makes the load. |
//! | `pool` | Keeps a run from harming a pool, and names the pool's suspects. |
//! | `stats`, `progress`, `results` | Keep the figures, and show them during a run and afterwards. |
//! | `stop` | Ends a run at a signal. |
//! | `hosts`, `crew` | Let several hosts run one job. |
//! | `mesh` | Measures the paths between hosts instead. |

mod args;
mod crew;
mod hosts;
mod load;
mod local_daemon;
mod mesh;
mod pool;
mod progress;
mod results;
mod run;
mod size_mix;
mod stats;
mod stop;
mod sweep;
mod target;
mod workload;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use osd_net::cluster::fetch_config;
use osd_net::{Config, Network};

use self::args::{Args, Command};
use self::crew::Crew;
#[doc(hidden)]
pub use self::crew::fuzzing::read_crew_input;
use self::load::Patience;
use self::local_daemon::LocalDaemon;
#[doc(hidden)]
pub use self::mesh::fuzzing::read_mesh_input;
use self::results::{OutputFile, Report, SavedResults, run_page, sweep_page, sweep_table};
use self::stop::StopFlag;
use self::sweep::Sweep;
use self::target::TargetSpec;
use crate::cli::{self, Options, Usage};
use crate::logging::Log;
use crate::output::{Format, print_note};

/// Runs `bench-osd` with the process's arguments.
pub fn main() -> ExitCode {
    cli::main(async |args: Args, options| {
        let format = args.format.get(Format::Json);
        match &args.command {
            Some(Command::Compare(compare)) => compare.run(format),
            Some(Command::Mesh(mesh)) => {
                mesh::run(mesh, &options.config("client.admin")?, format).await
            }
            Some(Command::Cleanup) => clean_up(&args, &options, format).await,
            Some(Command::Sweep(sweep)) => measure(&args, Some(sweep), &options, format).await,
            None => measure(&args, None, &options, format).await,
        }
    })
}

async fn clean_up(args: &Args, options: &Options, format: Format) -> anyhow::Result<()> {
    let pool = args.pool().ok_or(Usage("cleanup needs the pool: pass --pool NAME".into()))?;
    let config = options.cluster_config(None)?;
    let _log = Log::start(&config, tracing::Level::ERROR)?;
    cli::raise_file_limit();
    let network = Network::new(&config_for_pool(&config).await?)?;
    pool::clean_up(
        &network,
        &pool,
        &Patience::new(args.workload.timeout, true, &StopFlag::new()?),
        format,
    )
    .await
}

async fn measure(
    args: &Args,
    sweep: Option<&Sweep>,
    options: &Options,
    format: Format,
) -> anyhow::Result<()> {
    let mut config = if args.pool().is_some() {
        options.cluster_config(None)
    } else {
        options.config("client.admin")
    }?;
    check_flags(args, sweep, options, &config)?;
    let open = |path: Option<&PathBuf>| path.map(|path| OutputFile::new(path)).transpose();
    let (save, page) =
        (open(args.save.as_ref())?, open(sweep.map_or(&args.report, |it| &it.report).as_ref())?);
    // Warnings are not logged, because the report already names each fault.
    let _log = Log::start(&config, tracing::Level::ERROR)?;
    cli::raise_file_limit();
    if args.pool().is_some() {
        config = config_for_pool(&config).await?;
    }
    let stop = StopFlag::new()?;
    let (spec, daemon) = match args.target() {
        Some(spec) => (spec, None),
        None => LocalDaemon::start(args, sweep, options)
            .await
            .map(|it| (TargetSpec::Addrs(vec![it.addr]), Some(it)))?,
    };
    let crew = match &args.hosts[..] {
        [] => Crew::ALONE,
        hosts => {
            Crew::gather(
                &hosts.join(","),
                &format!("{spec:?} {:?}", args.workload),
                args.wait,
                &config,
                &stop,
            )
            .await?
        }
    };

    let (runs, outcome) = match sweep {
        Some(sweep) => sweep.run(&config, &spec, &args.workload, &stop).await,
        None => match run::run(config, &spec, &args.workload, &stop, &crew).await {
            Ok(report) => (vec![report], Ok(())),
            Err(error) => (Vec::new(), Err(error)),
        },
    };
    let saved = SavedResults::new(runs);
    let published = match (&saved.runs[..], &outcome) {
        ([], Ok(())) => Ok(()),
        ([], Err(error)) => {
            crew.give_up(format!("{error:#}")).await;
            Ok(())
        }
        _ => match crew.reporter() {
            Some(leader) => {
                leader.map(|name| print_note(format_args!("bench-osd: {name} has the results")))
            }
            None => publish(&saved, sweep.is_some(), format, [save, page]),
        },
    };
    if let Some(daemon) = daemon.filter(|_| published.is_ok() && !saved.runs.is_empty()) {
        if args.dump_threads {
            write!(std::io::stdout(), "\n{}", daemon.thread_table().await?)?;
        }
        daemon.stop().await?;
    }
    check_runs(&saved.runs, &spec).and(published).and(outcome)
}

/// Adds the monitors' options. `--timeout` takes the place of a request's own deadline, whose errors would hide how
/// long an OSD has stalled.
async fn config_for_pool(config: &Config) -> anyhow::Result<Config> {
    Ok(fetch_config(config).await?.with("rados_osd_op_timeout", "0")?)
}

/// Refuses flags that contradict each other, or that would measure something else than the user expects.
fn check_flags(
    args: &Args,
    sweep: Option<&Sweep>,
    options: &Options,
    config: &Config,
) -> Result<(), Usage> {
    match sweep {
        Some(sweep) => sweep.workloads(&args.workload).try_for_each(|it| it.check())?,
        None => args.workload.check()?,
    }
    if args.target().is_some() {
        return Ok(());
    }
    let names_cluster = ["mon_host", "fsid"]
        .iter()
        .any(|option| config.get(option).is_some_and(|it| !it.is_empty()));
    let refusal = if args.workload.verify && args.store.as_deref() == Some("null") {
        "--verify needs a store that keeps what is written: use --store memory"
    } else if !args.hosts.is_empty() {
        "--hosts needs a target that all of them load: pass --pool or --addr"
    } else if names_cluster && !args.names_local_daemon() {
        "the options name a cluster, but no target: pass --pool NAME, or --store memory to measure a local daemon"
    } else {
        if options.file.is_some() {
            print_note(format_args!(
                "bench-osd: without --pool or --addr, this measures a local daemon"
            ));
        }
        return Ok(());
    };
    Err(Usage(refusal.into()))
}

/// Prints the results, and writes the saved file and the page.
fn publish(
    saved: &SavedResults,
    is_sweep: bool,
    format: Format,
    [save, page]: [Option<OutputFile>; 2],
) -> anyhow::Result<()> {
    let first = &saved.runs[0];
    first
        .fallback_reason
        .iter()
        .for_each(|why| print_note(format_args!("bench-osd: measured TCP, not RDMA: {why}")));
    // Every output is tried before an error is returned, so that one failure loses no other output.
    let printed = if is_sweep {
        format.print(saved, || sweep_table(&saved.runs))
    } else {
        format.print(first, || first)
    };
    let render = if is_sweep { sweep_page::render } else { run_page::render };
    let written = [
        save.map(|file| file.write(&saved.to_json()?)),
        page.map(|file| file.write(&render(saved))),
    ];
    written.into_iter().flatten().chain([printed]).collect()
}

/// Fails if a run has had errors, or has left objects behind.
fn check_runs(runs: &[Report], spec: &TargetSpec) -> anyhow::Result<()> {
    let sum = |count: fn(&Report) -> u64| runs.iter().map(count).fold(0, u64::saturating_add);
    let errors = runs.iter().find_map(|run| run.first_error.as_ref());
    let errors =
        errors.map(|first| format!("{} errors; the first: {first}", sum(|run| run.errors)));
    let leftovers =
        runs.iter().find_map(|run| run.details.leftovers.cleanup_error.as_ref()).map(|why| {
            let advice = spec.pool().map_or(String::new(), |pool| {
                format!(", which `bench-osd cleanup {}` removes", pool.flags())
            });
            format!(
                "up to {} objects are left{advice}: {why}",
                sum(|run| run.details.leftovers.objects_left)
            )
        });
    match &Vec::from_iter(errors.into_iter().chain(leftovers))[..] {
        [] => Ok(()),
        faults => bail!("{}", faults.join("; ")),
    }
}
