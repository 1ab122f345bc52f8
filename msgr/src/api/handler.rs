//! The embedder's callbacks for messages and events, which Ceph calls a `Dispatcher`.

use std::sync::Arc;

use super::{Connection, Error, Message};

/// Receives a messenger's messages and events inline, on the connection's `msgr-worker-N`. This is
/// Ceph's fast dispatch.
///
/// A handler must not block, since that stalls every connection of the worker. For work that waits,
/// use an [`Inbox`](crate::Inbox). A panic closes only the connection that was being served.
///
/// Any `Fn(&Connection, Message)` is a handler that ignores events.
pub trait Handler: Send + Sync + 'static {
    /// Handles a message. The message holds its share of the throttle until it is dropped.
    fn message(&self, connection: &Connection, message: Message);

    /// Handles a change in the connection's state. The default does nothing.
    fn event(&self, connection: &Connection, event: Event) {
        let _ = (connection, event);
    }
}

impl<F: Fn(&Connection, Message) + Send + Sync + 'static> Handler for F {
    fn message(&self, connection: &Connection, message: Message) {
        self(connection, message);
    }
}

/// Lets several messengers share one handler.
impl<H: Handler + ?Sized> Handler for Arc<H> {
    fn message(&self, connection: &Connection, message: Message) {
        (**self).message(connection, message);
    }

    fn event(&self, connection: &Connection, event: Event) {
        (**self).event(connection, event);
    }
}

/// A change in a connection's state.
///
/// `Connected` or `Accepted` comes before a connection's first message. Its last event is one
/// `Reset` or one `Closed`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The session that this side asked for has begun.
    Connected,
    /// The session that a peer asked for has begun.
    Accepted,
    /// A lossless session lost its link, or failed to connect. Nothing is lost, and the session
    /// goes on. Further attempts that fail in the same way are not reported.
    Interrupted(Error),
    /// A lossless session has a link again.
    Resumed,
    /// The peer restarted or dropped a lossless session, so messages in flight may be lost.
    /// This connection has ended. A new session with the peer is a new [`Connection`].
    Reset,
    /// The connection has ended, for this reason.
    Closed(Error),
}

impl Event {
    /// Returns whether the connection has ended.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Reset | Self::Closed(_))
    }
}
