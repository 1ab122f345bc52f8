//! `osd-netctl survey`, which measures the path from this host to every OSD of a cluster.

mod measure;
mod report;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use osd_net::cluster::{Monitor, fetch_config};
use osd_net::{Config, Network};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use self::measure::{Figures, Plan, measure};
use self::report::Row;
use crate::output::{Format, print_note};
use crate::probe::{Fault, Verdict, quantile};

/// The OSDs start this far apart, so that only about twenty are measured at a time.
const MAX_STAGGER: Duration = Duration::from_millis(50);

/// The most pings show a loss of 1% in either direction nearly every time. OSDs that must start closer
/// together get fewer, so that all pings together keep to a rate.
const PINGS: RangeInclusive<f64> = 100.0..=1000.0;
const PINGS_PER_SECOND: f64 = 30_000.0;

/// Prints a verdict for each OSD within `time_limit`, and fails unless all are `ok`.
pub(super) async fn run(
    config: &Config,
    time_limit: Duration,
    format: Format,
) -> anyhow::Result<()> {
    let deadline = Instant::now() + time_limit;
    crate::cli::raise_file_limit();
    let connect = async {
        // The monitors' own error says more than this deadline would, so it must come first.
        let config = config
            .clone()
            .with("client_mount_timeout", &(time_limit / 2).as_secs_f64().to_string())?;
        let network = Network::new(&fetch_config(&config).await?)?;
        let monitor = Monitor::connect(&network).await?;
        let tree = monitor.command(r#"{"prefix": "osd tree", "format": "json"}"#).await;
        let tree = tree.context("cannot list the OSDs: the key needs mon 'allow r'")?;
        anyhow::Ok((network, monitor, serde_json::from_slice(&tree)?))
    };
    let connected = timeout_at(deadline, connect).await;
    let (network, monitor, tree) =
        connected.context("the monitors have not answered within --timeout")??;
    let osds = hosts_of_osds(&tree);
    ensure!(!osds.is_empty(), "the cluster has no OSD");
    print_note(format_args!("osd-netctl: measuring {} OSDs", osds.len()));

    // The last OSD still gets half of the time.
    let stagger =
        MAX_STAGGER.min(deadline.saturating_duration_since(Instant::now()) / 2 / osds.len() as u32);
    let pings =
        (stagger.as_secs_f64() * PINGS_PER_SECOND).clamp(*PINGS.start(), *PINGS.end()) as usize;
    let plan = Plan { network, client_name: monitor.client_name(), pings, deadline };
    let (map, mut tasks) = (monitor.osd_map(), JoinSet::new());
    for ((osd, host), index) in osds.into_iter().zip(0..) {
        let addr = map.osd(osd).and_then(|it| it.addrs).map(|it| it.public);
        let host = host.or(addr.map(|it| it.socket().ip().to_string()));
        let (plan, is_up) = (plan.clone(), map.osd(osd).is_some_and(|it| it.up));
        tasks.spawn(async move {
            tokio::time::sleep(stagger * index).await;
            let (figures, fault) = match addr.filter(|_| is_up) {
                Some(addr) => measure(&plan, addr).await,
                None => (
                    Figures::default(),
                    Some(Fault::new(Verdict::Unreachable, "it is down in the OSD map")),
                ),
            };
            Row { osd, addr, host, figures, fault }
        });
    }
    let mut rows = tasks.join_all().await;
    judge_latencies(&mut rows);
    rows.sort_by_key(|row| (row.host.clone(), row.osd));
    format.print(&report::to_json(&rows), || report::to_text(&rows))?;
    match rows.iter().filter(|row| row.fault.is_some()).count() {
        0 => Ok(()),
        bad => bail!("{bad} of {} OSDs are not ok", rows.len()),
    }
}

/// Returns each OSD in the output of `osd tree`, with the CRUSH host that it is in.
fn hosts_of_osds(tree: &Value) -> BTreeMap<u32, Option<String>> {
    let nodes = || ["nodes", "stray"].into_iter().filter_map(|key| tree[key].as_array()).flatten();
    // A bucket's id is negative.
    let osd_id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    let present = nodes().filter(|node| node["status"] != "destroyed");
    let mut osds: BTreeMap<_, _> =
        present.filter_map(|node| Some((osd_id(&node["id"])?, None))).collect();
    for host in nodes().filter(|node| node["type"] == "host") {
        for osd in host["children"].as_array().into_iter().flatten().filter_map(osd_id) {
            osds.entry(osd).and_modify(|name| *name = host["name"].as_str().map(String::from));
        }
    }
    osds
}

/// Compares each OSD's latency with that of the nearest quarter.
fn judge_latencies(rows: &mut [Row]) {
    let minima = rows.iter().filter_map(|row| Some(row.figures.latency?.min));
    let Some(usual) = quantile(minima, 0.25) else { return };
    for row in rows.iter_mut().filter(|row| row.fault.is_none()) {
        row.fault = row.figures.latency.and_then(|latency| latency.fault(usual));
    }
}
