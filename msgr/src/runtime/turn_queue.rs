//! Runs a worker's [`Turns`]. A session's task asks before each poll, and the task [`run`] lets the waiters go.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::fairness::{SMALL_TIME, TimeUsed, Turn, Turns};
use crate::proto::SessionId;

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

#[derive(Default)]
struct State {
    turns: Turns<Waker>,
    /// This is set while [`run`] sleeps.
    scheduler: Option<Waker>,
    /// The value of [`time_off_cpu`] when the slice began, or its latest long turn ended. Reading it takes a system
    /// call, which for each turn would cost a tenth of a small request.
    off_cpu: Duration,
}

/// One session's standing in its worker's queue.
#[derive(Default)]
pub(super) struct Ticket {
    used: TimeUsed,
    is_queued: bool,
    has_waited: bool,
}

impl Ticket {
    /// Waits until the session may run. It must call [`end`](Self::end) afterwards.
    #[inline]
    pub(super) fn poll_begin(&mut self, cx: &mut Context<'_>, id: SessionId) -> Poll<()> {
        STATE.with_borrow_mut(|State { turns, scheduler, .. }| {
            let has_waited = self.is_queued;
            self.is_queued = match has_waited {
                true => turns.is_waiting(id, &self.used),
                false => !turns.ask(id, &mut self.used, || cx.waker().clone()),
            };
            if !self.is_queued {
                self.has_waited = has_waited;
                return Poll::Ready(());
            }
            scheduler.take().into_iter().for_each(Waker::wake);
            Poll::Pending
        })
    }

    #[inline]
    pub(super) fn end(
        &mut self,
        id: SessionId,
        length: Duration,
        in_handlers: Duration,
        bytes: u64,
    ) {
        STATE.with_borrow_mut(|state| {
            let on_cpu = (self.has_waited && length > SMALL_TIME).then(|| {
                // The slice's other turns were short, so any time that another thread has had lies in this one.
                let earlier = std::mem::replace(&mut state.off_cpu, time_off_cpu());
                length.saturating_sub(state.off_cpu.saturating_sub(earlier))
            });
            let on_cpu = on_cpu.unwrap_or_default();
            state.turns.end(id, &mut self.used, Turn { length, on_cpu, in_handlers, bytes });
        });
    }
}

/// Records that the worker is about to poll its sockets. Unless sessions wait, the next ones may then run at once.
pub(super) fn end_slice() {
    STATE.with_borrow_mut(|state| state.turns.end_slice());
}

/// Returns for how long the calling thread has not run, since some fixed time.
fn time_off_cpu() -> Duration {
    let read = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default();
    read(ClockId::Monotonic).saturating_sub(read(ClockId::ThreadCPUTime))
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
        STATE.with_borrow_mut(|state| {
            state.turns.next_slice(&mut due);
            state.off_cpu = time_off_cpu();
        });
        due.drain(..).for_each(Waker::wake);
    }
}
