//! The command line of `bench-osd`. The doc comments here are its `--help`.

use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Parser, Subcommand};
use osd_net::EntityAddr;

use super::compare::Compare;
use super::mesh::Mesh;
use super::sweep::Sweep;
use super::workload::Workload;
use crate::cli::{self, Usage};
use crate::output::FormatFlags;

/// Measures an OSD with real object operations. With no --addr or --osd it starts a local osd-netd and
/// measures that. It works on objects of its own, and removes them afterwards.
#[derive(Parser)]
#[command(name = "bench-osd", version)]
pub(super) struct Args {
    #[command(subcommand)]
    pub(super) command: Option<Command>,
    /// The address of an osd-netd or a ceph_perf_msgr_server. Several are measured at once
    #[arg(long, global = true, value_delimiter = ',')]
    pub(super) addr: Vec<EntityAddr>,
    /// An OSD of the Ceph cluster that -c names, or several
    #[arg(long, global = true, value_name = "ID", value_delimiter = ',', requires = "pool")]
    #[arg(conflicts_with_all = ["addr", "store", "store_path", "store_delay", "dispatch"])]
    pub(super) osd: Vec<u32>,
    /// The pool to use with --osd
    #[arg(short, long, global = true, value_name = "NAME", requires = "osd")]
    pub(super) pool: Option<String>,
    #[command(flatten)]
    pub(super) workload: Workload,
    #[command(flatten)]
    pub(super) format: FormatFlags,
    /// Save the results, for `compare`
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) save: Option<PathBuf>,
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
    #[arg(long, conflicts_with_all = ["addr", "osd", "json", "format"])]
    pub(super) dump_threads: bool,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run a grid of sizes and depths, over TCP and over RDMA where that works
    Sweep(Sweep),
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
        _ => true,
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
