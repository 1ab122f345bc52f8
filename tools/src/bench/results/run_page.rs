//! Renders one run as an HTML page.

use super::details::{Part, Row};
use super::page::{escape, page, suspect_list, table};
use super::plot::{Axis, Line, Plot};
use super::report::Report;
use super::saved::SavedResults;

pub(in crate::bench) fn render(saved: &SavedResults) -> String {
    let run = &saved.runs[0];
    let mut body = format!("<p class=note>Measured {}</p>\n<dl>\n", escape(&saved.origin()));
    run.summary()
        .iter()
        .for_each(|(label, text)| body += &format!("<dt>{label}</dt><dd>{}</dd>\n", escape(text)));
    body += "</dl>\n";
    for (label, why) in [
        ("The first error", &run.first_error),
        ("Some objects were not removed", &run.details.leftovers.cleanup_error),
    ] {
        body.extend(why.as_ref().map(|why| format!("<p class=bad>{label}: {}</p>\n", escape(why))));
    }
    body.extend(run.details.findings.as_ref().map(|findings| suspect_list(&findings.lines())));
    body += &over_time(run);
    body.extend(
        run.details.osds.as_ref().filter(|rows| rows.len() > 1).map(|rows| shares(run, rows)),
    );
    run.tables().iter().for_each(|(title, cells)| body += &table(title, cells));
    page("osd-net benchmark", &body)
}

fn over_time(run: &Report) -> String {
    let line = |name: &str, dashes, read: fn(&Part) -> f64| Line {
        name: name.into(),
        class: if run.transport == "tcp" { "tcp" } else { "rdma" },
        dashes,
        points: run.details.timeline.iter().map(|it| (it.until, read(&it.all))).collect(),
    };
    let rate = [line("rate", "none", |it| it.ops_per_sec)];
    let mut latency = [
        line("p50", "none", |it| it.latency_us.p50),
        line("p99", "7 4", |it| it.latency_us.p99),
        line("max", "2 4", |it| it.latency_us.max),
    ];
    // An interval in which nothing ended has no latency.
    latency.iter_mut().for_each(|line| line.points.retain(|(_, micros)| *micros > 0.0));
    let time = || Axis::Linear { end: run.seconds, unit: " s" };
    let plots = [
        Plot { unit: "ops/s", x: time(), y: Axis::linear_for(&rate) }
            .draw("Operations a second", &rate),
        Plot { unit: "µs", x: time(), y: Axis::logarithmic_for(&latency) }
            .draw("Latency, in µs", &latency),
    ];
    let legend: String = latency.iter().map(Line::legend_entry).collect();
    format!(
        "<h2>Over time</h2>\n<div class=\"plots pair\">\n<div>{}</div><div>{}<p class=key>{legend}</p></div></div>\n",
        plots[0], plots[1]
    )
}

/// Draws each OSD's share of the operations, and its p99, as bars.
fn shares(run: &Report, rows: &[Row]) -> String {
    let share = |row: &Row| (run.share_of(row), format!("{:.1}%", 100.0 * run.share_of(row)));
    let p99 = |row: &Row| (row.all.latency_us.p99, format!("{:.0} µs", row.all.latency_us.p99));
    let columns = [&share as &dyn Fn(&Row) -> _, &p99];
    let longest =
        columns.map(|read| rows.iter().map(|row| read(row).0).fold(f64::MIN_POSITIVE, f64::max));
    let mut html = "<h2>Each OSD's share</h2>\n<table class=bars><tr><th></th><th>Operations, as a primary</th><th>Their p99</th></tr>\n".to_owned();
    for row in rows {
        let mut suspects = run.details.findings.iter().flat_map(|it| &it.suspects);
        let is_suspect =
            suspects.any(|it| it.osd == row.osd || it.host.as_ref() == Some(&row.host));
        let (class, mark) = if is_suspect { ("bad", ", a suspect") } else { ("tcp", "") };
        html += &format!(
            "<tr class={class}><th>osd.{} on {}{mark}</th>",
            row.osd.unwrap_or_default(),
            escape(&row.host)
        );
        for ((value, label), longest) in columns.iter().map(|read| read(row)).zip(longest) {
            html += &format!(
                "<td><i style=\"width: {:.1}%\"></i> <span>{label}</span></td>",
                70.0 * value / longest
            );
        }
        html += "</tr>\n";
    }
    html + "</table>\n"
}
