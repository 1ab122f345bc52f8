//! The `msgr-worker-N` threads. Each runs a single-threaded tokio runtime.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::budget::{Budget, BudgetView};
use super::spin;
use super::thread::{self, Name, Thread};
use crate::perf::activity::Activity;
use crate::perf::{self, Shard, Stat};
use crate::types::chunks;

/// A worker frees the chunks that a burst has left at this interval.
const TRIM_INTERVAL: Duration = Duration::from_secs(5);

/// The `msgr-worker-N` threads, which a process's messengers share.
/// They are joined when the last clone is dropped.
#[derive(Clone)]
pub struct Workers {
    pub(super) spawner: Spawner,
    pub(super) budget: Arc<Budget>,
    _threads: Arc<[Running]>,
}

/// The fields drop in order, so the thread is told to stop before it is joined.
struct Running {
    _stop: oneshot::Sender<()>,
    _thread: Thread,
}

impl Workers {
    /// The default of `ms_memory_budget`.
    pub const DEFAULT_MEMORY_BUDGET: usize = 1 << 30;

    /// Starts `count` workers, and at least one. They are pinned to `cpus` in turn, if any are
    /// given.
    ///
    /// # Errors
    ///
    /// Fails if a thread or its runtime cannot be started, or if a CPU cannot be used.
    pub fn start(count: usize, cpus: &[usize]) -> io::Result<Self> {
        Self::start_counting(count, cpus, true)
    }

    /// Does the same as [`start`](Self::start). Workers without `counts` keep no counters, which
    /// lets a benchmark measure what counting costs.
    pub fn start_counting(count: usize, cpus: &[usize], counts: bool) -> io::Result<Self> {
        let mut cpus = cpus.iter().copied().cycle();
        let started: Vec<_> =
            (0..count.max(1)).map(|_| start_one(cpus.next(), counts)).collect::<io::Result<_>>()?;
        let (workers, threads): (Vec<_>, Vec<_>) = started.into_iter().unzip();
        let budget = Budget::new(Self::DEFAULT_MEMORY_BUDGET);
        Ok(Self { spawner: Spawner(workers.into()), budget, _threads: threads.into() })
    }

    /// Sets `ms_memory_budget`, for the messengers that are made on these workers from now on.
    #[must_use]
    pub fn with_memory_budget(self, bytes: usize) -> Self {
        Self { budget: Budget::new(bytes), ..self }
    }

    /// Returns a view of the memory budget.
    pub fn budget(&self) -> BudgetView {
        BudgetView(self.budget.clone())
    }

    /// Returns a view of each worker. The views do not keep the threads alive.
    pub fn views(&self) -> Vec<WorkerView> {
        self.spawner.0.iter().map(|worker| worker.view.clone()).collect()
    }

    /// Runs a task on a worker. The task can use timers, whatever runtime its caller has.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.spawner.runtime().spawn(task)
    }
}

fn start_one(cpu: Option<usize>, counts: bool) -> io::Result<(Worker, Running)> {
    let (stop, stopped) = oneshot::channel();
    let (report, started) = std::sync::mpsc::channel();
    let shard = Shard::new();
    let current_shard = counts.then(|| shard.clone());
    let thread = thread::spawn(Name::Numbered("msgr-worker"), "worker", move || {
        current_shard.into_iter().for_each(Shard::set_current);
        // The runtime is built on this thread. If the caller built it and the spawn failed, it
        // would be dropped inside the embedder's runtime, which panics.
        match cpu.map_or(Ok(()), thread::pin_to).and_then(|()| thread::build_runtime()) {
            Ok(runtime) => {
                let _ = report.send(Ok(runtime.handle().clone()));
                runtime.spawn(spin::run());
                runtime.spawn(trim_chunks());
                let _ = runtime.block_on(stopped);
            }
            Err(error) => _ = report.send(Err(error)),
        }
    })?;
    let (runtime, sessions) = (started.recv().map_err(io::Error::other)??, Arc::new(()));
    let view =
        WorkerView { shard, activity: thread.activity(), sessions: Arc::downgrade(&sessions) };
    Ok((Worker { runtime, sessions, view }, Running { _stop: stop, _thread: thread }))
}

async fn trim_chunks() {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        chunks::trim();
    }
}

/// The state of a worker that any thread can read.
#[derive(Clone)]
pub struct WorkerView {
    /// The worker's counters.
    pub shard: Arc<Shard>,
    /// The worker's current activity.
    pub activity: Arc<Activity>,
    sessions: Weak<()>,
}

impl WorkerView {
    /// Returns how many sessions run on the worker.
    pub fn sessions(&self) -> u64 {
        self.sessions.strong_count().saturating_sub(1) as u64
    }
}

/// Starts tasks on the workers, without keeping their threads alive.
#[derive(Clone)]
pub(super) struct Spawner(Arc<[Worker]>);

struct Worker {
    runtime: Handle,
    /// Each of the worker's sessions holds a clone, so the reference count is their number.
    sessions: Arc<()>,
    view: WorkerView,
}

impl Spawner {
    /// Returns the runtime of the worker with the fewest sessions.
    pub(super) fn runtime(&self) -> &Handle {
        &self.least_busy().runtime
    }

    /// Runs a session's task on the worker with the fewest sessions. The task stays there.
    pub(super) fn spawn_session(&self, task: impl Future<Output = ()> + Send + 'static) {
        let worker = self.least_busy();
        let counted = worker.sessions.clone();
        // The task is boxed, or the async block would have room for it twice.
        let task = Box::pin(task);
        worker.runtime.spawn(async move {
            perf::add(Stat::CreatedConnections, 1);
            task.await;
            drop(counted);
        });
    }

    fn least_busy(&self) -> &Worker {
        let load = |worker: &&Worker| Arc::strong_count(&worker.sessions);
        self.0.iter().min_by_key(load).unwrap_or(&self.0[0])
    }
}
