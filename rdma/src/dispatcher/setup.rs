//! The `rdma-setup` thread. It makes the calls that can take milliseconds, so that neither a
//! worker nor the poller waits for them: opening devices, and making and ending queue pairs.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::task::Waker;
use std::time::{Duration, Instant};

use osd_net_msgr::Error;
use tokio::sync::oneshot;

use super::fleet::Fleet;
use crate::channel::Holdings;
use crate::device::{News, Stat};
use crate::verbs::Done;

/// A pair is destroyed after this long, whatever has or hasn't come.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);
/// How long a drained pair waits for the last-receive event, which some devices never send.
const LAST_RECEIVE_GRACE: Duration = Duration::from_millis(100);
const DRAIN_CHECK: Duration = Duration::from_millis(10);
const PRESENCE_CHECK: Duration = Duration::from_secs(2);

/// The way to give the thread work.
#[derive(Clone)]
pub(crate) struct Setup(Sender<Job>);

pub(super) enum Job {
    Run(Box<dyn FnOnce() + Send>),
    Retire(Box<Holdings>),
    Review,
    Stop,
}

impl Setup {
    pub(super) fn new() -> (Self, Receiver<Job>) {
        let (sender, jobs) = mpsc::channel();
        (Self(sender), jobs)
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (report, outcome) = oneshot::channel();
        self.send(Job::Run(Box::new(move || {
            if !report.is_closed() {
                let _ = report.send(work());
            }
        })));
        outcome.await.unwrap_or(Err(Error::Shutdown))
    }

    pub fn retire(&self, holdings: Holdings) {
        self.send(Job::Retire(Box::new(holdings)));
    }

    pub(super) fn review(&self) {
        self.send(Job::Review);
    }

    pub(super) fn stop(&self) {
        self.send(Job::Stop);
    }

    /// Once the thread has stopped, the job is dropped, which is safe for every kind.
    fn send(&self, job: Job) {
        let _ = self.0.send(job);
    }
}

pub(super) fn serve(jobs: &Receiver<Job>, fleet: &Fleet) {
    let mut draining: Vec<Draining> = Vec::new();
    let (mut stopping, mut checked) = (false, Instant::now());
    while !(stopping && draining.is_empty()) {
        match jobs.recv_timeout(if draining.is_empty() { PRESENCE_CHECK } else { DRAIN_CHECK }) {
            Ok(Job::Run(work)) => work(),
            Ok(Job::Retire(holdings)) => draining.push(Draining::new(holdings)),
            Ok(Job::Review) => fleet.review(),
            Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => stopping = true,
            Err(RecvTimeoutError::Timeout) => {}
        }
        draining.retain_mut(|pair| !pair.is_over());
        if checked.elapsed() >= PRESENCE_CHECK {
            checked = Instant::now();
            fleet.drop_missing();
        }
    }
}

/// A pair on its way out. Destroying it sooner could swallow completions, and with them buffers
/// of the shared receive queue.
struct Draining {
    holdings: Box<Holdings>,
    began: Instant,
    /// Whether there is anything to wait for.
    flushing: bool,
}

impl Draining {
    fn new(mut holdings: Box<Holdings>) -> Self {
        // The marker's post may fail while the flush works, so that is waited for either way.
        let flushing = holdings.connected && !holdings.device.is_lost();
        if flushing && let Err(error) = holdings.pair.drain() {
            tracing::debug!("cannot drain a queue pair: {error}");
        }
        Self { holdings, began: Instant::now(), flushing }
    }

    fn is_over(&mut self) -> bool {
        let Holdings { pair, inlet, device, .. } = &mut *self.holdings;
        let mut news = News::default();
        inlet.collect(&mut news, Waker::noop());
        for done in news.done {
            if let Done::Finished(receipt) | Done::Failed { receipt: Some(receipt), .. } = done {
                pair.finish(&receipt).for_each(drop);
            }
        }
        let waited = self.began.elapsed();
        let drained =
            pair.is_drained() && (inlet.saw_last_receive() || waited >= LAST_RECEIVE_GRACE);
        let over = drained || !self.flushing || device.is_lost();
        if !over && waited >= DRAIN_DEADLINE {
            device.stats.add(Stat::DrainTimeouts, 1);
        }
        let over = over || waited >= DRAIN_DEADLINE;
        if over {
            device.inlets.remove(&pair.number());
        }
        over
    }
}
