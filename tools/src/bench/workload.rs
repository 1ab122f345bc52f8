//! The flags that describe the load of one run. The doc comments on fields are their `--help`.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::size_mix::{Share, SizeMix};
use crate::cli::{self, Usage, positive, seconds, seconds_or_zero};
use crate::table;

/// The largest object that a Ceph OSD accepts by default.
const MAX_OBJECT_SIZE: u64 = 128 << 20;

/// A run keeps about 100 bytes for each of its objects.
pub(super) const MAX_OBJECTS: u64 = 1 << 24;

/// `--verify` keeps 8 bytes for each block. This many blocks of 4 KiB are 256 GiB.
const MAX_VERIFIED_BLOCKS: u64 = 1 << 26;

#[derive(Clone, Debug, clap::Args)]
pub(super) struct Workload {
    /// The kind of operation, and whether its place is random, as for fio [default: write]
    #[arg(long, alias = "rw", global = true, value_enum)]
    op: Option<Pattern>,
    /// Mix reads and writes, with this share of reads [default: 50 in a mix]
    #[arg(long, alias = "rwmixread", global = true, value_name = "N", value_parser = parse_percent)]
    read_percent: Option<u8>,
    /// The size of each operation
    #[arg(short = 'b', long, alias = "bs", default_value = "4K", value_parser = parse_object_size)]
    pub(super) size: usize,
    /// A mix of sizes, each with its percentage of the operations, as in 4K/90:1M/10
    #[arg(long, value_name = "MIX", conflicts_with = "size")]
    pub(super) bssplit: Option<SizeMix>,
    /// How many operations are in flight: on each connection, or in a whole pool
    #[arg(short = 't', long, alias = "iodepth", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub(super) depth: u32,
    /// How many connections to open to each OSD
    #[arg(long, global = true, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub(super) connections: u32,
    /// How many objects to use for each size: on each connection, or in a whole pool [default: one for each
    /// operation in flight, or enough to reach every PG]
    #[arg(long, alias = "max-objects", global = true, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_OBJECTS))]
    pub(super) objects: Option<u64>,
    /// The size of each object, within which an operation has an offset [default: that of one operation]
    #[arg(short = 'O', long, global = true, value_name = "SIZE", value_parser = parse_object_size)]
    pub(super) object_size: Option<usize>,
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
    /// Whether the operations of --rate come at even intervals, or at random
    #[arg(
        long,
        alias = "rate_process",
        global = true,
        value_enum,
        default_value_t,
        requires = "rate"
    )]
    pub(super) rate_process: RateProcess,
    /// Read every write back, and compare every read. The reading back lowers the rate
    #[arg(long, global = true)]
    pub(super) verify: bool,
    /// Checksum each write anew, as for data that was never sent before. --verify implies it
    #[arg(long, global = true)]
    pub(super) fresh_data: bool,
    /// Give up after this long without any reply [default: 30, or in a cluster 60 that do not run while it is paused]
    #[arg(long, global = true, value_name = "S", value_parser = seconds)]
    pub(super) timeout: Option<Duration>,
    /// Print a line of figures this often, or never with 0. By default a run longer than 3 s prints
    /// one each second, if standard error is not a terminal
    #[arg(short, long, global = true, value_name = "S", value_parser = seconds_or_zero)]
    pub(super) interval: Option<Duration>,
}

/// The values of fio's `--rw`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Pattern {
    Write,
    Read,
    #[value(aliases = ["rw", "readwrite"])]
    Mixed,
    Randwrite,
    Randread,
    Randrw,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum RateProcess {
    #[default]
    Linear,
    Poisson,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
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

impl Workload {
    pub(super) fn operation(&self) -> Operation {
        match (self.op, self.read_percent) {
            (Some(Pattern::Write | Pattern::Randwrite), _) | (None, None) => Operation::Write,
            (Some(Pattern::Read | Pattern::Randread), _) => Operation::Read,
            (Some(Pattern::Mixed | Pattern::Randrw) | None, _) => Operation::Mixed,
        }
    }

    pub(super) fn read_percent(&self) -> u8 {
        match self.operation() {
            Operation::Write => 0,
            Operation::Read => 100,
            Operation::Mixed => self.read_percent.unwrap_or(50),
        }
    }

    pub(super) fn is_random(&self) -> bool {
        matches!(self.op, Some(Pattern::Randwrite | Pattern::Randread | Pattern::Randrw))
    }

    /// Returns whether each write has other bytes than the last, and so a checksum of its own.
    pub(super) fn has_fresh_data(&self) -> bool {
        self.fresh_data || self.verify
    }

    /// Returns the sizes of the operations. Each has objects of its own.
    pub(super) fn sizes(&self) -> Vec<Share> {
        self.bssplit
            .as_ref()
            .map_or_else(|| vec![Share { size: self.size, percent: 100.0 }], |mix| mix.0.clone())
    }

    /// Returns the length of the objects for operations of this size.
    pub(super) fn object_len(&self, size: usize) -> usize {
        self.object_size.unwrap_or(size)
    }

    /// Returns how many operations of this size fit into one object.
    pub(super) fn blocks_per_object(&self, size: usize) -> u64 {
        self.object_len(size).checked_div(size).unwrap_or(1) as u64
    }

    /// Returns the bytes that one object of each size takes in a store, if it is spread over this many shards.
    pub(super) fn bytes_per_object(&self, shards: u8) -> u64 {
        self.sizes()
            .iter()
            .map(|it| {
                self.object_len(it.size).max(1).next_multiple_of(4096 * usize::from(shards.max(1)))
                    as u64
            })
            .sum()
    }

    /// Refuses flags that contradict each other.
    pub(super) fn check(&self) -> Result<(), Usage> {
        if self.read_percent.is_some_and(|percent| percent != self.read_percent()) {
            return Err(Usage(
                "--read-percent needs a mix: use --rw rw or randrw, or leave --rw out".into(),
            ));
        }
        for Share { size, .. } in self.sizes() {
            if self.object_len(size) < size {
                let size = table::size(size);
                return Err(Usage(format!(
                    "an operation of {size} does not fit an object: raise --object-size"
                )));
            }
            let blocks = self.objects.unwrap_or(self.depth.into()) * self.blocks_per_object(size);
            if self.verify && blocks < self.depth.into() {
                return Err(Usage("--verify needs a block for each operation in flight: raise --objects, or lower --depth".into()));
            }
        }
        Ok(())
    }

    /// Refuses a run with this many objects of each size in all, if it would take too much memory.
    pub(super) fn check_object_count(&self, count: u64) -> Result<(), Usage> {
        let blocks = self
            .sizes()
            .iter()
            .map(|it| count.saturating_mul(self.blocks_per_object(it.size)))
            .fold(0, u64::saturating_add);
        if count.saturating_mul(self.sizes().len() as u64) > MAX_OBJECTS {
            Err(Usage(format!(
                "a run has at most {MAX_OBJECTS} objects: lower --objects, --depth or --connections"
            )))
        } else if self.verify && blocks > MAX_VERIFIED_BLOCKS {
            Err(Usage(format!(
                "--verify tracks at most {MAX_VERIFIED_BLOCKS} blocks: lower --objects or --object-size"
            )))
        } else {
            Ok(())
        }
    }
}

fn parse_percent(text: &str) -> Result<u8, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|it| *it <= 100)
        .ok_or("expected a whole number from 0 to 100")
}

pub(super) fn parse_object_size(text: &str) -> Result<usize, &'static str> {
    let size = cli::size(text)?;
    if size <= MAX_OBJECT_SIZE { Ok(size as usize) } else { Err("an object has at most 128 MiB") }
}
