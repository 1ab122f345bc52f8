//! A worker's spin before it sleeps. [`SpinPolicy`] decides its length.
//!
//! A session's task calls [`end_wait`] when it finds work, and [`begin_wait`] when it has no more.
//! The task [`run`] keeps the worker awake in between.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::spin_policy::{SpinPolicy, WaitEnd};
use crate::perf::activity::{self, ThreadState};
use crate::proto::SessionId;
use crate::transport::BusyPoll;

/// A `sched_yield` that takes this many times as long as the quickest has run another thread.
const SLOW_YIELD_FACTOR: u32 = 8;

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

#[derive(Default)]
struct State {
    policy: SpinPolicy,
    /// This is set while the worker has work.
    working_since: Option<Instant>,
    /// This is set while it has none: the start of the wait, and how the wait would end now.
    wait: Option<(Instant, WaitEnd)>,
    /// This is set while the worker spins.
    until: Option<Instant>,
    /// The session that has found work last. Only that one can begin a wait.
    latest_session: SessionId,
    /// Whether any other session has found work since the latest wait began.
    has_switched: bool,
    /// Whether the work before the current wait was all for one session.
    serves_one: bool,
    /// Whether the latest `sched_yield` has run another thread on this CPU.
    shares_cpu: bool,
    /// The completion queue that the latest work came from.
    cq: Option<Arc<dyn BusyPoll>>,
    spin_task: Option<Waker>,
}

impl State {
    fn expire(&mut self, now: Instant) {
        if self.until.take_if(|until| now >= *until).is_some() {
            self.wait = self.wait.map(|(since, _)| (since, WaitEnd::AfterSpin));
        }
    }
}

/// Records that a session has work. That session must call [`begin_wait`] in the end.
#[inline]
pub(super) fn end_wait(session: SessionId, now: Instant) {
    STATE.with_borrow_mut(|state| {
        state.has_switched |= std::mem::replace(&mut state.latest_session, session) != session;
        state.working_since.get_or_insert(now);
        if let Some((since, end)) = state.wait.take() {
            state.until = None;
            state.policy.end_wait(now.saturating_duration_since(since), end);
        }
    });
}

/// Records that a session has no more work, and begins a spin if the policy wants one.
pub(super) fn begin_wait(session: SessionId, cq: impl FnOnce() -> Option<Arc<dyn BusyPoll>>) {
    STATE.with_borrow_mut(|state| {
        let is_latest = state.latest_session == session;
        let Some(working_since) = state.working_since.take_if(|_| is_latest) else { return };
        let now = Instant::now();
        let limit = state.policy.begin_wait(now - working_since);
        state.serves_one = !std::mem::take(&mut state.has_switched);
        state.wait = Some((now, limit.map_or(WaitEnd::WithoutSpin, |_| WaitEnd::Spinning)));
        if let Some(limit) = limit {
            (state.until, state.cq) = (Some(now + limit), cq());
            state.spin_task.take().into_iter().for_each(Waker::wake);
        }
    });
}

/// Returns whether the worker spins on a CPU of its own, and has lately served only this session.
pub(super) fn spins_for(session: SessionId) -> bool {
    STATE.with_borrow(|state| {
        state.until.is_some()
            && !state.shares_cpu
            && state.serves_one
            && state.latest_session == session
    })
}

/// The task that does a worker's spinning. Each time that it yields, tokio polls the sockets.
pub(super) async fn run() {
    let mut polled: Option<BusyPollGuard> = None;
    let mut quickest_yield = Duration::MAX;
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
            let after = Instant::now();
            quickest_yield = quickest_yield.min(after - now);
            STATE.with_borrow_mut(|state| {
                state.shares_cpu = after - now > SLOW_YIELD_FACTOR * quickest_yield;
                // If another thread has kept the CPU for long, the spin counts as a miss even if
                // work has arrived meanwhile, because sleeping would have been quicker.
                state.expire(after);
            });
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
