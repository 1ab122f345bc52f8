//! The mark that an OSD puts on a request when it admits it, so that the request can be checked again at
//! the moment when it runs.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::request::OsdOp;

/// The OSD's rules, as far as a request that waits in a queue needs them.
pub(crate) trait Gate: Send + Sync {
    /// Returns whether the request may still run.
    fn is_open(&self, request: &OsdOp, admission: &Admission) -> bool;
}

// A request is queued until it has begun or is void. Only a void one is ever replaced.
const QUEUED: u8 = 0;
const BEGUN: u8 = 1;
const VOID: u8 = 2;
const REPLACED: u8 = 3;

/// Says by which view of the cluster a request was admitted, and what has become of it since. The request's
/// clones and the log of results share it.
pub(crate) struct Admission {
    gate: Arc<dyn Gate>,
    /// The serial number of that view.
    pub(crate) serial: u64,
    /// The epoch of that view's map.
    pub(crate) epoch: u32,
    state: AtomicU8,
}

impl Admission {
    pub(crate) fn new(gate: Arc<dyn Gate>, serial: u64, epoch: u32) -> Arc<Self> {
        Arc::new(Self { gate, serial, epoch, state: QUEUED.into() })
    }

    /// Changes the state if it is `from`. Returns the state that holds then.
    #[inline]
    fn change(&self, from: u8, to: u8) -> u8 {
        self.state.compare_exchange(from, to, Relaxed, Relaxed).map_or_else(|other| other, |_| to)
    }

    /// Returns whether the request must not run. Once it has been called void it stays so, since its
    /// service may have acted on that. One that has begun is never void, or its client would send it again
    /// and it would run twice.
    #[inline]
    pub(crate) fn is_void(&self, request: &OsdOp) -> bool {
        match self.state.load(Relaxed) {
            BEGUN => false,
            QUEUED if self.gate.is_open(request, self) => false,
            _ => self.change(QUEUED, VOID) != BEGUN,
        }
    }

    pub(crate) fn was_void(&self) -> bool {
        self.state.load(Relaxed) >= VOID
    }

    /// Returns whether the request may run now.
    #[inline]
    pub(crate) fn begin(&self, request: &OsdOp) -> bool {
        !self.is_void(request) && self.change(QUEUED, BEGUN) == BEGUN
    }

    /// Lets a later attempt of the request take this one's place, if this one is void. Returns whether it has.
    pub(crate) fn give_way_to(&self, later: &OsdOp) -> bool {
        self.is_void(later) && self.change(VOID, REPLACED) == REPLACED
    }

    pub(crate) fn is_replaced(&self) -> bool {
        self.state.load(Relaxed) == REPLACED
    }
}

impl PartialEq for Admission {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl Eq for Admission {}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Admission(epoch {})", self.epoch)
    }
}
