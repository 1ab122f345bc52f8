//! Renders a mesh for a terminal: a matrix for each transport, and then the suspects.

use super::paths::{Judged, PathId, Usual};
use super::protocol::Transport;
use super::report::Report;
use crate::probe::{Fault, Verdict, mib};
use crate::table::{Table, printable};

/// With more hosts than this, a cell has one character, so that a row still fits on a line.
const MAX_HOSTS_WITH_FIGURES: usize = 12;

const LEGEND: &str = ". ok, S slow, L lossy, M mtu, F fallback, R refused, U unreachable";

pub(super) fn render(report: &Report) -> String {
    let mut text = String::new();
    for transport in report.transports() {
        text += &match report.hosts.len() {
            ..=MAX_HOSTS_WITH_FIGURES => matrix_of_figures(report, transport),
            _ => matrix_of_letters(report, transport),
        };
        text.extend(report.describe_all_to_one(transport).map(|line| printable(&line) + "\n"));
        text += "\n";
    }
    if report.suspects.is_empty() {
        return text + &report.all_clear() + "\n";
    }
    text += "Suspects:\n";
    for suspect in &report.suspects {
        let line =
            printable(&format!("{}: {}", report.name(suspect.subject), report.describe(suspect)));
        text += &format!("  {line}\n    {}\n", suspect.fault.verdict.advice());
    }
    text
}

fn row(
    report: &Report,
    transport: Transport,
    from: usize,
) -> impl Iterator<Item = Option<&Judged>> {
    (0..report.hosts.len()).map(move |to| report.paths.get(&PathId { transport, from, to }))
}

fn label(report: &Report, host: usize) -> String {
    let digits = report.hosts.len().to_string().len();
    format!("{:>digits$} {}", host + 1, report.hosts[host])
}

fn matrix_of_figures(report: &Report, transport: Transport) -> String {
    let cell = |path: Option<&Judged>| match path {
        Some(Judged { fault: Some(fault), .. }) => fault.verdict.to_string().to_uppercase(),
        Some(Judged { sample: Some(sample), .. }) => mib(sample.bytes_per_sec),
        _ => "-".into(),
    };
    let numbers = (1..=report.hosts.len()).map(|number| number.to_string());
    let mut table = Table::new(["from \\ to".into()].into_iter().chain(numbers)).aligned_right();
    for from in 0..report.hosts.len() {
        table.add([label(report, from)].into_iter().chain(row(report, transport, from).map(cell)));
    }
    format!("{}, in MiB/s\n{table}", transport.name())
}

fn matrix_of_letters(report: &Report, transport: Transport) -> String {
    let letter = |path: Option<&Judged>| match path.map(|it| Fault::verdict_of(it.fault.as_ref())) {
        None => " ".into(),
        Some(Verdict::Ok) => ".".into(),
        Some(verdict) => verdict.to_string()[..1].to_uppercase(),
    };
    let ruler: String =
        (1..=report.hosts.len()).step_by(10).map(|number| format!("{number:<10}")).collect();
    let mut table = Table::new(["from \\ to", &ruler]);
    for from in 0..report.hosts.len() {
        table.add([label(report, from), row(report, transport, from).map(letter).collect()]);
    }
    let usual = mib(Usual::of(&report.paths, transport).bytes_per_sec);
    format!("{}, where a good path has {usual} MiB/s: {LEGEND}\n{table}", transport.name())
}
