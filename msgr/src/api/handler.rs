use std::sync::Arc;

use super::{Connection, Error, Message};

/// Receives a messenger's messages and events inline, on the connection's `msgr-worker-N`.
///
/// A handler must not block, since that stalls every connection of the worker. For work that
/// waits, use an [`Inbox`](super::Inbox). A panic closes the one connection.
///
/// Any `Fn(&Connection, Message)` is a handler that ignores events.
pub trait Handler: Send + Sync + 'static {
    /// A message arrived.
    fn message(&self, connection: &Connection, message: Message);

    /// The connection changed state.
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
    /// A lossless session lost its link, or failed to dial. Nothing is lost, and it goes on.
    /// Further attempts that fail in the same way are not told.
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
    /// Whether the connection has ended.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Reset | Self::Closed(_))
    }
}
