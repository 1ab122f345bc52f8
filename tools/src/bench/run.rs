//! One run: connect, fill, measure, clean up.

use std::io::Write;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use indicatif::{ProgressBar, ProgressStyle};
use osd_net::{Config, Connection, EntityType, Messenger, Network};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

use super::lane::{Lane, Phase, Schedule, VARIANTS};
use super::report::Report;
use super::tally::Tally;
use super::target::{Aim, Target};
use super::{Operation, Workload};

const TICK: Duration = Duration::from_millis(100);

/// Closer than this, a fixed rate sleeps in the kernel. Tokio's timers count in milliseconds.
const FINE_SLEEP: Duration = Duration::from_millis(2);

/// A messenger has one session with an address, so each connection has its own.
struct Client {
    messenger: Arc<dyn Messenger>,
    connection: Connection,
    lane: Arc<Lane>,
}

struct Run<'a> {
    clients: Vec<Client>,
    content: Bytes,
    done: Arc<Notify>,
    /// `None` once the user has asked to stop.
    stop: Option<Pin<&'a mut dyn Future<Output = ()>>>,
}

pub async fn run(
    mut config: Config,
    aim: Aim,
    workload: Workload,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<Report> {
    // The depth bounds the queue, which must then never be what refuses a request.
    let in_flight = u64::from(workload.depth) * (workload.size as u64 + 1024);
    config.set("ms_send_queue_bytes", &(2 * in_flight).clamp(64 << 20, 1 << 40).to_string())?;
    let (network, done) = (Network::new(&config)?, Arc::new(Notify::new()));
    let mut stop = pin!(stop);
    // The target is kept, since its monitor client renews our tickets.
    let (target, clients) = tokio::select! {
        connected = connect(&network, aim, workload, &done) => connected?,
        () = &mut stop => anyhow::bail!("interrupted"),
    };
    let mut content = clients[0].connection.buffer(workload.size + VARIANTS);
    fastrand::fill(&mut content);
    let mut run = Run { clients, content: content.into(), done, stop: Some(stop) };

    if workload.op != Operation::Write {
        run.phase(|_| Phase::Fill, |_| ()).await;
    }
    let (start, cpu_before) = (Instant::now(), cpu_time());
    if run.stop.is_some() {
        let bar = progress_bar(&workload);
        let show = |ops| {
            bar.set_position(if workload.ops.is_some() {
                ops
            } else {
                start.elapsed().as_millis() as u64
            });
            bar.set_message(format!("{ops} ops"));
        };
        run.phase(|lane| Phase::Measure(schedule(&workload, lane, start)), show).await;
        bar.finish_and_clear();
    }
    let cpu = cpu_time() - cpu_before;
    let connections: Vec<_> = run.clients.iter().map(|client| &client.connection).collect();
    // If even one has fallen back, the figures are not those of RDMA.
    let slowest =
        connections.iter().find(|it| it.fallback_reason().is_some()).unwrap_or(&connections[0]);
    let (transport, mode, fallback) =
        (slowest.transport(), slowest.mode(), slowest.fallback_reason());
    if let Some(reason) = &fallback {
        note(format_args!("bench-osd: measured TCP, not RDMA: {reason}"));
    }

    run.phase(|_| Phase::Clean, |_| ()).await;
    let tally =
        run.clients.iter().map(|client| client.lane.tally()).fold(Tally::new(), Tally::merge);
    for client in &run.clients {
        client.messenger.shutdown().await;
    }
    Ok(Report::new(&workload, target.addr, tally, (start, cpu), (transport, mode, fallback)))
}

async fn connect(
    network: &Network,
    aim: Aim,
    workload: Workload,
    done: &Arc<Notify>,
) -> anyhow::Result<(Target, Vec<Client>)> {
    let (mut clients, mut target) = (Vec::new(), Target::find(network, aim).await?);
    let addr = target.addr;
    for n in 0..workload.connections {
        let mut objects = Vec::new();
        for _ in 0..workload.depth {
            objects.push(target.object().await?);
        }
        let lane = Arc::new(Lane::new(workload, n, objects, done.clone()));
        let messenger = network.messenger(target.name).build(lane.clone());
        let connection = messenger.connect(EntityType::OSD, addr).await;
        let connection = connection.with_context(|| format!("cannot connect to {addr}"))?;
        clients.push(Client { messenger, connection, lane });
    }
    Ok((target, clients))
}

/// A lane's share of the operations. At a fixed rate the lanes take turns.
fn schedule(workload: &Workload, lane: u64, start: Instant) -> Schedule {
    let lanes = u64::from(workload.connections);
    Schedule {
        start: start
            + workload
                .rate
                .map_or(Duration::ZERO, |rate| Duration::from_secs_f64(lane as f64 / rate)),
        count: workload.ops.map_or(u64::MAX, |ops| ops / lanes + u64::from(lane < ops % lanes)),
        until: workload.ops.is_none().then(|| start + workload.seconds),
        interval: workload.rate.map(|rate| lanes as f64 / rate),
    }
}

impl Run<'_> {
    async fn phase(&mut self, phase_of: impl Fn(u64) -> Phase, show_progress: impl Fn(u64)) {
        for (client, n) in self.clients.iter().zip(0..) {
            client.lane.begin(phase_of(n), &self.content, &client.connection);
        }
        let mut ticks = tokio::time::interval(TICK);
        loop {
            let due = self.clients.iter().filter_map(|it| it.lane.tick(&it.connection)).min();
            if self.clients.iter().all(|client| client.lane.is_done()) {
                return;
            }
            let stop = async {
                self.stop.as_mut()?.await;
                Some(())
            };
            tokio::select! {
                biased;
                Some(()) = stop => {
                    self.stop = None;
                    self.clients.iter().for_each(|client| client.lane.wind_down());
                }
                _ = ticks.tick() => show_progress(self.clients.iter().map(|it| it.lane.succeeded()).sum()),
                () = self.done.notified() => {}
                () = sleep_until(due) => {}
            }
        }
    }
}

async fn sleep_until(due: Option<Instant>) {
    let Some(due) = due else { return std::future::pending().await };
    match due.saturating_duration_since(Instant::now()) {
        soon if soon <= FINE_SLEEP => {
            std::thread::sleep(soon);
            tokio::task::yield_now().await;
        }
        later => tokio::time::sleep(later - FINE_SLEEP).await,
    }
}

/// It shows only on a terminal.
fn progress_bar(workload: &Workload) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:40} {percent:>3}%  {elapsed}  {msg}");
    let length = workload.ops.unwrap_or(workload.seconds.as_millis() as u64);
    ProgressBar::new(length).with_style(style.expect("a valid template"))
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// A line for the user that is no part of the result.
pub fn note(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stderr(), "{line}");
}
