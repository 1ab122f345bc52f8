//! One run of one workload: connect, fill the objects, warm up, measure, look for suspects, and clean up.

use std::time::Duration;

use osd_net::{Config, Network};
use rustix::time::{ClockId, clock_gettime};

use super::crew::Crew;
use super::load::{self, Access, Lane, Leftovers, Link, Patience, Phase};
use super::pool::{Diagnosis, Findings, Lease};
use super::results::{Figures, Report, Setting};
use super::stats::Stats;
use super::stop::StopFlag;
use super::target::{TargetSpec, Targets};
use super::workload::{Operation, Workload};

/// This many objects are removed at a time on a connection to an address.
const REMOVAL_DEPTH: usize = 32;

struct Run<'a> {
    targets: &'a Targets,
    workload: &'a Workload,
    patience: Patience,
}

/// Runs `workload` against all the targets at once. A host that only takes part in another's job has its own figures
/// for a report.
///
/// # Errors
///
/// Fails if a target cannot be found or reached, or if `stop` is set before all are connected. Nothing has been written
/// then. Operations that fail are counted in the report instead.
pub(super) async fn run(
    mut config: Config,
    spec: &TargetSpec,
    workload: &Workload,
    stop: &StopFlag,
    crew: &Crew,
) -> anyhow::Result<Report> {
    // `--depth` already bounds the send queue, so its own limit need not hold a request back. The memory budget
    // follows that limit, so no reply has to wait for another.
    let largest =
        workload.sizes().iter().map(|it| workload.object_len(it.size) as u64).max().unwrap_or(0);
    let twice_in_flight = (2 * u64::from(workload.depth))
        .saturating_mul(spec.generators(workload))
        .saturating_mul(largest + 1024);
    config.set("ms_send_queue_bytes", &twice_in_flight.clamp(64 << 20, 1 << 40).to_string())?;
    let network = Network::new(&config)?;
    let targets = tokio::select! {
        connected = Targets::connect(&network, spec, workload, crew.size()) => connected?,
        () = stop.wait() => anyhow::bail!("interrupted"),
    };
    let run = Run {
        targets: &targets,
        workload,
        patience: Patience::new(workload.timeout, targets.pool.is_some(), stop),
    };
    let lease = targets.pool.as_ref().map(|access| Lease::begin(&network, access, targets.run));

    let mut figures = run.measure(crew).await;
    let clients = crew.exchange(&mut figures).await;
    let is_judged = matches!(spec, TargetSpec::Pool(_)) && crew.is_first();
    let findings =
        if is_judged { run.find_suspects(&figures.stats, crew.size()).await } else { None };
    crew.release();
    let leftovers = run.remove_objects(lease).await;

    let setting =
        Setting { workload, spec, connections: &targets.connections, pool: targets.pool.as_ref() };
    let mut report = Report::new(&setting, figures, &clients);
    (report.details.findings, report.details.leftovers) = (findings, leftovers);
    Ok(report)
}

impl Run<'_> {
    /// Fills the objects, warms up, and measures. After an error in one of the first two, nothing is measured.
    async fn measure(&self, crew: &Crew) -> Figures {
        let mut prepared = Stats::new(self.targets.connections.len());
        if self.workload.operation() != Operation::Write {
            self.fill(&mut prepared).await;
        }
        crew.wait_for_all().await;
        let access = Access::Mix {
            read_percent: self.workload.read_percent(),
            verifies: self.workload.verify,
        };
        let phase = |workload, label| Phase { workload, access, patience: &self.patience, label };
        let mut warmup = self.workload.clone();
        (warmup.ops, warmup.seconds, warmup.interval) = (None, warmup.warmup, Some(Duration::ZERO));
        if !warmup.seconds.is_zero() && prepared.total().errors() == 0 {
            prepared.keep_errors_of(&phase(&warmup, "warming up").run(&self.targets.sources).await);
        }
        let cpu_before = cpu_time();
        let stats = match prepared.total().errors() {
            0 => phase(self.workload, "ops").run(&self.targets.sources).await,
            _ => prepared,
        };
        Figures { stats, cpu_seconds: (cpu_time() - cpu_before).as_secs_f64() }
    }

    async fn fill(&self, stats: &mut Stats) {
        for (target, stats) in stats.targets.iter_mut().enumerate() {
            let sources = Vec::from_iter(
                self.targets.sources.iter().filter(|source| source.target == target),
            );
            let lanes = sources.iter().flat_map(|source| {
                let objects = Vec::from_iter(
                    source.blocks.lock().objects().map(|(object, data)| (object.clone(), data)),
                );
                Lane::deal(&source.link, objects, self.workload.depth as usize)
            });
            if let Err(why) =
                load::fill(&Vec::from_iter(lanes), sources[0].writes_whole_objects, &self.patience)
                    .await
            {
                return stats.add_error(why);
            }
        }
    }

    async fn find_suspects(&self, stats: &Stats, hosts: u64) -> Option<Findings> {
        let Targets { pool, sources, content, .. } = self.targets;
        let (workload, patience, may_load) =
            (self.workload, &self.patience, stats.total().errors() == 0);
        let total_depth = workload.depth * hosts as u32;
        let diagnosis = Diagnosis {
            access: pool.as_ref()?,
            source: &sources[0],
            content,
            workload,
            patience,
            total_depth,
            may_load,
        };
        Some(diagnosis.run(&stats.evidence).await)
    }

    async fn remove_objects(&self, lease: Option<Lease>) -> Leftovers {
        let mut lanes = Vec::new();
        for source in &self.targets.sources {
            let blocks = source.blocks.lock();
            let written =
                blocks.objects().map(|(object, _)| object).filter(|object| object.may_exist());
            lanes.extend(match &self.targets.pool {
                Some(access) => access.removal_lanes(&source.link, written),
                None => Lane::deal(
                    &source.link,
                    written.map(|object| (object.clone(), ())).collect(),
                    REMOVAL_DEPTH,
                ),
            });
        }
        let direct_clients = || {
            self.targets.sources.iter().filter_map(|it| {
                if let Link::Direct(client) = &it.link { Some(client) } else { None }
            })
        };
        direct_clients().for_each(|client| client.reconnect());
        if let Some(lease) = lease {
            lanes.push(lease.end().await);
        }
        let leftovers = load::remove(&lanes, &self.patience).await;
        // A connection that has answered nothing would not answer its closing either.
        for client in direct_clients().filter(|_| leftovers.objects_left == 0) {
            client.shutdown().await;
        }
        leftovers
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
