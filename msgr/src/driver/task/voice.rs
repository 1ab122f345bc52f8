//! All that a session's task tells the embedder: handler calls, status, logs and counts.

use std::cell::Cell;
use std::mem::{Discriminant, discriminant};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use crate::driver::accept::Offer;
use crate::driver::hub::Hub;
use crate::driver::mailbox::{Mailbox, Phase};
use crate::driver::upgrade::Outcome;
use crate::engine::{Ends, Peer};
use crate::perf::activity::{self, Doing};
use crate::perf::{self, Spread, Stat, Way};
use crate::{Connection, Counter, Error, Event, Handler, Message, Transport, log_limited};

/// Two looks at the clock would cost more than all the counting. A prime fits no workload's rhythm.
const TIME_ONE_IN: u64 = 61;

pub(super) struct Voice {
    pub hub: Arc<Hub>,
    connection: Connection,
    handler: Arc<dyn Handler>,
    /// The bytes read and written since the task last woke.
    pub moved: Cell<usize>,
    /// All the bytes that its links have brought.
    pub read: Cell<u64>,
    /// All the bytes that its links have taken.
    pub written: Cell<u64>,
    /// The kind of the latest fault since the last link.
    latest_fault: Cell<Option<Discriminant<Error>>>,
}

impl Voice {
    pub fn new(hub: Arc<Hub>, connection: Connection, handler: Arc<dyn Handler>) -> Self {
        let (moved, read, written, latest_fault) = Default::default();
        Self { hub, connection, handler, moved, read, written, latest_fault }
    }

    pub fn mailbox(&self) -> &Mailbox {
        &self.connection.0
    }

    pub fn count_bytes(&self, way: Way, bytes: usize) {
        let (stat, total) = match way {
            Way::In => (Stat::RecvBytes, &self.read),
            Way::Out => (Stat::SendBytes, &self.written),
        };
        perf::add(stat, bytes);
        total.set(total.get() + bytes as u64);
        self.moved.set(self.moved.get() + bytes);
    }

    pub fn total_moved(&self) -> u64 {
        self.read.get() + self.written.get()
    }

    pub fn deliver(&self, mut message: Message) {
        if !self.mailbox().is_aborted() {
            if self.mailbox().limits.throttle.is_filling() {
                message.data.unshare_if_wasteful();
            }
            let count = perf::add_message(Way::In, &message);
            let began = count.filter(|count| count % TIME_ONE_IN == 1).map(|_| Instant::now());
            self.call(|handler, connection| handler.message(connection, message));
            began
                .into_iter()
                .for_each(|began| perf::record_time(Spread::HandlerTime, began.elapsed()));
        }
    }

    pub fn tell(&self, event: Event) {
        match &event {
            Event::Connected | Event::Accepted => self.hub.counters.add(Counter::Sessions),
            Event::Resumed => self.hub.counters.add(Counter::Reconnects),
            Event::Reset => {
                self.hub.counters.add(Counter::Resets);
                log_limited!(INFO, "{}: {}", self.peer(), Error::PeerReset);
            }
            Event::Interrupted(error) if !self.note_interruption(error) => return,
            Event::Interrupted(_) => {}
            // Only the side that asked for a session can see it end before it began, and is told why.
            Event::Closed(reason) if self.connection.peer_name().is_none() => {
                _ = self.hub.count(reason)
            }
            Event::Closed(reason) => self.hub.report(self.peer(), reason),
        }
        self.call(|handler, connection| handler.event(connection, event));
    }

    /// Says whether it is news. The same fault over and over is not, and would fill an inbox.
    fn note_interruption(&self, error: &Error) -> bool {
        self.hub.report(self.peer(), error);
        self.mailbox().update(|status| {
            let was_ready = matches!(std::mem::take(&mut status.phase), Phase::Ready);
            status.failures = (status.failures.0 + u64::from(!was_ready), Some(error.clone()));
            status.ends = None;
        });
        self.latest_fault.replace(Some(discriminant(error))) != Some(discriminant(error))
    }

    /// A link has come into service. It is ready once its transport is known.
    pub fn linked(&self, (peer, ends): (Option<Peer>, Option<Ends>), transport: Option<Transport>) {
        self.latest_fault.set(None);
        self.mailbox().update(|status| {
            (status.peer, status.ends) = (peer, ends);
            (status.transport, status.pool) = (transport.unwrap_or_default(), None);
            status.phase = if transport.is_some() { Phase::Ready } else { Phase::Linking };
        });
    }

    pub fn upgraded(&self, outcome: Outcome) {
        let pool = outcome.as_ref().ok().and_then(|pool| pool.as_ref().map(Arc::downgrade));
        let fallback = outcome.err();
        match &fallback {
            None => self.hub.counters.add(Counter::RdmaUpgrades),
            // A retry that fails in the same way is no news.
            Some(_) if fallback == self.connection.fallback_reason() => {}
            Some(reason) => {
                self.hub.counters.add(Counter::RdmaFallbacks);
                log_limited!(WARN, "{} stays on TCP: {reason}", self.peer());
            }
        }
        self.mailbox().update(|status| {
            status.transport = if fallback.is_none() { Transport::Rdma } else { Transport::Tcp };
            (status.fallback, status.pool) = (fallback, pool);
            status.phase = Phase::Ready;
        });
    }

    /// Tells the last event. Gives the links that were waiting for the session, which are only
    /// let go now so that their own session's events come after it.
    pub fn end(&self, event: Event) -> Vec<Offer> {
        let reason =
            if let Event::Closed(reason) = &event { reason.clone() } else { Error::PeerReset };
        self.mailbox().abort(reason.clone());
        self.tell(event);
        self.hub.forget(&self.connection);
        let offers = self.mailbox().seal().offers;
        self.mailbox().update(|status| status.phase = Phase::Ended(reason));
        offers
    }

    fn call(&self, call: impl FnOnce(&dyn Handler, &Connection)) {
        activity::serve(Doing::Handler, self.connection.id());
        if catch_unwind(AssertUnwindSafe(|| call(&*self.handler, &self.connection))).is_err() {
            self.mailbox().abort(Error::HandlerPanicked);
        }
        activity::serve(Doing::Connection, self.connection.id());
    }

    fn peer(&self) -> String {
        let addr = self.connection.peer_addr();
        match self.connection.peer_name() {
            Some(name) => format!("{name} at {addr}"),
            None => addr.to_string(),
        }
    }
}
