//! `bench-osd compare`, which shows the change between two saved results.

use std::path::PathBuf;

use anyhow::ensure;
use clap::ValueEnum;
use serde_json::{Map, Value, json};

use super::report::Report;
use super::saved::SavedResults;
use crate::output::{Format, print_note};
use crate::table::Table;

#[derive(clap::Args)]
pub(in crate::bench) struct Compare {
    /// The earlier file
    before: PathBuf,
    /// The later file
    after: PathBuf,
    /// Exit with 1 if a figure is worse by more than this, or if a later run is missing or has errors
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    threshold: Option<f64>,
    /// The figures that --threshold applies to
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "ops_per_sec",
        requires = "threshold"
    )]
    figures: Vec<Figure>,
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|it| (0.0..f64::INFINITY).contains(it)).ok_or("expected a percentage, such as 5")
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Figure {
    OpsPerSec,
    P50Us,
    P99Us,
    CpuUsPerOp,
    #[value(skip)]
    Errors,
}

impl Figure {
    /// Returns the figure's JSON key, its heading, and its value in `run`.
    fn of(self, run: &Report) -> (&'static str, &'static str, f64) {
        match self {
            Self::OpsPerSec => ("ops_per_sec", "ops/s", run.ops_per_sec),
            Self::P50Us => ("p50_us", "p50 µs", run.latency_us.p50),
            Self::P99Us => ("p99_us", "p99 µs", run.latency_us.p99),
            Self::CpuUsPerOp => ("cpu_us_per_op", "CPU µs/op", run.cpu_us_per_op),
            Self::Errors => ("errors", "errors", run.errors as f64),
        }
    }
}

fn name(run: &Report) -> String {
    format!("{}, {}", run.workload(), run.transport)
}

/// Pairs runs by workload and transport.
fn pair<'a>(before: &'a [Report], after: &'a [Report]) -> Vec<(&'a Report, &'a Report)> {
    match (before, after) {
        // Two single runs are meant to be compared, however they differ.
        ([before], [after]) => vec![(before, after)],
        _ => before
            .iter()
            .filter_map(|old| Some((old, after.iter().find(|new| name(new) == name(old))?)))
            .collect(),
    }
}

impl Compare {
    /// Prints the comparison.
    ///
    /// # Errors
    ///
    /// Fails if a file cannot be read, if the two have no workload in common, or if the later one is
    /// past the threshold.
    pub(in crate::bench) fn run(&self, format: Format) -> anyhow::Result<()> {
        let (before, after) =
            (SavedResults::read(&self.before)?.runs, SavedResults::read(&self.after)?.runs);
        let pairs = pair(&before, &after);
        ensure!(
            !pairs.is_empty(),
            "the two files have no workload in common: run both with the same flags"
        );
        let is_alone = |run: &&Report| {
            !pairs.iter().any(|(old, new)| std::ptr::eq(*old, *run) || std::ptr::eq(*new, *run))
        };
        for run in before.iter().chain(&after).filter(is_alone) {
            print_note(format_args!("bench-osd: only one file has {}", name(run)));
        }
        let missing = before.iter().filter(is_alone).filter(|_| self.threshold.is_some());
        let mut regressions: Vec<_> =
            missing.map(|run| format!("{}: the later run is missing", name(run))).collect();

        let (mut table, mut rows) =
            (Table::new(["workload", "figure", "before", "after", "change"]), Vec::new());
        for (old, new) in pairs {
            let title = if name(old) == name(new) {
                name(old)
            } else {
                format!("{} → {}", name(old), name(new))
            };
            if self.threshold.is_some() && name(old) != name(new) {
                regressions
                    .push(format!("{title}: the two runs differ in their flags or transport"));
            }
            let mut row = Map::from_iter([("workload".into(), json!(title))]);
            let errors = (old.errors > 0 || new.errors > 0).then_some(&Figure::Errors);
            for (index, figure) in Figure::value_variants().iter().chain(errors).enumerate() {
                let ((key, heading, before), (_, _, after)) = (figure.of(old), figure.of(new));
                let change = (before > 0.0).then(|| (after / before - 1.0) * 100.0);
                row.insert(
                    key.into(),
                    json!({ "before": before, "after": after, "change_percent": change }),
                );
                let shown = change.map_or("-".into(), |it| format!("{it:+.1}%"));
                let is_worse = self.is_past_threshold(*figure, change, after);
                regressions
                    .extend(is_worse.then(|| {
                        format!("{title}: {heading} went from {before:.1} to {after:.1}")
                    }));
                let (before, after) = (format!("{before:.1}"), format!("{after:.1}"));
                let cells =
                    [if index == 0 { &title } else { "" }, heading, &before, &after, &shown];
                table.add(cells.into_iter().chain(is_worse.then_some("worse")));
            }
            rows.push(Value::from(row));
        }
        format.print(&json!({ "comparisons": rows, "regressions": regressions }), || table)?;
        ensure!(regressions.is_empty(), "past the threshold: {}", regressions.join("; "));
        Ok(())
    }

    fn is_past_threshold(&self, figure: Figure, change_percent: Option<f64>, after: f64) -> bool {
        let (Some(threshold), change) = (self.threshold, change_percent.unwrap_or(0.0)) else {
            return false;
        };
        match figure {
            Figure::Errors => after > 0.0,
            _ if !self.figures.contains(&figure) => false,
            Figure::OpsPerSec => -change > threshold,
            _ => change > threshold,
        }
    }
}
