//! The flags that describe the load of one run. The doc comments on fields are their `--help`.

use std::time::Duration;

use clap::ValueEnum;

use crate::cli::{self, positive, seconds, seconds_or_zero};

/// The largest object that a Ceph OSD accepts by default.
const MAX_OBJECT_SIZE: u64 = 128 << 20;

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Workload {
    /// The kind of operation
    #[arg(long, alias = "rw", global = true, value_enum, default_value_t = Operation::Write)]
    pub(super) op: Operation,
    /// The size of each operation
    #[arg(short = 'b', long, alias = "bs", default_value = "4K", value_parser = parse_object_size)]
    pub(super) size: usize,
    /// How many operations are in flight on each connection
    #[arg(short = 't', long, alias = "iodepth", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub(super) depth: u32,
    /// How many connections to open to each target
    #[arg(long, global = true, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub(super) connections: u32,
    /// Stop after this many operations
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) ops: Option<u64>,
    /// Stop after this long
    #[arg(long, alias = "runtime", global = true, value_name = "S", default_value = "3", value_parser = seconds, conflicts_with = "ops")]
    pub(super) seconds: Duration,
    /// First run for this long without measuring
    #[arg(long, global = true, value_name = "S", default_value = "0", value_parser = seconds_or_zero)]
    pub(super) warmup: Duration,
    /// Start this many operations a second. Latency then counts from when each was due
    #[arg(long, global = true, value_name = "R", value_parser = positive)]
    pub(super) rate: Option<f64>,
    /// Read every write back, and compare every read. The reading back lowers the rate
    #[arg(long, global = true)]
    pub(super) verify: bool,
    /// Checksum each write anew, as for data that was never sent before. --verify implies it
    #[arg(long, global = true)]
    pub(super) fresh_data: bool,
    /// Give up on a connection that gets no reply for this long
    #[arg(long, global = true, value_name = "S", default_value = "30", value_parser = seconds)]
    pub(super) timeout: Duration,
    /// Print a line of figures this often, or never with 0. By default a run longer than 3 s prints
    /// one each second, if standard error is not a terminal
    #[arg(short, long, global = true, value_name = "S", value_parser = seconds_or_zero)]
    pub(super) interval: Option<Duration>,
}

impl Workload {
    /// Returns whether each write has other bytes than the last, and so a checksum of its own.
    pub(super) fn has_fresh_data(&self) -> bool {
        self.fresh_data || self.verify
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Operation {
    Write,
    Read,
    Mixed,
}

impl Operation {
    pub(super) fn plural(self) -> &'static str {
        match self {
            Self::Write => "writes",
            Self::Read => "reads",
            Self::Mixed => "reads and writes",
        }
    }
}

pub(super) fn parse_object_size(text: &str) -> Result<usize, &'static str> {
    let size = cli::size(text)?;
    if size <= MAX_OBJECT_SIZE { Ok(size as usize) } else { Err("an object has at most 128 MiB") }
}
