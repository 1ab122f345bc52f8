//! The command line of `bench-osd`. The doc comments here are its `--help`.

use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Parser, Subcommand};
use osd_net::EntityAddr;

use super::mesh::Mesh;
use super::pool::PoolSpec;
use super::results::Compare;
use super::sweep::Sweep;
use super::target::TargetSpec;
use super::workload::Workload;
use crate::cli::{self, Usage};
use crate::output::FormatFlags;

/// Measures a pool or an OSD with real object operations. With no --pool or --addr it starts a local osd-netd and
/// measures that. It works on objects of its own, and removes them afterwards.
#[derive(Parser)]
#[command(name = "bench-osd", version)]
pub(super) struct Args {
    #[command(subcommand)]
    pub(super) command: Option<Command>,
    /// The address of an osd-netd or a ceph_perf_msgr_server. Several are measured at once
    #[arg(long, global = true, value_delimiter = ',')]
    addr: Vec<EntityAddr>,
    /// Load only this OSD of the pool, or several
    #[arg(long, global = true, value_name = "ID", value_delimiter = ',', requires = "pool")]
    osd: Vec<u32>,
    /// A pool of the Ceph cluster that -c names. Without --osd, all of it is loaded
    #[arg(short, long, global = true, value_name = "NAME")]
    #[arg(conflicts_with_all = ["addr", "store", "store_path", "store_delay", "dispatch"])]
    pool: Option<String>,
    /// Keep the objects in this namespace of the pool
    #[arg(short = 'N', long, global = true, value_name = "NAME", requires = "pool")]
    namespace: Option<String>,
    #[command(flatten)]
    pub(super) workload: Workload,
    #[command(flatten)]
    pub(super) format: FormatFlags,
    /// Save the results, for `compare`
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) save: Option<PathBuf>,
    /// Write the results as one HTML page, with plots
    #[arg(long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,
    /// Run this job on several hosts together, each given as NAME or IP with an optional :PORT. Start the same
    /// command on each, and the first prints the results
    #[arg(long, value_name = "A,B,C", num_args = 1..)]
    pub(super) hosts: Vec<String>,
    /// Begin without the missing hosts once none has come for this long
    #[arg(long, value_name = "S", default_value = "30", value_parser = cli::seconds, requires = "hosts")]
    pub(super) wait: Duration,
    /// The local daemon's store
    #[arg(long, global = true, value_parser = ["memory", "null", "scratch"], conflicts_with = "addr")]
    pub(super) store: Option<String>,
    /// The new file of the local daemon's scratch store
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        conflicts_with = "addr",
        required_if_eq("store", "scratch")
    )]
    pub(super) store_path: Option<PathBuf>,
    /// How long each request waits in the local daemon's store, as in 2ms
    #[arg(long, global = true, value_name = "TIME", conflicts_with = "addr", value_parser = cli::delay)]
    pub(super) store_delay: Option<Duration>,
    /// Where the local daemon serves operations
    #[arg(long, global = true, value_parser = ["inline", "queued"], conflicts_with = "addr")]
    pub(super) dispatch: Option<String>,
    /// Afterwards, show the local daemon's threads
    #[arg(long, conflicts_with_all = ["addr", "pool", "json", "format"])]
    pub(super) dump_threads: bool,
}

impl Args {
    pub(super) fn pool(&self) -> Option<PoolSpec> {
        Some(PoolSpec {
            name: self.pool.clone()?,
            namespace: self.namespace.clone().unwrap_or_default(),
        })
    }

    /// Returns what the flags name as the target, unless that is to be a local daemon.
    pub(super) fn target(&self) -> Option<TargetSpec> {
        match self.pool() {
            Some(pool) if self.osd.is_empty() => Some(TargetSpec::Pool(pool)),
            Some(pool) => Some(TargetSpec::Osds(pool, self.osd.clone())),
            None => (!self.addr.is_empty()).then(|| TargetSpec::Addrs(self.addr.clone())),
        }
    }

    /// Returns whether a flag shows that the user means a local daemon.
    pub(super) fn names_local_daemon(&self) -> bool {
        self.store.is_some()
            || self.store_delay.is_some()
            || self.dispatch.is_some()
            || self.dump_threads
    }
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run a grid of sizes and depths, over TCP and over RDMA where that works
    Sweep(Sweep),
    /// Remove the objects that killed runs have left in a pool. Runs that are alive keep theirs
    Cleanup,
    /// Compare two saved results
    Compare(Compare),
    /// Measure every path between some hosts, and name the bad ones. Run the same command on each
    #[command(after_help = MESH_NOTES)]
    Mesh(Mesh),
}

const MESH_NOTES: &str = "Give every host the same --keyring, or else pass --auth-service-required none.\nIf several entries are this host's, --public-addr selects one. `bench-osd --help` lists all of Ceph's options.";

/// Returns whether a flag of the program itself means something to one of its commands.
fn applies(command: &str, flag: &str) -> bool {
    let is_format = ["json", "format"].contains(&flag);
    match command {
        "compare" => is_format,
        "mesh" => {
            is_format || ["conf", "seconds", cli::CLIENT_ID].contains(&flag) || cli::is_option(flag)
        }
        "cleanup" => {
            is_format
                || ["conf", "pool", "namespace", "timeout", cli::CLIENT_ID].contains(&flag)
                || cli::is_option(flag)
        }
        _ => !["bssplit", "report", "hosts", "wait"].contains(&flag),
    }
}

/// Returns whether an option is one that users set for a mesh. It accepts the others too.
fn is_usual_for_mesh(option: &str) -> bool {
    let prefixes = [
        "ms_type",
        "name",
        "keyring",
        "auth_service",
        "ms_client_mode",
        "ms_async_rdma_device",
        "ms_async_rdma_gid",
        "ms_async_rdma_rails",
        "ms_async_rdma_sl",
        "ms_async_rdma_dscp",
        "debug_ms",
    ];
    prefixes.iter().any(|prefix| option.starts_with(prefix))
}

impl cli::Program for Args {
    fn adjust(program: clap::Command) -> clap::Command {
        cli::hide_inherited_flags(program, |command, flag| {
            applies(command, flag)
                && (command != "mesh" || !cli::is_option(flag) || is_usual_for_mesh(flag))
        })
    }

    /// Refuses a flag that the command would ignore.
    fn check(matches: &ArgMatches) -> Result<(), Usage> {
        let Some(command) = matches.subcommand_name() else { return Ok(()) };
        let is_ignored = |flag: &&Arg| {
            let id = flag.get_id().as_str();
            matches.value_source(id) == Some(ValueSource::CommandLine) && !applies(command, id)
        };
        match cli::command::<Self>().get_arguments().find(is_ignored).and_then(Arg::get_long) {
            Some(flag) => {
                Err(Usage(format!("{command} has no --{flag}; see `bench-osd {command} --help`")))
            }
            None => Ok(()),
        }
    }
}
