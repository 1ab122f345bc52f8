//! Counts requests under the names of the section `osd` of Ceph's perf counters.

use std::time::Duration;

use crate::process::perf::{Bucket, Reading, Value};

/// The last bucket begins at over four minutes.
type Histogram = [Bucket; 40];

/// The figures of the reads, or of the writes.
#[derive(Clone, Copy)]
struct Kind {
    bytes: u64,
    /// The time from the first byte to the reply.
    latency: Histogram,
    /// The part of that which the service has taken.
    process_latency: Histogram,
}

#[derive(Clone)]
pub(super) struct Counters {
    /// The reads come first.
    kinds: [Kind; 2],
    pub(super) in_progress: u64,
}

impl Default for Counters {
    fn default() -> Self {
        let empty = [Bucket::default(); _];
        Self {
            kinds: [Kind { bytes: 0, latency: empty, process_latency: empty }; 2],
            in_progress: 0,
        }
    }
}

impl Kind {
    fn merge(self, other: Self) -> Self {
        let merge = |a: Histogram, b: Histogram| std::array::from_fn(|n| a[n].merge(b[n]));
        Self {
            bytes: self.bytes.wrapping_add(other.bytes),
            latency: merge(self.latency, other.latency),
            process_latency: merge(self.process_latency, other.process_latency),
        }
    }
}

impl Counters {
    #[inline]
    pub(super) fn count(
        &mut self,
        is_write: bool,
        bytes: usize,
        latency: Duration,
        in_service: Duration,
    ) {
        let kind = &mut self.kinds[usize::from(is_write)];
        kind.bytes = kind.bytes.wrapping_add(bytes as u64);
        Bucket::record(&mut kind.latency, latency.as_nanos() as u64);
        Bucket::record(&mut kind.process_latency, in_service.as_nanos() as u64);
    }

    pub(super) fn merge(self, other: &Self) -> Self {
        let kinds = [0, 1].map(|n| self.kinds[n].merge(other.kinds[n]));
        Self { kinds, in_progress: self.in_progress + other.in_progress }
    }

    /// Returns the number of writes, and the nanoseconds that the service has taken for them.
    pub(super) fn write_time(&self) -> Bucket {
        Bucket::total(&self.kinds[1].process_latency)
    }

    pub(super) fn readings(&self) -> Vec<Reading> {
        let [reads, writes] = self.kinds;
        let all = reads.merge(writes);
        let count = |name, help, of: Kind| {
            Reading::new(name, help, Value::Total(Bucket::total(&of.latency).count))
        };
        let bytes = |name, help, of: Kind| Reading::new(name, help, Value::Total(of.bytes));
        let time = |name, help, of: Histogram| {
            Reading::new(name, help, Value::Histogram { is_time: true, buckets: of.into() })
        };
        vec![
            Reading::new(
                "op_wip",
                "Requests that have had no answer yet.",
                Value::Gauge(self.in_progress),
            ),
            count("op", "Requests that have been answered.", all),
            count("op_r", "Reads that have been answered.", reads),
            count("op_w", "Writes that have been answered.", writes),
            bytes("op_in_bytes", "The data of writes.", writes),
            bytes("op_w_in_bytes", "The data of writes.", writes),
            bytes("op_out_bytes", "The data of the replies to reads.", reads),
            bytes("op_r_out_bytes", "The data of the replies to reads.", reads),
            time("op_latency", "The time from a request's first byte to its answer.", all.latency),
            time("op_r_latency", "The time from a read's first byte to its answer.", reads.latency),
            time(
                "op_w_latency",
                "The time from a write's first byte to its answer.",
                writes.latency,
            ),
            time(
                "op_process_latency",
                "The time that the store has taken for a request.",
                all.process_latency,
            ),
            time(
                "op_r_process_latency",
                "The time that the store has taken for a read.",
                reads.process_latency,
            ),
            time(
                "op_w_process_latency",
                "The time that the store has taken for a write.",
                writes.process_latency,
            ),
        ]
    }
}
