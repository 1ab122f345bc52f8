//! The mark that an OSD puts on a request when it admits it, so that the request can be checked again at
//! the moment when it runs.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::request::OsdOp;

/// The OSD's rules, as far as a request that waits in a queue needs them.
pub(crate) trait Gate: Send + Sync {
    /// Returns whether the request may still run.
    fn is_open(&self, request: &OsdOp, admission: &Admission) -> bool;
}

/// Says by which view of the cluster a request was admitted, and what has become of it since.
pub(crate) struct Admission {
    gate: Arc<dyn Gate>,
    /// The serial number of that view.
    pub(crate) serial: u64,
    /// The epoch of that view's map.
    pub(crate) epoch: u32,
    has_begun: AtomicBool,
    was_void: AtomicBool,
}

impl Admission {
    pub(crate) fn new(gate: Arc<dyn Gate>, serial: u64, epoch: u32) -> Self {
        Self { gate, serial, epoch, has_begun: false.into(), was_void: false.into() }
    }

    /// Returns whether the request must not run. Once it has been called void it stays so, since its
    /// service may have acted on that.
    #[inline]
    pub(crate) fn is_void(&self, request: &OsdOp) -> bool {
        let is_void = self.was_void() || !self.gate.is_open(request, self);
        self.was_void.store(is_void, Relaxed);
        is_void
    }

    pub(crate) fn was_void(&self) -> bool {
        self.was_void.load(Relaxed)
    }

    /// Returns whether the request may run now. One that has begun is never stopped, or its client would
    /// send it again and it would run twice.
    #[inline]
    pub(crate) fn begin(&self, request: &OsdOp) -> bool {
        let may_run = self.has_begun.load(Relaxed) || !self.is_void(request);
        self.has_begun.store(may_run, Relaxed);
        may_run
    }
}

/// A copy of a request is checked as the original is.
impl Clone for Admission {
    fn clone(&self) -> Self {
        let (has_begun, was_void) = (self.has_begun.load(Relaxed).into(), self.was_void().into());
        Self { gate: self.gate.clone(), has_begun, was_void, ..*self }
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
