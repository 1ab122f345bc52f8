//! A short spin before a worker sleeps, for traffic that is bound by latency.
//!
//! Falling asleep and waking cost more than a small request does. So after a little work the worker
//! polls for more, for a few times as long as that work took. Each spin that finds nothing doubles
//! the number of spins that are skipped. An idle worker never spins, and neither does one that moves
//! many bytes.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crate::perf::activity::{self, ThreadState};
use crate::transport::BusyPoll;

/// A spin lasts this many times as long as the work before it, up to [`MAX_SPIN`].
const SPIN_PER_WORK: u32 = 4;
const MAX_SPIN: Duration = Duration::from_millis(2);
const MAX_SKIPS: u32 = 1023;

/// With more bytes than this at once, the traffic is bound by throughput, and no spin follows.
const MAX_TCP_BYTES: usize = 16 << 10;
/// On RDMA a spin spares two wake-ups instead of one, and so pays off for a larger batch.
const MAX_RDMA_BYTES: usize = 256 << 10;

/// This many spins are skipped after a large batch, so that one small batch between two large ones
/// is not taken for a change in the traffic.
const SKIPS_AFTER_LARGE_BATCH: u32 = 8;

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

#[derive(Default)]
struct State {
    /// This is set while the worker spins.
    until: Option<Instant>,
    /// The completion queue that the latest work came from.
    cq: Option<Arc<dyn BusyPoll>>,
    /// The number of spins that are still to be skipped.
    skips_left: u32,
    /// The number that were skipped after the latest spin that found nothing.
    backoff: u32,
    spin_task: Option<Waker>,
}

impl State {
    fn expire(&mut self, now: Instant) {
        if self.until.take_if(|until| now >= *until).is_some() {
            self.backoff = (2 * self.backoff + 1).min(MAX_SKIPS);
            self.skips_left = self.backoff;
        }
    }
}

/// Decides whether to spin. A session has moved `bytes` since `began`, and is about to wait.
pub(super) fn after_work(began: Instant, bytes: usize, cq: Option<Arc<dyn BusyPoll>>) {
    STATE.with_borrow_mut(|state| {
        if state.until.take().is_some() {
            state.backoff /= 2;
        }
        if bytes > if cq.is_some() { MAX_RDMA_BYTES } else { MAX_TCP_BYTES } {
            state.skips_left = state.skips_left.max(SKIPS_AFTER_LARGE_BATCH);
        } else if state.skips_left > 0 {
            state.skips_left -= 1;
        } else {
            let now = Instant::now();
            state.until = Some(now + ((now - began) * SPIN_PER_WORK).min(MAX_SPIN));
            state.cq = cq;
            state.spin_task.take().into_iter().for_each(Waker::wake);
        }
    });
}

/// The task that does a worker's spinning. Each time that it yields, tokio polls the sockets.
pub(super) async fn run() {
    let mut polled: Option<BusyPollGuard> = None;
    loop {
        let now = Instant::now();
        activity::begin(ThreadState::Polling, now);
        let (is_spinning, cq) = STATE.with_borrow_mut(|state| {
            state.expire(now);
            (state.until.is_some(), state.cq.take())
        });
        if let Some(cq) = cq.filter(|cq| polled.as_ref().is_none_or(|it| !Arc::ptr_eq(&it.0, cq))) {
            polled = Some(BusyPollGuard::begin(cq));
        }
        if !is_spinning {
            polled = None;
            poll_fn(|cx| {
                STATE.with_borrow_mut(|state| {
                    state.spin_task = Some(cx.waker().clone());
                    if state.until.is_some() { Poll::Ready(()) } else { Poll::Pending }
                })
            })
            .await;
            continue;
        }
        if !polled.as_ref().is_some_and(|it| it.0.poll()) {
            // The thread that will give us work may need this very CPU.
            std::thread::yield_now();
            // If another thread has kept the CPU for long, the spin counts as a miss even if work
            // has arrived meanwhile, because sleeping would have been quicker.
            STATE.with_borrow_mut(|state| state.expire(Instant::now()));
        }
        tokio::task::yield_now().await;
    }
}

/// Calls [`BusyPoll::end`] when it is dropped.
struct BusyPollGuard(Arc<dyn BusyPoll>);

impl BusyPollGuard {
    fn begin(cq: Arc<dyn BusyPoll>) -> Self {
        cq.begin();
        Self(cq)
    }
}

impl Drop for BusyPollGuard {
    fn drop(&mut self) {
        self.0.end();
    }
}
