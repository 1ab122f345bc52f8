//! The `rdma-setup` thread. It makes the calls that can take milliseconds, so that neither a
//! worker nor the poller waits for them: opening devices, and making and ending queue pairs.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use osd_net_msgr::Error;
use osd_net_msgr::perf::activity::{self, Doing};
use osd_net_msgr::thread::{self, Name, Thread};
use tokio::sync::oneshot;

use super::drain::Draining;
use super::fleet::Fleet;
use crate::channel::Holdings;

const BUSY_CHECK: Duration = Duration::from_millis(10);
const IDLE_CHECK: Duration = Duration::from_secs(2);

/// How many calls may wait for the network at once.
const MOST_ASIDE: usize = 32;

type Work = Box<dyn FnOnce() + Send>;

/// The way to give the thread work.
#[derive(Clone)]
pub(crate) struct Setup(Sender<Job>);

pub(super) enum Job {
    Run(Work),
    RunAside(Work),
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
        self.submit(Job::Run, work).await
    }

    /// For a call that waits for the network, as finding a dead host's hardware address does for
    /// a second. It gets a thread of its own, so that nobody else waits with it.
    pub async fn run_aside<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.submit(Job::RunAside, work).await
    }

    async fn submit<T: Send + 'static>(
        &self,
        job: fn(Work) -> Job,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (report, outcome) = oneshot::channel();
        self.send(job(Box::new(move || {
            if !report.is_closed() {
                let _ = report.send(work());
            }
        })));
        outcome
            .await
            .unwrap_or_else(|_| Err(Error::Rdma("no thread is there to set RDMA up".into())))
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
    let (mut aside, mut waiting) = (Vec::<Thread>::new(), VecDeque::new());
    let (mut stopping, mut checked) = (false, Instant::now());
    loop {
        let busy = !draining.is_empty() || !aside.is_empty();
        if stopping && !busy {
            return;
        }
        activity::begin(Doing::Idle, Instant::now());
        let job = jobs.recv_timeout(if busy { BUSY_CHECK } else { IDLE_CHECK });
        activity::begin(Doing::SetUp, Instant::now());
        match job {
            Ok(Job::Run(work)) => work(),
            Ok(Job::RunAside(work)) => waiting.push_back(work),
            Ok(Job::Retire(holdings)) => draining.push(Draining::new(holdings)),
            Ok(Job::Review) => fleet.review(),
            Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => stopping = true,
            Err(RecvTimeoutError::Timeout) => {}
        }
        draining.retain_mut(|pair| !pair.is_over());
        aside.retain(|thread| !thread.is_finished());
        while aside.len() < MOST_ASIDE
            && let Some(work) = waiting.pop_front()
        {
            aside.extend(thread::spawn(Name::Numbered("rdma-route"), "rdma-setup", work));
        }
        if checked.elapsed() >= IDLE_CHECK {
            checked = Instant::now();
            fleet.drop_missing();
            fleet.devices().iter().for_each(|device| device.audit_receives());
        }
    }
}
