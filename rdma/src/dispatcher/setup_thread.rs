//! The loop of the `rdma-setup` thread.
//!
//! The thread makes the verbs calls that can take milliseconds, so that no worker or polling thread
//! waits for them: it opens devices, and creates, drains and destroys QPs. A call that can also
//! wait for the network gets a short-lived `rdma-route-N` thread instead.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use osd_net_msgr::perf::activity::{self, ThreadState};
use osd_net_msgr::thread::{self, Name, Thread};

use super::registry::DeviceRegistry;
use crate::transport::{DrainingQp, SetupJob};

/// How often draining QPs and route threads are checked, while there are any.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(10);

/// How often the thread looks for removed devices and lost SRQ buffers, which may raise no event.
const DEVICE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Any further calls wait until one of the route threads has finished.
const MAX_ROUTE_THREADS: usize = 32;

/// Runs jobs until it has been told to stop and has no work in progress.
pub(super) fn run(jobs: &Receiver<SetupJob>, registry: &DeviceRegistry) {
    let mut draining: Vec<DrainingQp> = Vec::new();
    let mut route_threads: Vec<Thread> = Vec::new();
    let mut queued_route_calls = VecDeque::new();
    let (mut is_stopping, mut last_device_check) = (false, Instant::now());
    loop {
        let is_busy = !draining.is_empty() || !route_threads.is_empty();
        if is_stopping && !is_busy {
            return;
        }
        activity::begin(ThreadState::Idle, Instant::now());
        let job =
            jobs.recv_timeout(if is_busy { PROGRESS_INTERVAL } else { DEVICE_CHECK_INTERVAL });
        activity::begin(ThreadState::SetUp, Instant::now());
        match job {
            Ok(SetupJob::Run(call)) => call(),
            Ok(SetupJob::RunOnRouteThread(call)) => queued_route_calls.push_back(call),
            Ok(SetupJob::Drain(resources)) => draining.push(DrainingQp::start(resources)),
            Ok(SetupJob::RecheckPorts) => registry.recheck_ports(),
            Ok(SetupJob::Stop) | Err(RecvTimeoutError::Disconnected) => is_stopping = true,
            Err(RecvTimeoutError::Timeout) => {}
        }
        draining.retain_mut(|qp| !qp.advance());
        route_threads.retain(|thread| !thread.is_finished());
        while route_threads.len() < MAX_ROUTE_THREADS
            && let Some(call) = queued_route_calls.pop_front()
        {
            // If the thread cannot start, the call is dropped and its caller gets an error.
            route_threads.extend(thread::spawn(Name::Numbered("rdma-route"), "rdma-setup", call));
        }
        if last_device_check.elapsed() >= DEVICE_CHECK_INTERVAL {
            last_device_check = Instant::now();
            registry.release_lost_devices();
            registry.devices().iter().for_each(|device| device.account_for_missing_srq_buffers());
        }
    }
}
