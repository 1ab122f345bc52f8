//! What each of our threads is doing. Another thread can read it at any time, so a thread that is
//! stuck still shows in `dump_threads`.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Count;

thread_local! {
    static CURRENT: OnceCell<Arc<Activity>> = const { OnceCell::new() };
}

crate::named_enum! {
    /// The state of a thread.
    ThreadState {
        /// The thread has never reported a state.
        Unknown = "unknown",
        /// The thread sleeps until there is work.
        Idle = "idle",
        /// The thread runs timers, handshakes and heartbeats.
        Tasks = "tasks",
        /// The thread reads or writes for a connection.
        Connection = "connection",
        /// The thread is in the embedder's handler.
        Handler = "handler",
        /// The thread polls for completions, or spins.
        Polling = "polling",
        /// The thread makes slow verbs calls.
        SetUp = "set-up",
        /// The thread answers an admin command.
        Command = "command",
    }
}

/// One thread's current state. Only that thread writes it. Times are nanoseconds from `started_at`.
#[derive(Debug)]
#[repr(align(128))]
pub struct Activity {
    started_at: Instant,
    state: Count,
    since: Count,
    /// The time that the thread was busy before `since`.
    busy: Count,
    connection: Count,
}

/// An [`Activity`] at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot {
    /// The thread's state.
    pub state: ThreadState,
    /// How long the state has lasted. In a handler, this counts from the read that brought the
    /// message.
    pub lasted: Duration,
    /// The id of the connection that the thread serves.
    pub connection: Option<u64>,
    /// The total time that the thread was not idle.
    pub busy: Duration,
    /// The time since the thread began.
    pub age: Duration,
}

impl Activity {
    pub(crate) fn new() -> Arc<Self> {
        let (state, since, busy, connection) = Default::default();
        Arc::new(Self { started_at: Instant::now(), state, since, busy, connection })
    }

    /// Makes this the activity that the calling thread reports to.
    pub(crate) fn set_current(self: Arc<Self>) {
        CURRENT.with(|current| _ = current.set(self));
    }

    fn state(&self) -> ThreadState {
        ThreadState::ALL[self.state.get() as usize]
    }

    #[inline]
    fn enter(&self, state: ThreadState, now: Instant) {
        let now = now.saturating_duration_since(self.started_at).as_nanos() as u64;
        let (before, lasted) = (self.state(), now.saturating_sub(self.since.get()));
        self.since.set(now);
        self.state.set(state as u64);
        if before.is_busy() {
            self.busy.add(lasted);
        }
        if before == ThreadState::Connection {
            super::record(super::Histogram::TurnTime, lasted);
        }
    }

    /// Returns the total time that the thread was not idle, up to its latest change of state. The
    /// value never goes down.
    pub fn busy(&self) -> Duration {
        Duration::from_nanos(self.busy.get())
    }

    /// Returns what the thread is doing now.
    pub fn snapshot(&self) -> Snapshot {
        let (state, age) = (self.state(), self.started_at.elapsed());
        let lasted = age.saturating_sub(Duration::from_nanos(self.since.get()));
        let serves = matches!(state, ThreadState::Connection | ThreadState::Handler);
        let busy = self.busy() + if state.is_busy() { lasted } else { Duration::ZERO };
        Snapshot { state, lasted, connection: serves.then(|| self.connection.get()), busy, age }
    }
}

impl ThreadState {
    /// Returns whether the state is known to be work.
    pub fn is_busy(self) -> bool {
        !matches!(self, Self::Unknown | Self::Idle)
    }
}

#[inline]
fn with_current(write: impl FnOnce(&Activity)) {
    let _ = CURRENT.try_with(|current| current.get().map(|activity| write(activity)));
}

/// Records that the calling thread enters a state.
#[inline]
pub fn begin(state: ThreadState, now: Instant) {
    with_current(|current| current.enter(state, now));
}

/// Records that the calling worker begins a turn of this connection.
#[inline]
pub(crate) fn begin_turn(connection: u64, now: Instant) {
    with_current(|current| {
        current.connection.set(connection);
        current.enter(ThreadState::Connection, now);
    });
}

/// Runs `call` in the state [`ThreadState::Handler`], and then returns to the connection's turn.
/// This happens for every message, so it reads no clock.
#[inline]
pub(crate) fn in_handler<T>(call: impl FnOnce() -> T) -> T {
    with_current(|current| current.state.set(ThreadState::Handler as u64));
    let result = call();
    with_current(|current| current.state.set(ThreadState::Connection as u64));
    result
}
