//! `osd-netctl watch`, which surveys a cluster for as long as it runs.
//!
//! Every path gets a *glance* in turn, which is a few pings. One that finds anything amiss earns the path *looks*, each
//! of which is a whole survey of it. Only looks make a verdict bad, or good again. Each of the two has a fixed rate.
//!
//! | Module | Job |
//! | --- | --- |
//! | `paths` | Follows the map, and decides which path is measured when. |
//! | `judge` | Turns a path's measurements into a verdict that does not flap. |
//! | `metrics` | Renders the paths for Prometheus. |

mod judge;
mod metrics;
mod paths;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use osd_net::cluster::{ClusterError, ClusterErrorKind, Monitor};
use osd_net::{Config, Network};
use parking_lot::Mutex;
use tokio::task::{JoinError, JoinHandle, JoinSet};
use tokio::time::{Instant, MissedTickBehavior};

use self::paths::Paths;
use super::survey;
use super::survey::measure::{Plan, measure};
use super::survey::targets::targets;
use crate::probe::{Fault, Verdict};
use crate::table::printable;
use crate::{cli, prometheus};

const TICK: Duration = Duration::from_millis(100);

/// The paths are listed again this often even without a new map, since this host's own networks may change.
const RELIST_INTERVAL: Duration = Duration::from_secs(60);

/// A measurement ends within this time.
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// At the start, the monitors get this many seconds before the log says that they do not answer.
const MOUNT_TIMEOUT: &str = "30";

#[derive(Default)]
struct State {
    paths: Paths,
    has_monitor: bool,
    epoch: u32,
}

/// Watches until SIGTERM or SIGINT.
pub(super) async fn run(
    config: &Config,
    prometheus_addr: Option<SocketAddr>,
) -> anyhow::Result<()> {
    let (stop, hangups) = (cli::stop_signal()?, cli::Hangups::catch()?);
    cli::raise_file_limit();
    let state = Arc::<Mutex<State>>::default();
    if let Some(addr) = prometheus_addr {
        let state = state.clone();
        tokio::spawn(prometheus::serve(prometheus::bind(addr).await?, move || {
            metrics::render(&state.lock())
        }));
    }
    // The probes run on the one worker that has their connections, so a ping wakes no other thread.
    let mut config =
        config.clone().with("ms_async_op_threads", "1")?.with("ms_async_spin", "false")?;
    config.set("client_mount_timeout", MOUNT_TIMEOUT)?;
    let watching = async {
        let (network, monitor) = connect(&config).await?;
        tokio::spawn(hangups.reload_keys(network.clone()));
        // If the task fails, the process ends, since its last verdicts must not be served for ever.
        let mut task =
            AbortOnDrop(network.workers()[0].spawn(watch(network.clone(), monitor, state)));
        Err((&mut task.0).await?.into())
    };
    tokio::select! {
        outcome = watching => outcome,
        () = stop => Ok(()),
    }
}

struct AbortOnDrop(JoinHandle<JoinError>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Waits for the monitors however long they take. Any other error is the operator's to mend.
async fn connect(config: &Config) -> anyhow::Result<(Network, Monitor)> {
    loop {
        match survey::connect(config).await {
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(|it: &ClusterError| it.kind() == ClusterErrorKind::TimedOut) =>
            {
                tracing::warn!("{error}");
            }
            outcome => return outcome,
        }
    }
}

/// Runs until a probe panics.
async fn watch(network: Network, monitor: Monitor, shared: Arc<Mutex<State>>) -> JoinError {
    let (mut ticks, mut listed_at) = (tokio::time::interval(TICK), Instant::now());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut probes = JoinSet::new();
    loop {
        ticks.tick().await;
        let (now, map, state) = (Instant::now(), monitor.osd_map(), &mut *shared.lock());
        if std::mem::replace(&mut state.has_monitor, monitor.is_connected()) && !state.has_monitor {
            tracing::info!("no monitor answers, so the OSD map may grow stale");
        }
        let mut changes = Vec::new();
        if std::mem::replace(&mut state.epoch, map.epoch()) != map.epoch()
            || now >= listed_at + RELIST_INTERVAL
        {
            changes = state.paths.follow(targets(&map, network.config()), now);
            listed_at = now;
        }
        while let Some(ended) = probes.try_join_next() {
            let (probe, (figures, fault)) = match ended {
                Ok(outcome) => outcome,
                Err(error) => return error,
            };
            // Without monitors our ticket expires, and that is no fault of a path.
            let fault: Option<Fault> = fault;
            let is_ours =
                !state.has_monitor && Fault::verdict_of(fault.as_ref()) == Verdict::Refused;
            changes.extend(state.paths.finish(&probe, (!is_ours).then_some((figures, fault)), now));
        }
        changes.iter().for_each(|change| tracing::warn!("{}", printable(change)));
        for probe in state.paths.take_due(now) {
            let (network, client_name, slots) =
                (network.clone(), monitor.client_name(), probe.slots.clone());
            let plan = Plan {
                network,
                client_name,
                effort: probe.effort,
                slots,
                deadline: now + TIME_LIMIT,
            };
            probes.spawn(async move {
                let outcome = measure(&plan, &probe.target).await;
                (probe, outcome)
            });
        }
    }
}
