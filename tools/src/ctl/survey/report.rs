//! The outcome of a survey, as text and as JSON.

use osd_net::EntityAddr;
use serde_json::{Value, json};

use super::measure::Figures;
use crate::probe::{Fault, Latency, Loss};
use crate::table::{Table, printable};

const SCHEMA: u32 = 1;

pub(super) struct Row {
    pub(super) osd: u32,
    /// This is `None` for an OSD that has never been up.
    pub(super) addr: Option<EntityAddr>,
    /// The OSD's host in the CRUSH map, or else its IP address.
    pub(super) host: Option<String>,
    pub(super) figures: Figures,
    pub(super) fault: Option<Fault>,
}

pub(super) fn to_json(rows: &[Row]) -> Value {
    let entry = |Row { osd, addr, host, figures, fault }: &Row| {
        json!({
            "osd": osd,
            "addr": addr.map(|it| it.to_string()),
            "host": host,
            "mode": figures.mode.map(|it| it.to_string()),
            "transport": figures.transport.map(|it| it.to_string()),
            "latency_us": Latency::to_json(figures.latency),
            "retransmits": figures.retransmits,
            "loss": figures.loss.map(Loss::share),
            "large_frames": figures.large_frames_pass,
            "verdict": Fault::verdict_of(fault.as_ref()),
            "detail": fault.as_ref().map(|it| &it.detail),
        })
    };
    json!({ "schema": SCHEMA, "osds": rows.iter().map(entry).collect::<Value>() })
}

/// Renders rows that are sorted by host.
pub(super) fn to_text(rows: &[Row]) -> String {
    let headings = [
        "host",
        "osd",
        "address",
        "mode",
        "p50 µs",
        "p99 µs",
        "retransmits",
        "large frames",
        "verdict",
    ];
    let (mut table, mut suspects) = (Table::new(headings), String::new());
    for of_host in rows.chunk_by(|a, b| a.host == b.host) {
        for (index, Row { osd, addr, host, figures, fault }) in of_host.iter().enumerate() {
            let cells = [
                if index == 0 { host.clone() } else { Some(String::new()) },
                Some(format!("osd.{osd}")),
                addr.map(|it| it.socket().to_string()),
                figures.mode.map(|it| it.to_string()),
                figures.latency.map(|it| it.p50.to_string()),
                figures.latency.map(|it| it.p99.to_string()),
                figures.retransmits.map(|it| it.to_string()),
                figures.large_frames_pass.map(|it| if it { "pass" } else { "fail" }.into()),
                Some(Fault::verdict_of(fault.as_ref()).to_string()),
            ];
            table.add(cells.map(|cell| cell.unwrap_or("-".into())));
        }
        suspects += &describe_suspects(of_host);
    }
    if suspects.is_empty() { table.to_string() } else { format!("{table}\nSuspects:\n{suspects}") }
}

/// Names the host if all of its OSDs have one bad verdict, and otherwise each bad OSD.
fn describe_suspects(of_host: &[Row]) -> String {
    let describe = |name: String, Fault { verdict, detail }: &Fault| {
        format!(
            "  {}\n    {}\n",
            printable(&format!("{name}: {verdict} ({detail})")),
            verdict.advice()
        )
    };
    let verdict = |row: &Row| Fault::verdict_of(row.fault.as_ref());
    match of_host {
        [first @ Row { host: Some(host), fault: Some(fault), .. }, _, ..]
            if of_host.iter().all(|row| verdict(row) == verdict(first)) =>
        {
            describe(format!("{host}, with all {} of its OSDs", of_host.len()), fault)
        }
        rows => rows
            .iter()
            .filter_map(|row| Some(describe(format!("osd.{}", row.osd), row.fault.as_ref()?)))
            .collect(),
    }
}
