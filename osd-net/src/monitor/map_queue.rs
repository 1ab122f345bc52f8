//! The queue of the map follower: maps, and what else bears on the OSD's PGs.

use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;

use crate::messages::{EncodedOsdMaps, PeeringMessage};
use crate::pgs::News;
use crate::{Connection, EntityType, Event, Handler, Message};

/// If more inputs than this are waiting, the sender's connection is marked down.
pub(super) const MAX_QUEUED: usize = 1 << 16;

/// A peer's maps are dropped while more inputs than this are waiting, since each can be large.
const MAX_BEFORE_PEER_MAPS: usize = 64;

pub(super) enum Input {
    Maps(Connection, EncodedOsdMaps),
    /// These reach an OSD that is cut off from the monitors too.
    PeerMaps(EncodedOsdMaps),
    Peering(Connection, PeeringMessage),
    /// This news holds from that epoch on.
    News(u32, News),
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

    /// Wraps the handler of the cluster messenger, so that maps and the first messages of peering also come here.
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
        let has_room = self.queue.capacity() > MAX_QUEUED - MAX_BEFORE_PEER_MAPS;
        let input = match PeeringMessage::decode(&message) {
            _ if connection.peer_type() != EntityType::OSD => None,
            Ok(Some(peering)) => Some(Input::Peering(connection.clone(), peering)),
            _ => EncodedOsdMaps::from_peer(&message).filter(|_| has_room).map(Input::PeerMaps),
        };
        if let Some(Err(TrySendError::Full(_))) = input.map(|input| self.queue.try_send(input)) {
            connection.mark_down();
        }
        self.inner.message(connection, message);
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.inner.event(connection, event);
    }
}
