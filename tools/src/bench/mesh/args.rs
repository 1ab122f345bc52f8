//! The flags of `bench-osd mesh`. The doc comments on fields are their `--help`.

use std::path::PathBuf;
use std::time::Duration;

use crate::cli::seconds;

#[derive(clap::Args)]
pub(in crate::bench) struct Mesh {
    /// Every host, as NAME or IP with an optional :PORT, in the same order on each. The first one
    /// prints the results. The default port is 7300
    #[arg(long, required = true, value_name = "A,B,C", num_args = 1..)]
    pub(super) hosts: Vec<String>,
    /// The length of one measurement. Eight hosts take about 15 times this long, for each transport
    #[arg(long, alias = "runtime", global = true, value_name = "S", default_value = "1", value_parser = seconds)]
    pub(super) seconds: Duration,
    /// Write the results as one HTML page, with a heat map
    #[arg(long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,
    /// Begin without the missing hosts once none has come for this long
    #[arg(long, value_name = "S", default_value = "30", value_parser = seconds)]
    pub(super) wait: Duration,
    /// Measure only TCP, even between hosts that have RDMA
    #[arg(long)]
    pub(super) tcp_only: bool,
}
