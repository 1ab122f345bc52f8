//! The flags of `bench-osd mesh`. The doc comments on fields are their `--help`.

use std::path::PathBuf;
use std::time::Duration;

use crate::cli::{positive, seconds};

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
    /// The bits per second that one connection should reach, as in 10G or 500M. A path with under half of it is
    /// slow. The default is the speed of this host's card, up to 8G
    #[arg(long, value_name = "SPEED", value_parser = bits_per_second)]
    pub(super) link_speed: Option<f64>,
}

/// Parses a speed as `ethtool` and `tc` show it. It must have a prefix, since some tools count in Mbit/s and some do not.
fn bits_per_second(text: &str) -> Result<f64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let factor = match unit.split_at_checked(1) {
        Some(("G" | "g", "" | "b" | "bit" | "b/s" | "bit/s" | "bps" | "bE")) => 1e9,
        Some(("M" | "m", "" | "b" | "bit" | "b/s" | "bit/s" | "bps")) => 1e6,
        _ => return Err("expected bits per second, such as 10G, 25Gbit or 1000Mb/s"),
    };
    Ok(positive(number.trim())? * factor)
}
