//! One run: connect, fill, measure, clean up.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use indicatif::{ProgressBar, ProgressStyle};
use osd_net::cluster::Monitor;
use osd_net::{Config, Connection, EntityType, Messenger, Network};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{Notify, watch};

use super::lane::{Lane, Phase, Schedule, VARIANTS};
use super::report::Report;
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

/// Whether the user has asked to stop.
pub struct Stop(watch::Receiver<bool>);

impl Stop {
    pub fn new() -> std::io::Result<Self> {
        let (signal, (ask, asked)) = (crate::cli::stop_signal()?, watch::channel(false));
        tokio::spawn(async move {
            signal.await;
            ask.send_replace(true);
        });
        Ok(Self(asked))
    }

    pub fn is_asked(&self) -> bool {
        *self.0.borrow()
    }

    async fn asked(&self) {
        let _ = self.0.clone().wait_for(|asked| *asked).await;
    }
}

struct Run<'a> {
    clients: Vec<Client>,
    content: Bytes,
    done: Arc<Notify>,
    stop: &'a Stop,
}

pub async fn run(
    mut config: Config,
    aims: &[Aim],
    workload: Workload,
    stop: &Stop,
) -> anyhow::Result<Report> {
    // The depth bounds the queue, which must then never be what refuses a request.
    let in_flight = u64::from(workload.depth) * (workload.size as u64 + 1024);
    config.set("ms_send_queue_bytes", &(2 * in_flight).clamp(64 << 20, 1 << 40).to_string())?;
    let (network, done) = (Network::new(&config)?, Arc::new(Notify::new()));
    // It is kept, since it renews our tickets.
    let mut monitor = None;
    let clients = tokio::select! {
        connected = connect(&network, aims, workload, &done, &mut monitor) => connected?,
        () = stop.asked() => anyhow::bail!("interrupted"),
    };
    let mut content = clients[0].connection.buffer(workload.size + VARIANTS);
    fastrand::fill(&mut content);
    let run = Run { clients, content: content.into(), done, stop };

    if workload.op != Operation::Write {
        run.phase(|_| Phase::Fill, |_| ()).await;
    }
    if !workload.warmup.is_zero() {
        run.measure(
            &Workload { ops: None, seconds: workload.warmup, ..workload },
            Instant::now(),
            "warming up",
        )
        .await;
        run.clients.iter().for_each(|client| client.lane.end_warmup());
    }
    let (start, cpu_before) = (Instant::now(), cpu_time());
    run.measure(&workload, start, "ops").await;
    let cpu = cpu_time() - cpu_before;
    run.phase(|_| Phase::Clean, |_| ()).await;

    let lanes: Vec<_> = run.clients.iter().map(|it| (&it.connection, it.lane.tally())).collect();
    let report = Report::new(&workload, &lanes, start, cpu);
    for client in &run.clients {
        client.messenger.shutdown().await;
    }
    Ok(report)
}

async fn connect(
    network: &Network,
    aims: &[Aim],
    workload: Workload,
    done: &Arc<Notify>,
    monitor: &mut Option<Monitor>,
) -> anyhow::Result<Vec<Client>> {
    let mut clients = Vec::new();
    for aim in aims {
        let mut target = Target::find(network, aim.clone(), monitor).await?;
        for _ in 0..workload.connections {
            let mut objects = Vec::new();
            for _ in 0..workload.depth {
                objects.push(target.object().await?);
            }
            let lane = Arc::new(Lane::new(workload, clients.len() as u32, objects, done.clone()));
            let (messenger, addr) =
                (network.messenger(target.name).build(lane.clone()), target.addr);
            let connection = messenger.connect(EntityType::OSD, addr).await;
            let connection = connection.with_context(|| format!("cannot connect to {addr}"))?;
            clients.push(Client { messenger, connection, lane });
        }
    }
    Ok(clients)
}

/// A lane's share of the operations. At a fixed rate the lanes take turns.
fn schedule(workload: &Workload, (lane, lanes): (u64, u64), start: Instant) -> Schedule {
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
    async fn measure(&self, workload: &Workload, start: Instant, what: &str) {
        if self.stop.is_asked() {
            return;
        }
        let (bar, lanes) = (progress_bar(workload), self.clients.len() as u64);
        let show = |ops| {
            bar.set_position(if workload.ops.is_some() {
                ops
            } else {
                start.elapsed().as_millis() as u64
            });
            bar.set_message(format!("{ops} {what}"));
        };
        self.phase(|lane| Phase::Measure(schedule(workload, (lane, lanes), start)), show).await;
        bar.finish_and_clear();
    }

    /// A phase that begins after the user has asked to stop is the cleaning up, and runs whole.
    async fn phase(&self, phase_of: impl Fn(u64) -> Phase, show_progress: impl Fn(u64)) {
        for (client, n) in self.clients.iter().zip(0..) {
            client.lane.begin(phase_of(n), &self.content, &client.connection);
        }
        let mut ticks = tokio::time::interval(TICK);
        let mut heeds_stop = !self.stop.is_asked();
        loop {
            let due = self.clients.iter().filter_map(|it| it.lane.tick(&it.connection)).min();
            if self.clients.iter().all(|client| client.lane.is_done()) {
                return;
            }
            tokio::select! {
                biased;
                () = self.stop.asked(), if heeds_stop => {
                    heeds_stop = false;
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
