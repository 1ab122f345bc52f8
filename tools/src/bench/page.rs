//! A sweep as one HTML page that needs no other file and runs no script.

use std::collections::BTreeSet;

use super::plot::{Line, Plot, escape};
use super::report::Report;
use super::saved::Saved;
use super::sweep::{HEADINGS, cells};

/// A line's name, its dashes, and its value in a run.
type Figure = (&'static str, &'static str, fn(&Report) -> f64);

struct Topic {
    title: &'static str,
    unit: &'static str,
    figures: &'static [Figure],
}

const TOPICS: [Topic; 3] = [
    Topic { title: "Throughput", unit: "MiB/s", figures: &[("", "none", Report::mib_per_sec)] },
    Topic {
        title: "Latency",
        unit: "µs",
        figures: &[
            ("p50", "none", |run| run.latency_us.p50),
            ("p99", "7 4", |run| run.latency_us.p99),
            ("p99.9", "2 4", |run| run.latency_us.p999),
        ],
    },
    Topic {
        title: "The client's CPU for each operation",
        unit: "µs",
        figures: &[("", "none", |run| run.cpu_us_per_op)],
    },
];

pub fn render(saved: &Saved) -> String {
    let runs = &saved.runs;
    let transports: BTreeSet<_> = runs.iter().map(|run| &run.transport[..]).collect();
    let about = runs.first().map(|run| {
        let (op, Report { addr, connections, mode, .. }) = (run.op.plural(), run);
        let Saved { host, kernel, version, .. } = saved;
        format!("{op} to {addr} on {connections} connection(s) in {mode} mode, from {host} (Linux {kernel}), by bench-osd {version}.")
    });
    let mut body = format!(
        "<h1>osd-net sweep</h1>\n<p>Measured: {}</p>\n",
        escape(&about.unwrap_or("nothing.".into()))
    );
    if transports.iter().all(|it| *it == "tcp") {
        body +=
            "<p>RDMA was not measured. <code>osd-netctl doctor --addr ADDR</code> says why.</p>\n";
    }
    if runs.iter().any(|run| run.errors > 0) {
        body += "<p class=bad>Some operations failed. They are in no figure, and are counted in the table.</p>\n";
    }
    TOPICS.iter().for_each(|topic| body += &section(topic, runs, &transports));

    let row = |tag: &str, cells: &[String]| {
        format!(
            "<tr>{}</tr>\n",
            cells.iter().map(|it| format!("<{tag}>{}</{tag}>", escape(it))).collect::<String>()
        )
    };
    let rows: String = runs.iter().map(|run| row("td", &cells(run))).collect();
    body += &format!(
        "<h2>Every run</h2>\n<div class=wide><table>\n{}{rows}</table></div>\n",
        row("th", &HEADINGS.map(Into::into))
    );
    include_str!("page.html").replace("BODY\n", &body)
}

/// A plot for each depth, all on one scale.
fn section(topic: &Topic, runs: &[Report], transports: &BTreeSet<&str>) -> String {
    let lines = |depth: u32| {
        let of = |transport: &&str| {
            let mut runs: Vec<_> = runs
                .iter()
                .filter(|run| (run.depth, &run.transport[..]) == (depth, transport))
                .collect();
            runs.sort_by_key(|run| run.size);
            let class = if *transport == "tcp" { "tcp" } else { "rdma" };
            let line = |(name, dashes, read): &Figure| Line {
                name: format!("{} {name}", transport.to_uppercase()).trim().into(),
                class,
                dashes,
                points: runs
                    .iter()
                    .map(|run| (run.size, read(run)))
                    .filter(|(_, value)| *value > 0.0)
                    .collect(),
            };
            topic.figures.iter().map(line).collect::<Vec<_>>()
        };
        (depth, transports.iter().rev().flat_map(of).collect::<Vec<_>>())
    };
    let panels: Vec<_> =
        runs.iter().map(|run| run.depth).collect::<BTreeSet<_>>().into_iter().map(lines).collect();
    let plot = Plot::fitting(topic.unit, panels.iter().flat_map(|(_, lines)| lines));
    let key: String = panels.iter().take(1).flat_map(|(_, lines)| lines).map(Line::key).collect();
    let plots: String =
        panels.iter().map(|(depth, lines)| plot.draw(&format!("Depth {depth}"), lines)).collect();
    format!(
        "<h2>{}, in {}</h2>\n<p class=key>{key}</p>\n<div class=plots>\n{plots}</div>\n",
        topic.title, topic.unit
    )
}
