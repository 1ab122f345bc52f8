//! What each of our threads is doing. Another thread can read it at any time, so a thread that is
//! stuck still shows in `dump_threads`.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Count;

thread_local! {
    static OWN: OnceCell<Arc<Activity>> = const { OnceCell::new() };
}

crate::counted! {
    /// The state of a thread.
    Doing {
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
#[repr(align(128))]
pub struct Activity {
    born: Instant,
    doing: Count,
    since: Count,
    /// The time that the thread was busy before `since`.
    busy: Count,
    connection: Count,
}

/// An [`Activity`] at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Glimpse {
    /// The thread's state.
    pub doing: Doing,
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
        let (doing, since, busy, connection) = Default::default();
        Arc::new(Self { born: Instant::now(), doing, since, busy, connection })
    }

    /// Makes this the activity that the calling thread reports to.
    pub(crate) fn adopt(self: Arc<Self>) {
        OWN.with(|own| _ = own.set(self));
    }

    /// The calling thread's, if it was started by this crate.
    pub(crate) fn own() -> Option<Arc<Self>> {
        OWN.with(|own| own.get().cloned())
    }

    fn doing(&self) -> Doing {
        Doing::ALL[self.doing.get() as usize]
    }

    /// Returns the total time that the thread was not idle, up to its latest change of state. The
    /// value never goes down.
    pub fn busy(&self) -> Duration {
        Duration::from_nanos(self.busy.get())
    }

    /// Returns what the thread is doing now.
    pub fn glimpse(&self) -> Glimpse {
        let (doing, age) = (self.doing(), self.born.elapsed());
        let lasted = age.saturating_sub(Duration::from_nanos(self.since.get()));
        let serves = matches!(doing, Doing::Connection | Doing::Handler);
        let busy = self.busy() + if doing.is_busy() { lasted } else { Duration::ZERO };
        Glimpse { doing, lasted, connection: serves.then(|| self.connection.get()), busy, age }
    }
}

impl Doing {
    /// Returns whether the state is known to be work.
    pub fn is_busy(self) -> bool {
        !matches!(self, Self::Unknown | Self::Idle)
    }
}

#[inline]
fn with_own(write: impl FnOnce(&Activity)) {
    let _ = OWN.try_with(|own| own.get().map(|activity| write(activity)));
}

/// Records that the calling thread enters a state.
#[inline]
pub fn begin(doing: Doing, now: Instant) {
    with_own(|own| {
        let now = now.saturating_duration_since(own.born).as_nanos() as u64;
        let (before, lasted) = (own.doing(), now.saturating_sub(own.since.get()));
        own.since.set(now);
        own.doing.set(doing as u64);
        if before.is_busy() {
            own.busy.add(lasted);
        }
        if before == Doing::Connection {
            super::record(super::Spread::TurnTime, lasted);
        }
    });
}

/// Switches between [`ThreadState::Connection`] and [`ThreadState::Handler`] within a turn. This
/// runs for every message, so it reads no clock.
#[inline]
pub(crate) fn serve(doing: Doing, connection: u64) {
    with_own(|own| {
        own.connection.set(connection);
        own.doing.set(doing as u64);
    });
}

/// Builds a single-threaded tokio runtime whose thread reports when it sleeps and wakes.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.on_thread_park(|| begin(Doing::Idle, Instant::now())).on_thread_unpark(|| {
        begin(Doing::Tasks, Instant::now());
        super::add(super::Stat::Wakeups, 1);
    });
    builder.enable_all().build()
}
