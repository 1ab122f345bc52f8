//! `bench-osd compare`, which shows the change between two saved results.

use std::io::Write;
use std::path::Path;

use anyhow::ensure;
use serde_json::{Map, Value, json};

use super::report::Report;
use super::run::print_note;
use super::saved::SavedResults;
use crate::table::{Table, printable};

/// A metric's JSON key, its heading, and the function that reads it from a report.
type Metric = (&'static str, &'static str, fn(&Report) -> f64);

const METRICS: [Metric; 4] = [
    ("ops_per_sec", "ops/s", |run| run.ops_per_sec),
    ("p50_us", "p50 µs", |run| run.latency_us.p50),
    ("p99_us", "p99 µs", |run| run.latency_us.p99),
    ("cpu_us_per_op", "CPU µs/op", |run| run.cpu_us_per_op),
];

/// Prints the comparison. Runs are paired by workload and transport.
///
/// # Errors
///
/// Fails if a file cannot be read, or if the two have no workload in common.
pub(super) fn run(before: &Path, after: &Path, json: bool) -> anyhow::Result<()> {
    let (before, after) = (SavedResults::read(before)?.runs, SavedResults::read(after)?.runs);
    let name = |run: &Report| format!("{}, {}", run.workload(), run.transport);
    let pairs: Vec<_> = match (&before[..], &after[..]) {
        // Two single runs are meant to be compared, however they differ.
        ([before], [after]) => vec![(before, after)],
        _ => before
            .iter()
            .filter_map(|old| Some((old, after.iter().find(|new| name(new) == name(old))?)))
            .collect(),
    };
    ensure!(
        !pairs.is_empty(),
        "the two files have no workload in common: run both with the same flags"
    );
    let is_paired = |run: &Report| {
        pairs.iter().any(|(old, new)| std::ptr::eq(*old, run) || std::ptr::eq(*new, run))
    };
    for run in before.iter().chain(&after).filter(|run| !is_paired(run)) {
        print_note(format_args!("bench-osd: only one file has {}", printable(&name(run))));
    }

    let (mut table, mut rows) =
        (Table::new(["workload", "figure", "before", "after", "change"]), Vec::new());
    for (old, new) in pairs {
        let mut title = if name(old) == name(new) {
            name(old)
        } else {
            format!("{} → {}", name(old), name(new))
        };
        let mut row = Map::from_iter([("workload".into(), json!(title))]);
        let errors: Metric = ("errors", "errors", |run| run.errors as f64);
        for (key, heading, read) in
            METRICS.into_iter().chain((old.errors > 0 || new.errors > 0).then_some(errors))
        {
            let (before, after) = (read(old), read(new));
            let change = (before > 0.0).then(|| (after / before - 1.0) * 100.0);
            row.insert(
                key.into(),
                json!({ "before": before, "after": after, "change_percent": change }),
            );
            let change = change.map_or("-".into(), |it| format!("{it:+.1}%"));
            table.add([
                std::mem::take(&mut title),
                heading.into(),
                format!("{before:.1}"),
                format!("{after:.1}"),
                change,
            ]);
        }
        rows.push(Value::from(row));
    }
    let text =
        if json { format!("{}\n", json!({ "comparisons": rows })) } else { table.to_string() };
    Ok(write!(std::io::stdout(), "{text}")?)
}
