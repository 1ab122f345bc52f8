//! One run of one workload: connect, fill the objects, warm up, measure and clean up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use osd_net::cluster::Monitor;
use osd_net::{Config, Connection, EntityType, Messenger, Network};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{Notify, watch};

use super::content::random_bytes;
use super::load::{CONTENT_OFFSETS, LoadGenerator, Phase, Schedule};
use super::progress::LoadProgress;
use super::report::Report;
use super::stats::Stats;
use super::target::{Target, TargetSpec};
use super::workload::{Operation, Workload};

/// How often the progress bar is updated and `--timeout` is checked.
const TICK: Duration = Duration::from_millis(100);

/// A wait for a due time that is this near uses a blocking sleep, because tokio's timers have a
/// resolution of one millisecond.
const BLOCKING_SLEEP_THRESHOLD: Duration = Duration::from_millis(2);

/// One connection. A messenger keeps only one session for each address, so every connection needs a
/// messenger of its own.
struct Client {
    messenger: Arc<dyn Messenger>,
    connection: Connection,
    generator: Arc<LoadGenerator>,
}

/// A flag that the first SIGINT or SIGTERM sets.
pub(super) struct StopFlag(watch::Receiver<bool>);

impl StopFlag {
    pub(super) fn new() -> std::io::Result<Self> {
        let (signal, (sender, receiver)) = (crate::cli::stop_signal()?, watch::channel(false));
        tokio::spawn(async move {
            signal.await;
            sender.send_replace(true);
        });
        Ok(Self(receiver))
    }

    pub(super) fn is_set(&self) -> bool {
        *self.0.borrow()
    }

    pub(super) async fn wait(&self) {
        let _ = self.0.clone().wait_for(|is_set| *is_set).await;
    }
}

struct Run<'a> {
    clients: Vec<Client>,
    content: Bytes,
    wake_main: Arc<Notify>,
    stop: &'a StopFlag,
}

/// Runs `workload` against all the targets at once.
///
/// # Errors
///
/// Fails if a target cannot be found or reached, or if `stop` is set before all are connected.
/// Operations that fail are counted in the report instead.
pub(super) async fn run(
    mut config: Config,
    specs: &[TargetSpec],
    workload: Workload,
    stop: &StopFlag,
) -> anyhow::Result<Report> {
    // `--depth` already bounds the send queue. Make the queue's own limit large enough that it
    // never refuses a request. The memory budget follows it, so no reply has to wait for another.
    let requests = u64::from(workload.depth) * u64::from(workload.connections) * specs.len() as u64;
    let twice_in_flight = (2 * requests).saturating_mul(workload.size as u64 + 1024);
    config.set("ms_send_queue_bytes", &twice_in_flight.clamp(64 << 20, 1 << 40).to_string())?;
    let (network, wake_main) = (Network::new(&config)?, Arc::new(Notify::new()));
    // The monitor client must live for the whole run, because it renews the cephx tickets.
    let mut monitor = None;
    let clients = tokio::select! {
        connected = connect(&network, specs, workload, &wake_main, &mut monitor) => connected?,
        () = stop.wait() => anyhow::bail!("interrupted"),
    };
    let content = random_bytes(&clients[0].connection, workload.size + CONTENT_OFFSETS);
    let run = Run { clients, content, wake_main, stop };

    if workload.op != Operation::Write {
        run.phase(|_| Phase::Fill, |_| ()).await;
    }
    if !workload.warmup.is_zero() {
        run.measure(
            &Workload {
                ops: None,
                seconds: workload.warmup,
                interval: Some(Duration::ZERO),
                ..workload
            },
            Instant::now(),
            "warming up",
        )
        .await;
        run.clients.iter().for_each(|client| client.generator.end_warmup());
    }
    let (start, cpu_before) = (Instant::now(), cpu_time());
    run.measure(&workload, start, "ops").await;
    let cpu = cpu_time() - cpu_before;
    run.phase(|_| Phase::Cleanup, |_| ()).await;

    let per_connection: Vec<_> =
        run.clients.iter().map(|it| (&it.connection, it.generator.stats())).collect();
    let report = Report::new(&workload, &per_connection, start, cpu);
    for client in &run.clients {
        client.messenger.shutdown().await;
    }
    Ok(report)
}

