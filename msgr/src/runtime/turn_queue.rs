//! Runs a worker's [`Turns`]. A session's task asks before each poll, and the task [`run`] lets the waiters go.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::clock;
use crate::fairness::{TimeUsed, Turns};
use crate::proto::SessionId;

/// Reading the thread's CPU time takes a system call, so a reading serves for the turns that begin within this time.
const READING_AGE: Duration = Duration::from_micros(250);

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

#[derive(Default)]
struct State {
    turns: Turns<Waker>,
    /// This is set while [`run`] sleeps.
    scheduler: Option<Waker>,
    /// When the thread's CPU time was last read, and what it was.
    reading: Option<(Instant, Duration)>,
}

/// One session's standing in its worker's queue.
#[derive(Default)]
pub(super) struct Ticket {
    used: TimeUsed,
    is_queued: bool,
}

impl Ticket {
    /// Waits until the session may run. Returns the time, which it must give to [`end`](Self::end) afterwards.
    #[inline]
    pub(super) fn poll_begin(&mut self, cx: &mut Context<'_>, id: SessionId) -> Poll<Instant> {
        STATE.with_borrow_mut(|State { turns, scheduler, reading }| {
            self.is_queued = match self.is_queued {
                true => turns.is_waiting(id, &self.used),
                false => !turns.ask(id, &mut self.used, || cx.waker().clone()),
            };
            if !self.is_queued {
                let now = clock::now();
                reading.take_if(|(at, _)| now.saturating_duration_since(*at) > READING_AGE);
                reading.get_or_insert_with(|| (now, cpu_time()));
                return Poll::Ready(now);
            }
            scheduler.take().into_iter().for_each(Waker::wake);
            Poll::Pending
        })
    }

    #[inline]
    pub(super) fn end(&mut self, id: SessionId, began: Instant, bytes: u64) {
        let time = clock::now() - began;
        STATE.with_borrow_mut(|State { turns, reading, .. }| {
            let earlier = reading.filter(|_| time > READING_AGE);
            let on_cpu =
                earlier.map(|(_, earlier)| cpu_time().saturating_sub(earlier + READING_AGE));
            turns.end(id, &mut self.used, (time, on_cpu.unwrap_or_default()), bytes);
        });
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// The task that begins each slice. Each time that it yields, tokio runs the other tasks and polls the sockets.
///
/// A simulation needs none, because its turns take no time.
pub(super) async fn run() {
    let mut due = Vec::new();
    loop {
        poll_fn(|cx| {
            STATE.with_borrow_mut(|state| {
                let has_waiters = state.turns.has_waiters();
                state.scheduler = (!has_waiters).then(|| cx.waker().clone());
                if has_waiters { Poll::Ready(()) } else { Poll::Pending }
            })
        })
        .await;
        tokio::task::yield_now().await;
        STATE.with_borrow_mut(|state| state.turns.next_slice(&mut due));
        due.drain(..).for_each(Waker::wake);
    }
}
