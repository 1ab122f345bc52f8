//! The outcome of a survey, as text and as JSON. Its rows are sorted by host, OSD and network.

use serde_json::{Value, json};

use super::measure::Figures;
use super::targets::{NetworkKind, Target};
use crate::probe::{Fault, FlowReport, Latency, Loss};
use crate::table::{Table, printable};

const SCHEMA: u32 = 1;

/// One OSD on one network.
pub(super) struct Row {
    pub(super) target: Target,
    pub(super) figures: Figures,
    pub(super) fault: Option<Fault>,
}

pub(super) fn by_osd(rows: &[Row]) -> impl Iterator<Item = &[Row]> {
    rows.chunk_by(|a, b| a.target.osd == b.target.osd)
}

fn path_to_json(Row { target, figures, fault }: &Row) -> Value {
    json!({
        "osd": target.osd,
        "addr": target.addr.map(|it| it.to_string()),
        "host": target.host,
        "mode": figures.mode.map(|it| it.to_string()),
        "transport": figures.transport.map(|it| it.to_string()),
        "latency_us": Latency::to_json(figures.latency),
        "retransmits": figures.retransmits,
        "loss": figures.loss.map(Loss::share),
        "flows": figures.flows.map(FlowReport::to_json),
        "large_frames": figures.large_frames_pass,
        "bytes_per_sec": figures.bytes_per_sec.map(f64::round),
        "verdict": Fault::verdict_of(fault.as_ref()),
        "detail": fault.as_ref().map(|it| &it.detail),
    })
}

/// An OSD's entry has the figures of the public network, and a fault of either.
pub(super) fn to_json(rows: &[Row]) -> Value {
    let entry = |rows: &[Row]| {
        let (mut entry, cluster) = (path_to_json(&rows[0]), rows.get(1));
        entry["cluster"] = cluster.map(path_to_json).into();
        if let (None, Some(Fault { verdict, detail })) =
            (&rows[0].fault, cluster.and_then(|it| it.fault.as_ref()))
        {
            (entry["verdict"], entry["detail"]) =
                (json!(verdict), json!(format!("on the cluster network, {detail}")));
        }
        entry
    };
    json!({ "schema": SCHEMA, "osds": by_osd(rows).map(entry).collect::<Value>() })
}

pub(super) fn to_text(rows: &[Row]) -> String {
    let headings = [
        "host",
        "osd",
        "network",
        "address",
        "mode",
        "p50 µs",
        "p99 µs",
        "retransmits",
        "bad flows",
        "large frames",
        "verdict",
    ];
    let (mut table, mut suspects) = (Table::new(headings), String::new());
    for of_host in rows.chunk_by(|a, b| a.target.host == b.target.host) {
        for (index, Row { target, figures, fault }) in of_host.iter().enumerate() {
            let cells = [
                if index == 0 { target.host.clone() } else { Some(String::new()) },
                Some(format!("osd.{}", target.osd)),
                Some(target.network.name().into()),
                target.addr.map(|it| it.socket().to_string()),
                figures.mode.map(|it| it.to_string()),
                figures.latency.map(|it| it.p50.to_string()),
                figures.latency.map(|it| it.p99.to_string()),
                figures.retransmits.map(|it| it.to_string()),
                figures.flows.map(|it| format!("{} of {}", it.bad_count(), it.probed)),
                figures.large_frames_pass.map(|it| if it { "pass" } else { "fail" }.into()),
                Some(Fault::verdict_of(fault.as_ref()).to_string()),
            ];
            table.add(cells.map(|cell| cell.unwrap_or("-".into())));
        }
        for (network, suffix) in
            [(NetworkKind::Public, ""), (NetworkKind::Cluster, " on the cluster network")]
        {
            // An OSD that is down is named once.
            let is_shown =
                |it: &&Row| it.target.network == network && (it.target.is_up || suffix.is_empty());
            suspects +=
                &describe_suspects(&Vec::from_iter(of_host.iter().filter(is_shown)), suffix);
        }
    }
    if suspects.is_empty() { table.to_string() } else { format!("{table}\nSuspects:\n{suspects}") }
}

/// Names the host if all of its OSDs have one bad verdict, and otherwise each bad OSD. `suffix` follows each name.
fn describe_suspects(of_host: &[&Row], suffix: &str) -> String {
    let describe = |name: String, Fault { verdict, detail }: &Fault| {
        format!(
            "  {}\n    {}\n",
            printable(&format!("{name}{suffix}: {verdict} ({detail})")),
            verdict.advice()
        )
    };
    let verdict = |row: &Row| Fault::verdict_of(row.fault.as_ref());
    match of_host {
        [
            first @ Row { target: Target { host: Some(host), .. }, fault: Some(fault), .. },
            _,
            ..,
        ] if of_host.iter().all(|row| verdict(row) == verdict(first)) => {
            describe(format!("{host}, with all {} of its OSDs", of_host.len()), fault)
        }
        rows => rows
            .iter()
            .filter_map(|row| {
                Some(describe(format!("osd.{}", row.target.osd), row.fault.as_ref()?))
            })
            .collect(),
    }
}
