//! Shows progress on standard error: as a bar on a terminal, and as lines in a log.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use super::stats::{Stats, Tally};
use super::workload::Workload;
use crate::output::print_note;
use crate::table::printable;

/// A run that is longer than this is logged without being asked.
const SHORT_RUN: Duration = Duration::from_secs(3);

/// The time between two lines about the steps of a long job.
const STEP_LINE_INTERVAL: Duration = Duration::from_secs(5);

/// The bar is drawn only if standard error is a terminal.
fn bar(length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {elapsed}  {wide_msg}");
    let bar = ProgressBar::new(length).with_style(style.expect("a valid template"));
    bar.with_finish(indicatif::ProgressFinish::AndClear)
}

/// The progress of a job that has steps to count.
pub(super) struct StepProgress {
    bar: ProgressBar,
    last_line: Instant,
}

impl StepProgress {
    pub(super) fn new() -> Self {
        Self { bar: bar(1), last_line: Instant::now() }
    }

    pub(super) fn show(&mut self, done: usize, total: usize, what: &str) {
        let text = printable(&format!("{done} of {total} {what}"));
        if self.bar.is_hidden() && self.last_line.elapsed() >= STEP_LINE_INTERVAL {
            self.last_line = Instant::now();
            print_note(format_args!("bench-osd: {text}"));
        }
        self.bar.set_length(total as u64);
        self.bar.set_position(done as u64);
        self.bar.set_message(text);
    }

    pub(super) fn clear(&self) {
        self.bar.finish_and_clear();
    }
}

/// The progress of one phase of a workload.
pub(super) struct LoadProgress {
    bar: ProgressBar,
    counts_ops: bool,
    start: Instant,
    /// The time between two lines of figures, if there are any.
    interval: Option<Duration>,
    lines: u32,
    last_line: Instant,
}

impl LoadProgress {
    /// Begins the bar. If there are to be lines of figures, it has `stats` keep the recent operations apart.
    pub(super) fn new(workload: &Workload, start: Instant, stats: &mut Stats) -> Self {
        let bar = bar(workload.ops.unwrap_or(workload.seconds.as_millis() as u64));
        let by_default =
            (bar.is_hidden() && workload.seconds > SHORT_RUN).then_some(Duration::from_secs(1));
        let interval = workload.interval.or(by_default).filter(|it| !it.is_zero());
        stats.recent = interval.map(|_| Tally::default());
        Self {
            bar,
            counts_ops: workload.ops.is_some(),
            start,
            interval,
            lines: 0,
            last_line: start,
        }
    }

    /// Updates the bar, and prints a line if one is due.
    pub(super) fn show(&mut self, what: &str, stats: &Mutex<Stats>) {
        let elapsed = self.start.elapsed();
        let due = self.interval.map_or(0, |interval| elapsed.div_duration_f64(interval) as u32);
        let is_line_due = std::mem::replace(&mut self.lines, due) < due;
        // The workers need the lock, so it is free again before anything is printed.
        let (ops, errors, recent) = {
            let Stats { targets, recent, .. } = &mut *stats.lock();
            let ops = targets.iter().map(|it| it.tallies.read.ops + it.tallies.write.ops).sum();
            let recent = recent.as_mut().filter(|_| is_line_due).map(std::mem::take);
            (ops, targets.iter().map(|it| it.errors()).sum(), recent)
        };
        self.bar.set_position(if self.counts_ops { ops } else { elapsed.as_millis() as u64 });
        self.bar.set_message(format!("{ops} {what}"));
        if let Some(recent) = recent {
            let line = self.line(&recent, errors);
            self.bar.suspend(|| print_note(format_args!("{line}")));
        }
    }

    /// Describes the time since the previous line.
    fn line(&mut self, recent: &Tally, errors: u64) -> String {
        let now = Instant::now();
        let seconds = (now - std::mem::replace(&mut self.last_line, now)).as_secs_f64();
        let (rate, mib) =
            (recent.ops as f64 / seconds, recent.bytes as f64 / seconds / f64::from(1 << 20));
        let latencies =
            recent.micros_at([0.5, 0.99, 1.0]).map(|it| it.map(|micros| format!("{micros:.0}")));
        let [p50, p99, max] = latencies.unwrap_or(["-"; 3].map(String::from));
        format!(
            "{:6.1} s {rate:8.0} ops/s {mib:8.1} MiB/s  p50 {p50:>5} µs  p99 {p99:>5} µs  max {max:>6} µs  {errors} errors",
            (now - self.start).as_secs_f64()
        )
    }
}
