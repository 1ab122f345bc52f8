//! Keeps the slowest of the requests that have finished lately, and the latest of those that were very slow.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::record::Record;
use crate::process::config::Config;

/// The values of the `osd_op_history_*` options.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    size: usize,
    duration: Duration,
    slow_op_size: usize,
    slow_op_threshold: Duration,
}

impl Limits {
    pub(super) fn of(config: &Config) -> Self {
        let options = &config.options;
        Self {
            size: options.osd_op_history_size.0 as usize,
            duration: options.osd_op_history_duration.0,
            slow_op_size: options.osd_op_history_slow_op_size.0 as usize,
            slow_op_threshold: options.osd_op_history_slow_op_threshold.0,
        }
    }
}

#[derive(Clone)]
pub(super) struct History {
    limits: Limits,
    /// The slowest comes first.
    pub(super) slowest: Vec<Record>,
    /// The oldest comes first.
    pub(super) slow_ops: VecDeque<Record>,
    /// A request that is quicker than this belongs in neither list, which nearly all are.
    bar: Duration,
}

impl History {
    pub(super) fn new(limits: Limits) -> Self {
        Self { limits, slowest: Vec::new(), slow_ops: VecDeque::new(), bar: Duration::ZERO }
    }

    #[inline]
    pub(super) fn wants(&self, duration: Duration) -> bool {
        duration >= self.bar
    }

    #[cold]
    pub(super) fn add(&mut self, record: Record, now: Instant) {
        let duration = record.duration(now);
        if duration >= self.limits.slow_op_threshold {
            self.slow_ops.push_back(record.clone());
        }
        let place = self.slowest.partition_point(|it| it.duration(now) > duration);
        self.slowest.insert(place, record);
        self.cut_to_size(now);
    }

    /// Adds another thread's history. Call [`update`](Self::update) afterwards.
    pub(super) fn extend(&mut self, other: &Self, now: Instant) {
        self.slowest.extend_from_slice(&other.slowest);
        self.slowest.sort_by_key(|it| Reverse(it.duration(now)));
        self.slow_ops.extend(other.slow_ops.iter().cloned());
        self.slow_ops.make_contiguous().sort_by_key(|it| it.done);
    }

    /// Takes the options' present values, and drops what has expired.
    pub(super) fn update(&mut self, limits: Limits, now: Instant) {
        self.limits = limits;
        self.slowest.retain(|it| it.done.is_some_and(|done| done + limits.duration > now));
        self.cut_to_size(now);
    }

    fn cut_to_size(&mut self, now: Instant) {
        let Limits { size, slow_op_size, slow_op_threshold, .. } = self.limits;
        self.slowest.truncate(size);
        self.slow_ops.drain(..self.slow_ops.len().saturating_sub(slow_op_size));
        self.bar = match self.slowest.last() {
            _ if self.slowest.len() < size => Duration::ZERO,
            Some(quickest) => quickest.duration(now).min(slow_op_threshold),
            None => slow_op_threshold,
        };
    }
}
