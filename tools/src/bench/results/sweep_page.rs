//! Renders a sweep as one HTML page.

use std::collections::BTreeSet;

use super::page::{escape, page, suspect_list, table};
use super::plot::{Axis, Line, Plot};
use super::report::Report;
use super::saved::SavedResults;
use super::text::{sweep_cells, sweep_findings};

/// A plotted line's name, its SVG `stroke-dasharray`, and the function that reads its value.
type Metric = (&'static str, &'static str, fn(&Report) -> f64);

/// A section of the page.
struct Section {
    title: &'static str,
    unit: &'static str,
    metrics: &'static [Metric],
}

const SECTIONS: [Section; 3] = [
    Section { title: "Throughput", unit: "MiB/s", metrics: &[("", "none", Report::mib_per_sec)] },
    Section {
        title: "Latency",
        unit: "µs",
        metrics: &[
            ("p50", "none", |run| run.latency_us.p50),
            ("p99", "7 4", |run| run.latency_us.p99),
            ("p99.9", "2 4", |run| run.latency_us.p999),
        ],
    },
    Section {
        title: "The client's CPU for each operation",
        unit: "µs",
        metrics: &[("", "none", |run| run.cpu_us_per_op)],
    },
];

pub(in crate::bench) fn render(saved: &SavedResults) -> String {
    let runs = &saved.runs;
    let transports: BTreeSet<_> = runs.iter().map(|run| &run.transport[..]).collect();
    let about = runs.first().map(|run| {
        let (op, Report { addr, connections, mode, .. }) = (run.op.plural(), run);
        format!("{op} to {addr} on {connections} connection(s) in {mode} mode, {}", saved.origin())
    });
    let mut body = format!("<p>Measured: {}</p>\n", escape(&about.unwrap_or("nothing.".into())));
    if transports.iter().all(|it| *it == "tcp") {
        body +=
            "<p>RDMA was not measured. <code>osd-netctl doctor --addr ADDR</code> says why.</p>\n";
    }
    if runs.iter().any(|run| run.errors > 0) {
        body += "<p class=bad>Some operations failed. They are in no rate, and are counted in the table.</p>\n";
    }
    if runs.iter().any(|run| run.details.findings.is_some()) {
        body += &suspect_list(&sweep_findings(runs));
    }
    SECTIONS.iter().for_each(|section| body += &render_section(section, runs, &transports));
    body += &table("Every run", &sweep_cells(runs));
    page("osd-net sweep", &body)
}

/// Renders one section, with a plot for each depth. The plots share their axes.
fn render_section(section: &Section, runs: &[Report], transports: &BTreeSet<&str>) -> String {
    let lines = |depth: u32| {
        let lines_of_transport = |transport: &&str| {
            let mut runs: Vec<_> = runs
                .iter()
                .filter(|run| (run.depth, &run.transport[..]) == (depth, transport))
                .collect();
            runs.sort_by_key(|run| run.size);
            let class = if *transport == "tcp" { "tcp" } else { "rdma" };
            let line = |(name, dashes, read): &Metric| Line {
                name: format!("{} {name}", transport.to_uppercase()).trim().into(),
                class,
                dashes,
                points: runs
                    .iter()
                    .map(|run| (run.size as f64, read(run)))
                    .filter(|(_, value)| *value > 0.0)
                    .collect(),
            };
            section.metrics.iter().map(line).collect::<Vec<_>>()
        };
        (depth, transports.iter().rev().flat_map(lines_of_transport).collect::<Vec<_>>())
    };
    let panels: Vec<_> =
        runs.iter().map(|run| run.depth).collect::<BTreeSet<_>>().into_iter().map(lines).collect();
    let all = || panels.iter().flat_map(|(_, lines)| lines);
    let plot =
        Plot { unit: section.unit, x: Axis::sizes_for(all()), y: Axis::logarithmic_for(all()) };
    let legend: String =
        panels.iter().take(1).flat_map(|(_, lines)| lines).map(Line::legend_entry).collect();
    let plots: String =
        panels.iter().map(|(depth, lines)| plot.draw(&format!("Depth {depth}"), lines)).collect();
    format!(
        "<h2>{}, in {}</h2>\n<p class=key>{legend}</p>\n<div class=plots>\n{plots}</div>\n",
        section.title, section.unit
    )
}
