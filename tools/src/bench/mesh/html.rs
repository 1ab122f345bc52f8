//! Renders a mesh as one HTML page, with heat maps of throughput and latency.

use super::paths::{Judged, PathId};
use super::protocol::{Sample, Transport};
use super::report::Report;
use super::suspects::Subject;
use crate::bench::results::{escape, page};
use crate::probe::{Fault, Verdict, mib, quantile};

/// With more hosts than this, a cell has only its colour, and its figures appear under the pointer.
const MAX_HOSTS_WITH_FIGURES: usize = 16;

/// The figure that one heat map shows.
struct Figure {
    title: &'static str,
    read: fn(Sample) -> f64,
    format: fn(f64) -> String,
}

const FIGURES: [Figure; 2] = [
    Figure { title: "throughput, in MiB/s", read: |it| it.bytes_per_sec, format: mib },
    Figure {
        title: "median round trip, in µs",
        read: |it| it.latency.p50,
        format: |it| format!("{it:.0}"),
    },
];

pub(super) fn render(report: &Report) -> String {
    let mut body = format!(
        "<p>{} hosts, {:?} for each measurement, by bench-osd {}.</p>\n",
        report.hosts.len(),
        report.seconds,
        env!("CARGO_PKG_VERSION")
    );
    body += &suspects(report);
    for transport in report.transports() {
        let maps: String =
            FIGURES.iter().map(|figure| heat_map(report, transport, figure)).collect();
        body += &format!("<div class=maps>\n{maps}</div>\n");
        body.extend(
            report.describe_all_to_one(transport).map(|it| format!("<p>{}</p>\n", escape(&it))),
        );
    }
    body += "<p class=note>A row sends, and a column receives. A darker blue is a larger figure, and red is a \
             verdict other than ok. Point at a cell for all of its figures.</p>\n";
    body.extend(
        report
            .why_no_rdma
            .iter()
            .map(|why| format!("<p class=note>RDMA was not measured: {}.</p>\n", escape(why))),
    );
    page("osd-net mesh", &body)
}

fn suspects(report: &Report) -> String {
    if report.suspects.is_empty() {
        return format!("<h2>{}</h2>\n", report.all_clear());
    }
    let items = report.suspects.iter().map(|suspect| {
        let (name, description) =
            (escape(&report.name(suspect.subject)), escape(&report.describe(suspect)));
        // The odd pieces are those between backticks.
        let pieces =
            suspect.fault.verdict.advice().split('`').zip([false, true].into_iter().cycle());
        let advice: String = pieces
            .map(|(it, is_code)| if is_code { format!("<code>{it}</code>") } else { it.into() })
            .collect();
        format!("<li><span class=bad>{name}</span>: {description}<br>{advice}</li>\n")
    });
    format!("<h2>Suspects</h2>\n<ul>\n{}</ul>\n", items.collect::<String>())
}

fn heat_map(report: &Report, transport: Transport, figure: &Figure) -> String {
    let (count, paths) = (report.hosts.len(), &report.paths);
    let has_figures = count <= MAX_HOSTS_WITH_FIGURES;
    let values =
        paths.iter().filter(|(id, _)| id.transport == transport).filter_map(|(_, it)| it.sample);
    // A few outliers must not make every other cell pale.
    let full_scale = quantile(values.map(figure.read), 0.95).unwrap_or(1.0);
    let cell = |id: PathId| {
        let Some(path) = paths.get(&id) else { return "<td class=none></td>".into() };
        let value = path.sample.map(figure.read);
        let loss = path.sample.map_or(0.0, |it| it.loss.share() * 100.0);
        let text = match (value.map(figure.format), &path.fault) {
            _ if !has_figures => String::new(),
            (_, Some(Fault { verdict: Verdict::Lossy, .. })) if loss > 0.0 => {
                format!("{loss:.1}%<br>lossy")
            }
            (Some(value), Some(fault)) => format!("{value}<br>{}", fault.verdict),
            (None, Some(fault)) => fault.verdict.to_string(),
            (value, None) => value.unwrap_or_default(),
        };
        let colour = match path.fault {
            Some(_) => "class=fault".into(),
            None => format!(
                "style=\"--heat:{:.2}\"",
                (value.unwrap_or(0.0) / full_scale).clamp(0.0, 1.0)
            ),
        };
        format!("<td {colour} title=\"{}\">{text}</td>", escape(&tooltip(report, id, path)))
    };
    let heading = |to: usize| {
        let number =
            if has_figures || to.is_multiple_of(5) { (to + 1).to_string() } else { String::new() };
        format!("<th title=\"{}\">{number}</th>", escape(&report.hosts[to]))
    };
    let row = |from: usize| {
        let cells: String = (0..count).map(|to| cell(PathId { transport, from, to })).collect();
        format!(
            "<tr><th scope=row>{} <b>{}</b></th>{cells}</tr>\n",
            escape(&report.hosts[from]),
            from + 1
        )
    };
    format!(
        "<div class=wide><h2>{} {}</h2>\n<table class=\"map{}\">\n<tr><th scope=row>from \\ to</th>{}</tr>\n{}</table></div>\n",
        transport.name(),
        figure.title,
        if has_figures { "" } else { " dense" },
        (0..count).map(heading).collect::<String>(),
        (0..count).map(row).collect::<String>()
    )
}

fn tooltip(
    report: &Report,
    PathId { from, to, .. }: PathId,
    Judged { sample, fault, .. }: &Judged,
) -> String {
    let mut text = format!(
        "{}: {}",
        report.name(Subject::Path { from, to }),
        Fault::verdict_of(fault.as_ref())
    );
    text.extend(fault.iter().map(|it| format!(", {}", it.detail)));
    if let Some(Sample { bytes_per_sec, latency, retransmits, .. }) = sample {
        text += &format!(
            "\n{} MiB/s, p50 {:.0} µs, p99 {:.0} µs",
            mib(*bytes_per_sec),
            latency.p50,
            latency.p99
        );
        text.extend(retransmits.map(|count| format!(", {count} retransmitted")));
    }
    text
}
