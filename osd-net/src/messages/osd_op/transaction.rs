//! [`Transaction`]: a store's side of one request.

use super::errno::Errno;
use super::operation::Operation;
use super::output::Output;

/// One request's work on an object, for a store that knows whether the request has changed it.
/// [`OsdOpReply::transacting`](super::OsdOpReply::transacting) drives it.
pub trait Transaction {
    /// Performs the request's next operation.
    ///
    /// # Errors
    /// Returns the error number for the client. An operation that fails should change nothing, since
    /// the client may have allowed it to fail.
    fn perform(&mut self, operation: Operation) -> Result<Output, Errno>;

    /// Returns whether there is anything to commit. A write may leave nothing, as a truncation of a
    /// missing object does. Ceph then keeps the version and the time, and answers as for a read.
    fn has_changes(&self) -> bool;
}

/// A store that is only a function. Any operation that may write and succeeds counts as a change.
pub(super) struct Performer<F, I> {
    pub(super) perform: F,
    /// Says of each operation in turn whether it may write.
    pub(super) writes: I,
    pub(super) has_changes: bool,
}

impl<F, I> Transaction for Performer<F, I>
where
    F: FnMut(Operation) -> Result<Output, Errno>,
    I: Iterator<Item = bool>,
{
    #[inline]
    fn perform(&mut self, operation: Operation) -> Result<Output, Errno> {
        let outcome = (self.perform)(operation);
        self.has_changes |= self.writes.next() == Some(true) && outcome.is_ok();
        outcome
    }

    fn has_changes(&self) -> bool {
        self.has_changes
    }
}
