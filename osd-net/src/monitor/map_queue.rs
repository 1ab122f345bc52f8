//! The queue of the map follower: maps from the monitors, and peering messages from other OSDs.

use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;

use crate::messages::{EncodedOsdMaps, PeeringMessage};
use crate::{Connection, EntityType, Event, Handler, Message};

/// If more inputs than this are waiting, the sender's connection is marked down.
pub(super) const MAX_QUEUED: usize = 1 << 16;

pub(super) enum Input {
    Maps(Connection, EncodedOsdMaps),
    Peering(Connection, PeeringMessage),
}

/// The follower's queue. It is made first, since other OSDs may write before the client has started.
pub(crate) struct MapQueue {
    pub(super) sender: mpsc::Sender<Input>,
    pub(super) receiver: mpsc::Receiver<Input>,
}

impl MapQueue {
    pub(crate) fn new() -> Self {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED);
        Self { sender, receiver }
    }

    /// Wraps the handler of the cluster messenger, so that the first messages of peering also come here.
    pub(crate) fn copy_peering_from<H: Handler>(&self, inner: H) -> impl Handler + use<H> {
        PeeringForwarder { inner, queue: self.sender.clone() }
    }
}

struct PeeringForwarder<H> {
    inner: H,
    queue: mpsc::Sender<Input>,
}

impl<H: Handler> Handler for PeeringForwarder<H> {
    fn message(&self, connection: &Connection, message: Message) {
        if let Ok(Some(peering)) = PeeringMessage::decode(&message)
            && connection.peer_type() == EntityType::OSD
            && let Err(TrySendError::Full(_)) =
                self.queue.try_send(Input::Peering(connection.clone(), peering))
        {
            connection.mark_down();
        }
        self.inner.message(connection, message);
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.inner.event(connection, event);
    }
}
