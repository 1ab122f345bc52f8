//! Puts reports into words and tables. The HTML pages use the same cells.

use std::fmt;

use super::details::{Kinds, Latencies, Part, Row};
use super::report::{Report, Variant};
use crate::bench::pool::{Findings, Suspect};
use crate::bench::size_mix::Share;
use crate::table::{self, Table, printable};

/// A table's headings, and then its rows.
pub(super) type Cells = Vec<Vec<String>>;

impl Report {
    /// Describes the workload in words. `compare` pairs runs by this text and their transport.
    pub(in crate::bench) fn workload(&self) -> String {
        let Variant {
            whole_pool,
            random,
            read_percent,
            bssplit,
            objects,
            object_size,
            rate_process,
            ..
        } = &self.variant;
        let share =
            |Share { size, percent }: &Share| format!("{} ({percent:.0}%)", table::size(*size));
        let size = bssplit.as_ref().map_or(table::size(self.size), |mix| {
            Vec::from_iter(mix.iter().map(share)).join(" and ")
        });
        let mut text =
            format!("{}{} of {size}", if *random { "random " } else { "" }, self.op.plural());
        text.extend(
            read_percent.filter(|it| *it != 50).map(|percent| format!(", {percent}% reads")),
        );
        text += &format!(", depth {}", self.depth);
        text.extend(match (whole_pool, self.connections) {
            (false, 1) => None,
            (false, count) => Some(format!(" on each of {count} connections")),
            (true, 1) => Some(" in a pool".into()),
            (true, count) => Some(format!(" in a pool, with {count} connections to each OSD")),
        });
        text.extend(objects.map(|count| format!(", {count} objects")));
        text.extend(object_size.map(|size| format!(", {} to an object", table::size(size))));
        text.extend(self.rate.map(|rate| format!(", at {rate} a second")));
        text.extend(rate_process.map(|_| " at random"));
        text.extend(self.verified.then_some(", verified"));
        text.extend(
            Some(self.details.clients.len())
                .filter(|it| *it > 1)
                .map(|count| format!(", from each of {count} hosts")),
        );
        text
    }

    /// Returns the lines at the top of a report, each with its label.
    pub(super) fn summary(&self) -> Vec<(&'static str, String)> {
        let Self { addr, ops, errors, seconds, transport, mode, not_started, details, .. } = self;
        let mut lines = vec![
            ("target", format!("{addr} over {transport}, {mode} mode")),
            ("workload", self.workload()),
            ("operations", format!("{ops} in {seconds:.2} s, {errors} errors")),
        ];
        lines.extend((*not_started > 0).then(|| {
            ("overload", format!("{not_started} more were due and never started: lower --rate"))
        }));
        let moved = details.ops_elsewhere.filter(|count| *count > 0);
        lines.extend(moved.map(|count| {
            ("elsewhere", format!("{count} of them went to other OSDs, since the map has changed"))
        }));
        if *ops > 0 {
            lines.push((
                "rate",
                format!("{:.0} ops/s, {:.1} MiB/s", self.ops_per_sec, self.mib_per_sec()),
            ));
            lines.push(("latency", self.latency_us.to_string()));
            if let Kinds { reads: Some(reads), writes: Some(writes) } = &details.by_kind {
                let line =
                    |part: &Part| format!("{:.0} ops/s; {}", part.ops_per_sec, part.latency_us);
                lines.extend([("reads", line(reads)), ("writes", line(writes))]);
            }
            lines.push(("client CPU", format!("{:.2} µs per operation", self.cpu_us_per_op)));
        }
        lines
    }

    /// Returns each table that has something to show, with its title.
    pub(super) fn tables(&self) -> Vec<(&'static str, Cells)> {
        let target = |it: &Self| {
            let figures = [
                it.ops_per_sec,
                it.latency_us.p50,
                it.latency_us.p99,
                it.latency_us.max,
                it.errors as f64,
            ];
            [it.addr.clone(), it.transport.clone()]
                .into_iter()
                .chain(figures.map(|it| format!("{it:.0}")))
                .collect()
        };
        let headings = ["target", "transport", "ops/s", "p50 µs", "p99 µs", "max µs", "errors"]
            .map(String::from)
            .into();
        let [osds, hosts] = [&self.details.osds, &self.details.hosts]
            .map(|rows| rows.as_deref().unwrap_or_default());
        let tables = [
            (
                "Each target",
                std::iter::once(headings).chain(self.targets.iter().map(target)).collect(),
            ),
            ("Each OSD, as a primary", self.cells("host", osds)),
            (
                "Each host's OSDs",
                self.cells("host", if hosts.len() < osds.len() { hosts } else { &[] }),
            ),
            ("Each client", self.cells("client", &self.details.clients)),
        ];
        // A table with one row would only repeat the summary.
        tables.into_iter().filter(|(_, cells): &(_, Cells)| cells.len() > 2).collect()
    }

