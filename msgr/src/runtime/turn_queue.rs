//! Runs a worker's [`Turns`]. A session's task asks before each poll, and the task [`run`] lets the waiters go.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::fairness::{TimeUsed, Turn, Turns};
use crate::proto::SessionId;

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

#[derive(Default)]
struct State {
    turns: Turns<Waker>,
    /// This is set while [`run`] sleeps.
    scheduler: Option<Waker>,
}

/// One session's standing in its worker's queue.
#[derive(Default)]
pub(super) struct Ticket {
    used: TimeUsed,
    is_queued: bool,
    /// The thread's CPU time when the turn began. Reading it takes a system call, so only a turn that had to wait has it.
    cpu_at_start: Option<Duration>,
}

impl Ticket {
    /// Waits until the session may run. It must call [`end`](Self::end) afterwards.
    #[inline]
    pub(super) fn poll_begin(&mut self, cx: &mut Context<'_>, id: SessionId) -> Poll<()> {
        STATE.with_borrow_mut(|State { turns, scheduler }| {
            let has_waited = self.is_queued;
            self.is_queued = match has_waited {
                true => turns.is_waiting(id, &self.used),
                false => !turns.ask(id, &mut self.used, || cx.waker().clone()),
            };
            if !self.is_queued {
                self.cpu_at_start = has_waited.then(cpu_time);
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
        let on_cpu =
            self.cpu_at_start.map_or(Duration::ZERO, |start| cpu_time().saturating_sub(start));
        let turn = Turn { length, on_cpu, in_handlers, bytes };
        STATE.with_borrow_mut(|state| state.turns.end(id, &mut self.used, turn));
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
