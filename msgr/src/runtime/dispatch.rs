//! Calls the embedder's handler for one connection, on that connection's worker.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use super::mailbox::Mailbox;
use crate::perf::{self, Direction, Histogram, activity};
use crate::{Arrival, Error, Event, Message};

/// The handler is timed for one message in this many, because two reads of the clock cost more than
/// all the counters. The number is prime, so that it matches no workload's period.
const TIME_ONE_IN: u64 = 61;

thread_local! {
    static ARRIVAL: Cell<Option<Arrival>> = const { Cell::new(None) };
}

/// Returns the arrival of the message for which this thread's handler has been called. It is kept beside the
/// message, because every queue would have to copy it otherwise.
#[inline]
pub fn current_arrival() -> Option<Arrival> {
    ARRIVAL.get()
}

/// The embedder's `Handler`, bound to one `Connection`. The `messenger` layer implements this,
/// because those two types are its own.
pub(crate) trait DispatchTarget: Send {
    fn message(&self, message: Message);
    fn event(&self, event: Event);
    fn reply_size(&self, message: &Message) -> Option<usize>;
}

/// Creates the [`DispatchTarget`] of the connection that has this mailbox.
pub(super) type NewTarget = Arc<dyn Fn(Arc<Mailbox>) -> Box<dyn DispatchTarget> + Send + Sync>;

/// A session that was started after its messenger had stopped has no target.
pub(super) struct Dispatch(pub Option<Box<dyn DispatchTarget>>);

impl Dispatch {
    /// Passes a message to the embedder, unless the connection has been marked down.
    pub(super) fn message(&self, mailbox: &Mailbox, message: Message, arrival: Arrival) {
        if mailbox.is_aborted() {
            return;
        }
        ARRIVAL.set(Some(arrival));
        let count = perf::add_message(Direction::In, (message.kind, message.size()));
        let began = count.filter(|count| count % TIME_ONE_IN == 1).map(|_| Instant::now());
        self.call(mailbox, |target| target.message(message));
        if let Some(began) = began {
            perf::record_time(Histogram::HandlerTime, began.elapsed());
        }
    }

    pub(super) fn event(&self, mailbox: &Mailbox, event: Event) {
        self.call(mailbox, |target| target.event(event));
    }

    #[inline]
    pub(super) fn reply_size(&self, mailbox: &Mailbox, message: &Message) -> Option<usize> {
        self.call(mailbox, |target| target.reply_size(message))?
    }

    /// Runs the embedder's code. A panic in it ends only this connection.
    #[inline]
    fn call<T>(&self, mailbox: &Mailbox, call: impl FnOnce(&dyn DispatchTarget) -> T) -> Option<T> {
        let target = self.0.as_deref()?;
        let outcome = activity::in_handler(|| catch_unwind(AssertUnwindSafe(|| call(target))));
        outcome.inspect_err(|_| mailbox.abort(Error::HandlerPanicked)).ok()
    }
}