async fn connect(
    network: &Network,
    specs: &[TargetSpec],
    workload: Workload,
    wake_main: &Arc<Notify>,
    monitor: &mut Option<Monitor>,
) -> anyhow::Result<Vec<Client>> {
    let mut clients = Vec::new();
    for spec in specs {
        let mut target = Target::resolve(network, spec.clone(), monitor).await?;
        for _ in 0..workload.connections {
            let mut objects = Vec::new();
            for _ in 0..workload.depth {
                objects.push(target.new_object()?);
            }
            let generator = Arc::new(LoadGenerator::new(
                workload,
                clients.len() as u32,
                objects,
                wake_main.clone(),
            ));
            let (messenger, addr) =
                (network.messenger(target.client_name()).build(generator.clone()), target.addr);
            let connection = messenger.connect(EntityType::OSD, addr).await;
            let connection = connection.with_context(|| format!("cannot connect to {addr}"))?;
            clients.push(Client { messenger, connection, generator });
        }
    }
    Ok(clients)
}

/// Returns one generator's share of the operations. At a fixed rate, the generators' start times
/// are staggered so that they take turns.
fn schedule(workload: &Workload, (index, total): (u64, u64), start: Instant) -> Schedule {
    Schedule {
        start: start
            + workload
                .rate
                .map_or(Duration::ZERO, |rate| Duration::from_secs_f64(index as f64 / rate)),
        count: workload.ops.map_or(u64::MAX, |ops| ops / total + u64::from(index < ops % total)),
        until: workload.ops.is_none().then(|| start + workload.seconds),
        interval: workload.rate.map(|rate| total as f64 / rate),
    }
}

impl Run<'_> {
    async fn measure(&self, workload: &Workload, start: Instant, what: &str) {
        if self.stop.is_set() {
            return;
        }
        let (mut progress, total) = (LoadProgress::new(workload, start), self.clients.len() as u64);
        let stats =
            || self.clients.iter().map(|it| it.generator.stats()).fold(Stats::new(), Stats::merge);
        let show = |ops| progress.show(ops, what, stats);
        self.phase(|index| Phase::Measure(schedule(workload, (index, total), start)), show).await;
    }

    /// Runs one phase on every connection, to its end. A stop signal cuts the phase short, unless
    /// the signal came before the phase began: the cleanup must still run in full.
    async fn phase(&self, phase_of: impl Fn(u64) -> Phase, mut show_progress: impl FnMut(u64)) {
        for (client, n) in self.clients.iter().zip(0..) {
            client.generator.begin(phase_of(n), &self.content, &client.connection);
        }
        let mut ticks = tokio::time::interval(TICK);
        let mut watches_stop = !self.stop.is_set();
        loop {
            let due = self.clients.iter().filter_map(|it| it.generator.tick(&it.connection)).min();
            if self.clients.iter().all(|client| client.generator.is_done()) {
                return;
            }
            tokio::select! {
                biased;
                () = self.stop.wait(), if watches_stop => {
                    watches_stop = false;
                    self.clients.iter().for_each(|client| client.generator.stop_issuing());
                }
                _ = ticks.tick() => show_progress(self.clients.iter().map(|it| it.generator.succeeded()).sum()),
                () = self.wake_main.notified() => {}
                () = sleep_until(due) => {}
            }
        }
    }
}

async fn sleep_until(due: Option<Instant>) {
    let Some(due) = due else { return std::future::pending().await };
    match due.saturating_duration_since(Instant::now()) {
        soon if soon <= BLOCKING_SLEEP_THRESHOLD => {
            std::thread::sleep(soon);
            tokio::task::yield_now().await;
        }
        later => tokio::time::sleep(later - BLOCKING_SLEEP_THRESHOLD).await,
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
