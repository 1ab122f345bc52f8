//! [`Phase`], which runs a generator for each source until all have ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::MissedTickBehavior;

use super::generator::{Access, Common, Generator, Source};
use super::schedule::Schedule;
use super::watchdog::{Patience, TICK};
use crate::bench::progress::LoadProgress;
use crate::bench::stats::Stats;
use crate::bench::workload::Workload;

/// A wait for a due time that is this near uses a blocking sleep, because tokio's timers have a
/// resolution of one millisecond.
const BLOCKING_SLEEP_THRESHOLD: Duration = Duration::from_millis(2);

/// After a stop signal, the operations in flight get this long to finish.
const STOP_GRACE: Duration = Duration::from_secs(1);

/// A tick that is this late shows that the process was stopped, as by Ctrl-Z. It is half of what counts as a stall.
const FREEZE: Duration = Duration::from_millis(500);

/// One stretch of load: a warm-up, the measurement, or a second look at a suspect.
pub(in crate::bench) struct Phase<'a> {
    pub(in crate::bench) workload: &'a Workload,
    pub(in crate::bench) access: Access,
    pub(in crate::bench) patience: &'a Patience,
    /// What the progress bar calls the operations.
    pub(in crate::bench) label: &'a str,
}

impl Phase<'_> {
    pub(in crate::bench) async fn run(&self, sources: &[Arc<Source>]) -> Stats {
        let (workload, stop, start) = (self.workload, &self.patience.stop, Instant::now());
        let mut stats = Stats::new(sources.iter().map(|it| it.target + 1).max().unwrap_or(0));
        if stop.is_set() {
            return stats;
        }
        let mut progress = LoadProgress::new(workload, start, &mut stats);
        let (access, depth) = (self.access, workload.depth as usize);
        let common = Arc::new(Common {
            access,
            depth,
            start,
            stats: stats.into(),
            wake_main: Notify::new(),
        });
        let generator = |(source, index): (&Arc<Source>, u64)| {
            let schedule = Schedule::new(workload, (index, sources.len() as u64), start);
            Generator::new(source.clone(), schedule, common.clone())
        };
        let generators = Vec::from_iter(sources.iter().zip(0..).map(generator));
        let mut watchdogs = Vec::from_iter(generators.iter().map(|_| self.patience.watchdog()));

        let (mut ticks, mut stopped_at) = (tokio::time::interval(TICK), None::<Instant>);
        let mut was_frozen = false;
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let due = generators.iter().filter_map(Generator::start_due_operations).min();
            if generators.iter().all(|generator| generator.has_ended()) {
                break;
            }
            tokio::select! {
                biased;
                () = stop.wait(), if stopped_at.is_none() => {
                    stopped_at = Some(Instant::now());
                    generators.iter().for_each(|generator| generator.stop());
                }
                tick = ticks.tick() => {
                    // No OSD is to blame for the time in which this process did not run.
                    if tick.elapsed() > FREEZE {
                        was_frozen = true;
                        watchdogs.fill_with(|| self.patience.watchdog());
                    }
                    for (generator, watchdog) in generators.iter().zip(&mut watchdogs) {
                        let failure = watchdog.check(generator.progress(), || generator.waits_for()).err();
                        if failure.is_some() || stopped_at.is_some_and(|at| at.elapsed() > STOP_GRACE) {
                            generator.give_up(failure);
                        }
                    }
                    progress.show(self.label, &common.stats);
                }
                () = common.wake_main.notified() => {}
                () = sleep_until(due) => {}
            }
        }
        let mut stats = std::mem::take(&mut *common.stats.lock());
        // A target that has failed early is measured for as long as the others, or its rate would be that of its good time.
        for target in stats.targets.iter_mut().filter(|target| target.errors() > 0) {
            target.seconds = target.seconds.max(start.elapsed().as_secs_f64());
        }
        if was_frozen {
            stats.evidence.forget_stalls();
        }
        stats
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
