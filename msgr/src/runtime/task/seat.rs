//! A session's place on a worker. It measures the session's load, and finds a better worker for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::fairness::balance;
use crate::runtime::worker::Worker;
use crate::runtime::workers::Spawner;

/// A session that has taken less time than this is not worth a timer.
const MIN_BUSY: Duration = Duration::from_millis(2);

pub(super) struct Seat {
    pub worker: Worker,
    _counted: Arc<()>,
    /// The session's part of the worker's load.
    load: u32,
    /// The time that the session has taken since the latest check, and when it first took any.
    busy: Duration,
    busy_since: Option<Instant>,
}

impl Seat {
    pub(super) fn new(worker: Worker) -> Self {
        let (load, busy, busy_since) = Default::default();
        Self { _counted: worker.count_session(), worker, load, busy, busy_since }
    }

    /// Takes the session and its load to another worker.
    pub(super) fn move_to(&mut self, worker: Worker) {
        let load = self.load;
        *self = Self::new(worker);
        self.set_load(load);
    }

    #[inline]
    pub(super) fn record(&mut self, began: Instant, length: Duration) {
        self.busy += length;
        self.busy_since.get_or_insert(began);
    }

    pub(super) fn needs_check(&self) -> bool {
        self.load > 0 || self.busy >= MIN_BUSY
    }

    /// Runs the periodic check. Returns the worker that the session had better move to.
    pub(super) fn check(&mut self, workers: &Spawner, now: Instant) -> Option<Worker> {
        let (busy, since) = (std::mem::take(&mut self.busy), self.busy_since.unwrap_or(now));
        self.set_load(balance::next_load(self.load, busy, now.saturating_duration_since(since)));
        self.busy_since = (self.load > 0).then_some(now);
        let loads = workers.all().iter().map(Worker::load);
        let index = balance::better_worker(self.load, self.worker.load(), loads)?;
        Some(workers.all()[index].clone())
    }

    fn set_load(&mut self, load: u32) {
        self.worker.replace_load(std::mem::replace(&mut self.load, load), load);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.set_load(0);
    }
}
