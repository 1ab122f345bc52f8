//! Renders the watch in Prometheus's text format. It is made anew for each scrape, so a series ends with its path or its verdict.

use std::fmt::Write;
use std::time::UNIX_EPOCH;

use super::State;
use super::paths::Path;
use crate::ctl::survey::measure::Figures;

/// A metric that each path has: its name, its type, its help, and its value.
type PathMetric = (&'static str, &'static str, &'static str, fn(&Path) -> Option<f64>);

fn latest(path: &Path) -> Option<&Figures> {
    Some(&path.latest.as_ref()?.0)
}

const OF_PATHS: [PathMetric; 8] = [
    ("osd_up", "gauge", "Whether the map shows the OSD up.", |it| Some(it.target.is_up.into())),
    ("packets_total", "counter", "The packets of the probes, in both directions.", |it| {
        Some(it.totals.packets as f64)
    }),
    ("lost_packets_total", "counter", "Those that were lost.", |it| Some(it.totals.lost as f64)),
    ("loss_ratio", "gauge", "The share of its packets that the latest probe has lost.", |it| {
        Some(latest(it)?.loss?.share())
    }),
    (
        "bad_flows_ratio",
        "gauge",
        "The share of the latest probe's flows that have lost any.",
        |it| Some(latest(it)?.flows?.bad_share()),
    ),
    ("latency_seconds", "gauge", "The median round trip of the latest probe.", |it| {
        Some(latest(it)?.latency?.p50 / 1e6)
    }),
    ("latency_p99_seconds", "gauge", "Its 99th percentile.", |it| {
        Some(latest(it)?.latency?.p99 / 1e6)
    }),
    ("probe_timestamp_seconds", "gauge", "When the latest probe ended.", |it| {
        Some(it.latest.as_ref()?.1.duration_since(UNIX_EPOCH).ok()?.as_secs() as f64)
    }),
];

/// A host's name comes from the cluster, and may have any character.
fn escape(label: &str) -> String {
    label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

pub(super) fn render(state: &State) -> String {
    let mut text = String::new();
    let mut add = |name: &str, kind, help, series: &mut dyn Iterator<Item = (String, f64)>| {
        let _ = writeln!(text, "# HELP osd_net_{name} {help}\n# TYPE osd_net_{name} {kind}");
        series.for_each(|(labels, value)| _ = writeln!(text, "osd_net_{name}{labels} {value}"));
    };
    let alone = |value: u32| std::iter::once((String::new(), f64::from(value)));
    add(
        "watch_monitor_up",
        "gauge",
        "Whether the watch has a session with a monitor.",
        &mut alone(state.has_monitor.into()),
    );
    add(
        "watch_osdmap_epoch",
        "gauge",
        "The epoch of the OSD map that it follows.",
        &mut alone(state.epoch),
    );

    let labels = |Path { target, .. }: &Path| {
        let host = escape(target.host.as_deref().unwrap_or_default());
        format!(r#"osd="{}",host="{host}",network="{}""#, target.osd, target.network.name())
    };
    let paths: Vec<_> = state.paths.iter().map(|path| (labels(path), path)).collect();
    let verdict = |(labels, path): &(String, &Path)| {
        Some((format!(r#"{{{labels},verdict="{}"}}"#, path.judge.verdict?), 1.0))
    };
    add(
        "path_verdict",
        "gauge",
        "The verdict on the path from this host to an OSD.",
        &mut paths.iter().filter_map(verdict),
    );
    for (name, kind, help, value) in OF_PATHS {
        let series =
            |(labels, path): &(String, &Path)| Some((format!("{{{labels}}}"), value(path)?));
        add(&format!("path_{name}"), kind, help, &mut paths.iter().filter_map(series));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ctl::survey::targets::{NetworkKind, Target};

    #[test]
    fn a_hosts_name_stays_within_its_label() {
        let (mut state, host) = (State::default(), Some("a\"} 9\n\\".into()));
        let target =
            Target { osd: 2, network: NetworkKind::Public, host, addr: None, is_up: false };
        state.paths.follow(vec![target], tokio::time::Instant::now());
        let line = r#"osd_net_path_verdict{osd="2",host="a\"} 9\n\\",network="public",verdict="unreachable"} 1"#;
        assert!(render(&state).lines().any(|it| it == line), "{}", render(&state));
    }
}
