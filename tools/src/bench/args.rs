//! The command line of `bench-osd`. The doc comments here are its `--help`.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use osd_net::EntityAddr;

use super::sweep::Sweep;
use super::workload::Workload;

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
    #[arg(conflicts_with_all = ["addr", "store", "dispatch"])]
    pub(super) osd: Vec<u32>,
    /// The pool to use with --osd
    #[arg(long, global = true, value_name = "NAME", requires = "osd")]
    pub(super) pool: Option<String>,
    #[command(flatten)]
    pub(super) workload: Workload,
    /// Print one JSON object
    #[arg(long, global = true)]
    pub(super) json: bool,
    /// Save the results, for `compare`
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) save: Option<PathBuf>,
    /// The local daemon's store
    #[arg(long, global = true, value_parser = ["memory", "null"], conflicts_with = "addr")]
    pub(super) store: Option<String>,
    /// Where the local daemon serves operations
    #[arg(long, global = true, value_parser = ["inline", "queued"], conflicts_with = "addr")]
    pub(super) dispatch: Option<String>,
    /// Afterwards, show the local daemon's threads
    #[arg(long, conflicts_with_all = ["addr", "osd", "json"])]
    pub(super) dump_threads: bool,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run a grid of sizes and depths, over TCP and over RDMA where that works
    Sweep(Sweep),
    /// Compare two saved results
    Compare {
        /// The earlier file
        before: PathBuf,
        /// The later file
        after: PathBuf,
    },
}
