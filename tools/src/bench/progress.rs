//! Shows progress on standard error: as a bar on a terminal, and as lines in a log.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};

use super::stats::Stats;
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

/// The progress of one measured phase of a workload.
pub(super) struct LoadProgress {
    bar: ProgressBar,
    workload: Workload,
    start: Instant,
    /// The time between two lines of figures, if there are any.
    interval: Option<Duration>,
    lines: u32,
    /// The time of the latest line, and the latencies until then.
    previous: (Instant, Histogram<u64>),
}

impl LoadProgress {
    pub(super) fn new(workload: &Workload, start: Instant) -> Self {
        let bar = bar(workload.ops.unwrap_or(workload.seconds.as_millis() as u64));
        let by_default =
            (bar.is_hidden() && workload.seconds > SHORT_RUN).then_some(Duration::from_secs(1));
        let interval = workload.interval.or(by_default).filter(|it| !it.is_zero());
        Self {
            bar,
            workload: *workload,
            start,
            interval,
            lines: 0,
            previous: (start, Stats::new().latencies),
        }
    }

    /// Updates the bar, and prints a line if one is due. `stats` gives the totals of the phase.
    pub(super) fn show(&mut self, ops: u64, what: &str, stats: impl FnOnce() -> Stats) {
        let elapsed = self.start.elapsed();
        self.bar.set_position(if self.workload.ops.is_some() {
            ops
        } else {
            elapsed.as_millis() as u64
        });
        self.bar.set_message(format!("{ops} {what}"));
        let due = self.interval.map_or(0, |interval| elapsed.div_duration_f64(interval) as u32);
        if std::mem::replace(&mut self.lines, due) < due {
            let line = self.line(stats());
            self.bar.suspend(|| print_note(format_args!("{line}")));
        }
    }

    /// Describes the time since the previous line.
    fn line(&mut self, Stats { mut latencies, errors, .. }: Stats) -> String {
        let now = Instant::now();
        let (since, earlier) = std::mem::replace(&mut self.previous, (now, latencies.clone()));
        let _ = latencies.subtract(earlier);
        let rate = latencies.len() as f64 / (now - since).as_secs_f64();
        let mib = rate * self.workload.size as f64 / f64::from(1 << 20);
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|it| match latencies.is_empty() {
            true => "-".into(),
            false => (latencies.value_at_quantile(it) / 1000).to_string(),
        });
        format!(
            "{:6.1} s {rate:8.0} ops/s {mib:8.1} MiB/s  p50 {p50:>5} µs  p99 {p99:>5} µs  max {max:>6} µs  {errors} errors",
            (now - self.start).as_secs_f64()
        )
    }
}
