//! What each of our threads is doing. It is read without the thread's help, so a stuck one shows.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Count;

thread_local! {
    static OWN: OnceCell<Arc<Activity>> = const { OnceCell::new() };
}

crate::counted! {
    /// What a thread can be doing.
    Doing {
        /// It has never said.
        Unknown = "unknown",
        /// It sleeps until there is work.
        Idle = "idle",
        /// It runs timers, handshakes and heartbeats.
        Tasks = "tasks",
        /// It moves a connection's bytes.
        Connection = "connection",
        /// It is in the embedder's handler.
        Handler = "handler",
        /// It looks for completions, or spins.
        Polling = "polling",
        /// It makes slow verbs calls.
        SetUp = "set-up",
        /// It answers an admin command.
        Command = "command",
    }
}

/// One thread's. Times are nanoseconds from `born`.
#[repr(align(128))]
pub struct Activity {
    born: Instant,
    doing: Count,
    since: Count,
    /// Up to `since`.
    busy: Count,
    connection: Count,
}

/// An [`Activity`] at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Glimpse {
    /// What it does.
    pub doing: Doing,
    /// For how long. In a handler, this counts from the read that brought the message.
    pub lasted: Duration,
    /// The connection that it serves.
    pub connection: Option<u64>,
    /// All the time that it was not idle.
    pub busy: Duration,
    /// The time since the thread began.
    pub age: Duration,
}

impl Activity {
    pub(crate) fn new() -> Arc<Self> {
        let (doing, since, busy, connection) = Default::default();
        Arc::new(Self { born: Instant::now(), doing, since, busy, connection })
    }

    /// Makes it the calling thread's.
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

    /// All the time that it was not idle, up to its latest change. This never goes down.
    pub fn busy(&self) -> Duration {
        Duration::from_nanos(self.busy.get())
    }

    /// What it is doing now.
    pub fn glimpse(&self) -> Glimpse {
        let (doing, age) = (self.doing(), self.born.elapsed());
        let lasted = age.saturating_sub(Duration::from_nanos(self.since.get()));
        let serves = matches!(doing, Doing::Connection | Doing::Handler);
        let busy = self.busy() + if doing.is_busy() { lasted } else { Duration::ZERO };
        Glimpse { doing, lasted, connection: serves.then(|| self.connection.get()), busy, age }
    }
}

impl Doing {
    /// Whether it is known to be work.
    pub fn is_busy(self) -> bool {
        !matches!(self, Self::Unknown | Self::Idle)
    }
}

#[inline]
fn with_own(write: impl FnOnce(&Activity)) {
    let _ = OWN.try_with(|own| own.get().map(|activity| write(activity)));
}

/// Says that the calling thread begins something.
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

/// Says what it does within a connection's turn. This reads no clock.
#[inline]
pub(crate) fn serve(doing: Doing, connection: u64) {
    with_own(|own| {
        own.connection.set(connection);
        own.doing.set(doing as u64);
    });
}

/// A single-threaded runtime whose thread says when it sleeps.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.on_thread_park(|| begin(Doing::Idle, Instant::now())).on_thread_unpark(|| {
        begin(Doing::Tasks, Instant::now());
        super::add(super::Stat::Wakeups, 1);
    });
    builder.enable_all().build()
}
