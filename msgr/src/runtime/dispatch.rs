//! The way from a session's task to the embedder. The `messenger` layer implements it with the
//! embedder's handler, which this layer does not know.

use std::sync::Arc;

use super::mailbox::Mailbox;
use crate::{Event, Message};

/// Passes one connection's messages and events to the embedder, on the connection's worker.
pub(crate) trait Dispatch: Send {
    fn message(&self, message: Message);
    fn event(&self, event: Event);
}

/// Creates the [`Dispatch`] of the connection that has this mailbox.
pub(super) type DispatchFactory = Arc<dyn Fn(Arc<Mailbox>) -> Box<dyn Dispatch> + Send + Sync>;
