//! The time and the seeds that the runtime reads. On a thread that runs a simulation they are virtual, so
//! that one seed gives one run.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// The time since 1970 at which every simulation begins. Any fixed date would do.
const SIMULATED_DATE: Duration = Duration::from_secs(1_800_000_000);

thread_local! {
    /// When the simulation on this thread began, if there is one.
    static SIMULATION_START: Cell<Option<Instant>> = const { Cell::new(None) };
    static COARSE_TIME: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Returns the monotonic time, as tokio's timers see it.
#[inline]
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// Returns the time as [`now`] does. While a session writes, it is that of the session's latest read of the clock,
/// so that a batch of [receipts](crate::Receipt) costs none.
#[inline]
pub fn coarse_now() -> Instant {
    COARSE_TIME.get().unwrap_or_else(now)
}

/// While this guard lives, [`coarse_now`] stands still.
pub(super) struct Coarse;

impl Coarse {
    #[inline]
    pub(super) fn begin(now: Instant) -> Self {
        COARSE_TIME.set(Some(now));
        Self
    }
}

impl Drop for Coarse {
    #[inline]
    fn drop(&mut self) {
        COARSE_TIME.set(None);
    }
}

/// Returns the monotonic time since the first call, or since the simulation began.
pub fn uptime() -> Duration {
    static FIRST_CALL: LazyLock<Instant> = LazyLock::new(now);
    let start = SIMULATION_START.get().unwrap_or_else(|| *FIRST_CALL);
    now() - start
}

/// Returns the date and the time of day.
#[inline]
pub fn system_time() -> SystemTime {
    match SIMULATION_START.get() {
        Some(_) => SystemTime::UNIX_EPOCH + SIMULATED_DATE + uptime(),
        None => SystemTime::now(),
    }
}

/// Returns a random number from the kernel's seed, so that two processes which start at once still differ.
pub(super) fn random_seed() -> u64 {
    match SIMULATION_START.get() {
        Some(_) => fastrand::u64(..),
        None => RandomState::new().hash_one(()),
    }
}

/// While this guard lives, the thread's dates follow tokio's clock, and its random numbers follow a seed.
pub struct Simulated {
    earlier_seed: u64,
}

impl Simulated {
    /// Begins a simulation. Call this inside the runtime whose clock is paused.
    pub fn begin(seed: u64) -> Self {
        let earlier_seed = fastrand::get_seed();
        fastrand::seed(seed);
        SIMULATION_START.set(Some(now()));
        Self { earlier_seed }
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        SIMULATION_START.set(None);
        fastrand::seed(self.earlier_seed);
    }
}
