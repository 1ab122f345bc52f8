//! `osd-netctl survey`, which measures the path from this host to every OSD of a cluster.

pub(super) mod measure;
mod report;
pub(super) mod targets;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use osd_net::cluster::{Monitor, fetch_config};
use osd_net::{Config, Network};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use self::measure::{Effort, Plan, measure};
use self::report::Row;
use self::targets::{NetworkKind, targets};
use crate::output::{Format, print_note};
use crate::probe::{FLOWS, Latency, Slots, quantile};

/// The paths start this far apart, so that only about thirty are measured at a time.
const MAX_STAGGER: Duration = Duration::from_millis(50);

/// The most pings show a loss of 2% on one member of four nearly every time. Paths that must start closer
/// together get fewer, so that all pings together keep to a rate.
pub(super) const PINGS: RangeInclusive<usize> = 100..=1500;
const PINGS_PER_SECOND: f64 = 30_000.0;

/// Logs in to the cluster, with the options that its monitors keep.
pub(super) async fn connect(config: &Config) -> anyhow::Result<(Network, Monitor)> {
    let network = Network::new(&fetch_config(config).await?)?;
    let monitor = Monitor::connect(&network).await?;
    Ok((network, monitor))
}

/// Prints a verdict for each OSD within `time_limit`, and fails unless all are `ok`.
pub(super) async fn run(
    config: &Config,
    time_limit: Duration,
    format: Format,
) -> anyhow::Result<()> {
    let deadline = Instant::now() + time_limit;
    crate::cli::raise_file_limit();
    // The monitors' own error says more than this deadline would, so it must come first.
    let config =
        config.clone().with("client_mount_timeout", &(time_limit / 2).as_secs_f64().to_string())?;
    let connected = timeout_at(deadline, connect(&config)).await;
    let (network, monitor) =
        connected.context("the monitors have not answered within --timeout")??;
    let targets = targets(&monitor.osd_map(), network.config());
    let osds = targets.iter().filter(|it| it.network == NetworkKind::Public).count();
    ensure!(osds > 0, "the cluster has no OSD");
    print_note(format_args!("osd-netctl: measuring {osds} OSDs"));

    // The last path still gets half of the time.
    let stagger = MAX_STAGGER
        .min(deadline.saturating_duration_since(Instant::now()) / 2 / targets.len() as u32);
    let pings =
        ((stagger.as_secs_f64() * PINGS_PER_SECOND) as usize).clamp(*PINGS.start(), *PINGS.end());
    let effort = Effort { flows: FLOWS, pings, is_thorough: true };
    let (mut slots, mut tasks) = (HashMap::<_, Slots>::new(), JoinSet::new());
    for (target, index) in targets.into_iter().zip(0..) {
        let (network, slots) = (network.clone(), slots.entry(target.ip()).or_default().clone());
        let plan = Plan { network, client_name: monitor.client_name(), effort, slots, deadline };
        tasks.spawn(async move {
            tokio::time::sleep(stagger * index).await;
            let (figures, fault) = measure(&plan, &target).await;
            Row { target, figures, fault }
        });
    }
    let mut rows = tasks.join_all().await;
    judge_latencies(&mut rows);
    rows.sort_by_key(|Row { target, .. }| (target.host.clone(), target.osd, target.network));
    format.print(&report::to_json(&rows), || report::to_text(&rows))?;
    match report::by_osd(&rows).filter(|rows| rows.iter().any(|row| row.fault.is_some())).count() {
        0 => Ok(()),
        bad => bail!("{bad} of {osds} OSDs are not ok"),
    }
}

/// Returns the shortest round trip of the nearest quarter of some paths.
pub(super) fn usual_latency(latencies: impl Iterator<Item = Latency>) -> Option<f64> {
    quantile(latencies.map(|it| it.min), 0.25)
}

/// Compares each path's latency with the usual one on its network.
fn judge_latencies(rows: &mut [Row]) {
    for network in [NetworkKind::Public, NetworkKind::Cluster] {
        let usual = usual_latency(
            rows.iter()
                .filter(|it| it.target.network == network)
                .filter_map(|it| it.figures.latency),
        );
        for row in
            rows.iter_mut().filter(|row| row.target.network == network && row.fault.is_none())
        {
            row.fault =
                row.figures.latency.zip(usual).and_then(|(latency, usual)| latency.fault(usual));
        }
    }
}
