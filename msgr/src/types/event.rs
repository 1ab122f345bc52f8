//! The changes in a connection's state that an embedder is told of.

use super::Error;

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
    /// This connection has ended. A new session with the peer is a new
    /// [`Connection`](crate::Connection).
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
