//! A short spin before a worker sleeps, for traffic that is bound by latency.
//!
//! Falling asleep and waking cost more than a small request does. So after a little work the worker
//! looks for more, for a few times as long as that work took. Each spin that finds nothing doubles
//! the number that are left out. An idle worker never spins, and neither does one that moves bulk.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::Watchpost;
use crate::perf::activity::{self, Doing};

const TIMES_THE_WORK: u32 = 4;
const LONGEST: Duration = Duration::from_millis(2);
const MOST_LEFT_OUT: u32 = 1023;

/// With more bytes than this at once, the traffic is bound by throughput.
const LITTLE: usize = 16 << 10;
/// On a fabric a spin spares two wake-ups instead of one, and so pays for a whole batch.
const LITTLE_ON_A_FABRIC: usize = 256 << 10;

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

#[derive(Default)]
struct State {
    until: Option<Instant>,
    /// The fabric that the latest work came from.
    post: Option<Arc<dyn Watchpost>>,
    /// How many chances are still to be left out, and how many were after the latest miss.
    to_leave_out: u32,
    left_out: u32,
    spinner: Option<Waker>,
}

impl State {
    fn expire(&mut self, now: Instant) {
        if self.until.take_if(|until| now >= *until).is_some() {
            self.left_out = (2 * self.left_out + 1).min(MOST_LEFT_OUT);
            self.to_leave_out = self.left_out;
        }
    }
}

/// A session has moved `bytes` since `began`, and is about to wait.
pub(super) fn after_work(began: Instant, bytes: usize, post: Option<Arc<dyn Watchpost>>) {
    STATE.with_borrow_mut(|state| {
        if state.until.take().is_some() {
            state.left_out /= 2;
        }
        if bytes > if post.is_some() { LITTLE_ON_A_FABRIC } else { LITTLE } {
            // So that a short batch between two long ones is not taken for a change in the traffic.
            state.to_leave_out = state.to_leave_out.max(8);
        } else if state.to_leave_out > 0 {
            state.to_leave_out -= 1;
        } else {
            let now = Instant::now();
            (state.until, state.post) =
                (Some(now + ((now - began) * TIMES_THE_WORK).min(LONGEST)), post);
            state.spinner.take().into_iter().for_each(Waker::wake);
        }
    });
}

/// The task that does a worker's spinning. While it yields, the runtime looks at its sockets.
pub(super) async fn run() {
    let mut manned: Option<Manned> = None;
    loop {
        let now = Instant::now();
        activity::begin(Doing::Polling, now);
        let (goes_on, post) = STATE.with_borrow_mut(|state| {
            state.expire(now);
            (state.until.is_some(), state.post.take())
        });
        if let Some(post) =
            post.filter(|post| manned.as_ref().is_none_or(|it| !Arc::ptr_eq(&it.0, post)))
        {
            post.arrive();
            manned = Some(Manned(post));
        }
        if !goes_on {
            manned = None;
            poll_fn(|cx| {
                STATE.with_borrow_mut(|state| {
                    state.spinner = Some(cx.waker().clone());
                    if state.until.is_some() { Poll::Ready(()) } else { Poll::Pending }
                })
            })
            .await;
            continue;
        }
        if !manned.as_ref().is_some_and(|it| it.0.look()) {
            // Whoever is to give us work may need this very CPU.
            std::thread::yield_now();
            // If another thread has kept it for long, sleeping is quicker, whatever has come meanwhile.
            STATE.with_borrow_mut(|state| state.expire(Instant::now()));
        }
        tokio::task::yield_now().await;
    }
}

struct Manned(Arc<dyn Watchpost>);

impl Drop for Manned {
    fn drop(&mut self) {
        self.0.leave();
    }
}
