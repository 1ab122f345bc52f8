//! The embedder's callbacks for messages and events, which Ceph calls a `Dispatcher`.

use std::sync::Arc;

use super::Connection;
use crate::{Event, Message};

/// Receives a messenger's messages and events inline, on the connection's `msgr-worker-N`. This is
/// Ceph's fast dispatch.
///
/// A handler must not block, since that stalls every connection of the worker. For work that waits,
/// use an [`Inbox`](crate::Inbox). A panic closes only the connection that was being served.
///
/// Any `Fn(&Connection, Message)` is a handler that ignores events, and `()` ignores everything.
pub trait Handler: Send + Sync + 'static {
    /// Handles a message. The message holds its share of the throttle until it is dropped.
    fn message(&self, connection: &Connection, message: Message);

    /// Handles a change in the connection's state. The default does nothing.
    fn event(&self, connection: &Connection, event: Event) {
        let _ = (connection, event);
    }

    /// Says how many bytes of data the [reply](Connection::reply) to a lossy client's message may have at most. The
    /// message is then dispatched only once `ms_memory_budget` has room for that, and holds the room until it is
    /// dropped. So reply first, and drop it afterwards.
    ///
    /// With `None`, which is the default, the size is guessed from recent replies. That serves a handler which replies
    /// before it returns.
    fn reply_size(&self, message: &Message) -> Option<usize> {
        let _ = message;
        None
    }
}

impl<F: Fn(&Connection, Message) + Send + Sync + 'static> Handler for F {
    fn message(&self, connection: &Connection, message: Message) {
        self(connection, message);
    }
}

/// Ignores every message and event.
impl Handler for () {
    fn message(&self, _: &Connection, _: Message) {}
}

/// Lets several messengers share one handler.
impl<H: Handler + ?Sized> Handler for Arc<H> {
    fn message(&self, connection: &Connection, message: Message) {
        (**self).message(connection, message);
    }

    fn event(&self, connection: &Connection, event: Event) {
        (**self).event(connection, event);
    }

    fn reply_size(&self, message: &Message) -> Option<usize> {
        (**self).reply_size(message)
    }
}