    fn cells(&self, name: &str, rows: &[Row]) -> Cells {
        fn by_kind(kinds: &Kinds) -> [&Option<Part>; 2] {
            [&kinds.reads, &kinds.writes]
        }
        let shown = || (0..2).filter(|kind| by_kind(&self.details.by_kind)[*kind].is_some());
        let has_osds = rows.iter().any(|row| row.osd.is_some());
        let mut headings = Vec::from_iter(
            has_osds.then_some("osd").into_iter().chain([name, "share"]).map(String::from),
        );
        headings.extend(
            shown()
                .flat_map(|kind| [["reads/s", "writes/s"][kind], "p50 µs", "p99 µs"])
                .chain(["max µs", "errors"])
                .map(String::from),
        );
        let of_row = |row: &Row| {
            let mut cells = Vec::from_iter(row.osd.map(|osd| format!("osd.{osd}")));
            cells.extend([row.host.clone(), format!("{:.1}%", 100.0 * self.share_of(row))]);
            for part in shown().map(|kind| by_kind(&row.by_kind)[kind]) {
                let figures = part.as_ref().map(|it| {
                    [it.ops_per_sec, it.latency_us.p50, it.latency_us.p99]
                        .map(|it| format!("{it:.0}"))
                });
                cells.extend(figures.unwrap_or(["-"; 3].map(String::from)));
            }
            cells.extend([format!("{:.0}", row.all.latency_us.max), row.all.errors.to_string()]);
            cells
        };
        std::iter::once(headings).chain(rows.iter().map(of_row)).collect()
    }

    pub(super) fn share_of(&self, row: &Row) -> f64 {
        row.all.ops as f64 / self.ops.max(1) as f64
    }
}

impl Findings {
    /// Returns a line for each entry, with its label.
    pub(super) fn lines(&self) -> Vec<(&'static str, String)> {
        let labelled = |label| move |entry: &Suspect| (label, entry.to_string());
        self.suspects
            .iter()
            .map(labelled("suspect"))
            .chain(self.unjudged.iter().map(labelled("unjudged")))
            .collect()
    }
}

impl fmt::Display for Latencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p99, p999, max } = self;
        write!(f, "p50 {p50:.0} µs, p99 {p99:.0} µs, p99.9 {p999:.0} µs, max {max:.0} µs")
    }
}

impl fmt::Display for Suspect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self
            .osd
            .map(|osd| format!("osd.{osd}"))
            .into_iter()
            .chain(self.host.as_ref().map(|host| format!("host {host}")));
        write!(f, "{}: {}", Vec::from_iter(names).join(" or its "), self.detail)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary()
            .iter()
            .try_for_each(|(label, text)| writeln!(f, "{label:12}{}", printable(text)))?;
        self.tables().into_iter().try_for_each(|(_, cells)| write!(f, "\n{}", to_table(cells)))?;
        let Some(lines) = self.details.findings.as_ref().map(Findings::lines) else {
            return Ok(());
        };
        writeln!(f, "{}", if lines.is_empty() { "\nsuspects    none" } else { "" })?;
        lines.iter().try_for_each(|(label, text)| writeln!(f, "{label:12}{}", printable(text)))
    }
}

/// Returns the cells of a table that has a row for each run.
pub(super) fn sweep_cells(runs: &[Report]) -> Cells {
    let headings = [
        "transport",
        "size",
        "depth",
        "ops/s",
        "MiB/s",
        "p50 µs",
        "p99 µs",
        "p99.9 µs",
        "CPU µs/op",
        "errors",
    ];
    let of_run = |run: &Report| {
        let Latencies { p50, p99, p999, .. } = run.latency_us;
        let mut cells = vec![run.transport.clone(), table::size(run.size), run.depth.to_string()];
        cells.extend([format!("{:.0}", run.ops_per_sec), format!("{:.1}", run.mib_per_sec())]);
        cells.extend([p50, p99, p999].map(|micros| format!("{micros:.0}")));
        cells.extend([format!("{:.2}", run.cpu_us_per_op), run.errors.to_string()]);
        cells
    };
    std::iter::once(headings.map(String::from).into()).chain(runs.iter().map(of_run)).collect()
}

/// Returns the lines of each run's findings.
pub(super) fn sweep_findings(runs: &[Report]) -> Vec<(&'static str, String)> {
    let of_run = |run: &Report| {
        let (lines, workload) =
            (run.details.findings.as_ref().map(Findings::lines), run.workload());
        lines
            .into_iter()
            .flatten()
            .map(move |(label, text)| (label, format!("{text} ({workload})")))
    };
    runs.iter().flat_map(of_run).collect()
}

pub(in crate::bench) fn sweep_table(runs: &[Report]) -> String {
    let findings = sweep_findings(runs)
        .into_iter()
        .map(|(label, text)| format!("{label:12}{}\n", printable(&text)));
    format!("{}{}", to_table(sweep_cells(runs)), String::from_iter(findings))
}

fn to_table(cells: Cells) -> Table {
    let mut table = Table::default();
    cells.into_iter().for_each(|row| table.add(row));
    table
}
