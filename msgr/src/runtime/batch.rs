//! Defers the wake-ups of other threads, so that one serves several messages.
//!
//! They wait until all messages of one turn have been dispatched. If those are few, they also wait for the other
//! connections that the worker is about to serve. With many shallow clients, that saves most context switches.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::perf::{self, Histogram};
use crate::proto::SessionId;

/// A wake-up is worth its cost for this many messages.
const ENOUGH_MESSAGES: u64 = 16;
/// It waits for no further connection after this long, which is about what a fast disk takes.
const LONGEST_DELAY: Duration = Duration::from_micros(100);

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

#[derive(Default)]
struct State {
    is_open: bool,
    due: Vec<Waker>,
    /// When the first of those was held over from its batch, and how many messages have been dispatched since.
    held: Option<(Instant, u64)>,
    /// The session of the latest batch. A worker that serves only one has no other to wait for.
    latest_session: SessionId,
    /// This wakes [`run`]. A simulation has none, and holds nothing over.
    flusher: Option<Waker>,
}

/// While this guard lives, [`wake`] only records its waker.
pub(crate) struct Batch {
    session: SessionId,
    /// How many messages have been dispatched, and when the latest was.
    dispatched: Option<(u64, Instant)>,
}

impl Batch {
    pub(crate) fn open(session: SessionId) -> Self {
        STATE.with_borrow_mut(|state| state.is_open = true);
        Self { session, dispatched: None }
    }

    #[inline]
    pub(crate) fn count_message(&mut self, now: Instant) {
        self.dispatched = Some((self.messages() + 1, now));
    }

    fn messages(&self) -> u64 {
        self.dispatched.map_or(0, |(count, _)| count)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if STATE.with_borrow_mut(|state| state.close(self)) {
            flush();
        }
    }
}

impl State {
    /// Ends a batch. Returns whether wake-ups are due now.
    #[inline]
    fn close(&mut self, batch: &Batch) -> bool {
        self.is_open = false;
        let Some((count, now)) = batch.dispatched else {
            return !self.due.is_empty() && self.held.is_none();
        };
        perf::record(Histogram::RecvBatch, count);
        let serves_one =
            std::mem::replace(&mut self.latest_session, batch.session) == batch.session;
        let flusher = self.flusher.as_ref().filter(|_| !serves_one && !self.due.is_empty());
        let Some(flusher) = flusher else { return !self.due.is_empty() };
        let (since, messages) = self.held.get_or_insert_with(|| {
            flusher.wake_by_ref();
            (now, 0)
        });
        *messages += count;
        *messages >= ENOUGH_MESSAGES || now.saturating_duration_since(*since) > LONGEST_DELAY
    }
}

/// Makes the wake-ups that have been held over. Call this before work that may take long.
pub(crate) fn flush() {
    STATE.with_borrow_mut(|state| state.held = None);
    while let Some(waker) = STATE.with_borrow_mut(|state| state.due.pop()) {
        waker.wake();
    }
}

/// The task that makes those wake-ups at the latest. tokio runs it after the tasks that were ready before it.
pub(super) async fn run() {
    poll_fn(|cx| {
        STATE.with_borrow_mut(|state| _ = state.flusher.get_or_insert_with(|| cx.waker().clone()));
        flush();
        Poll::Pending
    })
    .await
}

/// Wakes `waker` soon after this thread's batch ends, or at once if none is open.
pub(crate) fn wake(waker: Waker) {
    let mut waker = Some(waker);
    let _ = STATE.try_with(|state| {
        if let State { is_open: true, due, .. } = &mut *state.borrow_mut() {
            due.extend(waker.take());
        }
    });
    waker.into_iter().for_each(Waker::wake);
}

/// Runs a future on the calling thread, which sleeps while that waits. Use it for a thread that takes
/// requests from an async channel.
///
/// A worker wakes the thread only once it has dispatched the messages that have come together. With a blocking channel,
/// the thread would wake for each message, and that takes longer than most requests.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let unpark = Waker::from(Arc::new(Unpark(thread::current())));
    let (waker, mut future) = (Waker::from(Arc::new(AfterBatch(unpark))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

struct AfterBatch(Waker);

impl Wake for AfterBatch {
    fn wake(self: Arc<Self>) {
        wake(self.0.clone());
    }
}
