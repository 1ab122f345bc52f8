//! The embedder's handle to a session.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::Buffer;
use crate::auth::Principal;
use crate::proto::QueueLimit;
use crate::runtime::{Mailbox, Phase, TrafficClass, Worker};
use crate::{EntityAddr, EntityName, EntityType, Error, Message, Mode, SendError, Transport};

/// A handle to one session with a peer. It is cheap to clone and works from any thread.
///
/// Dropping the handles does not end the session: the messenger owns it.
#[derive(Clone)]
pub struct Connection(pub(crate) Arc<Mailbox>);

impl Connection {
    /// Queues a message, and first waits while `ms_send_queue_bytes` are queued already. It waits
    /// sooner if `ms_memory_budget` is running out. A queue that is full of less urgent messages still
    /// takes it.
    ///
    /// If the future is dropped before it finishes, the message is not sent. `Ok` does not mean
    /// that the peer has it: a lossy connection discards its queue at the first fault.
    ///
    /// # Errors
    ///
    /// [`SendError::TooLarge`] or [`SendError::Closed`], with the message inside.
    pub async fn send(&self, mut message: Message) -> Result<(), SendError> {
        if let Some(class) = self.0.class() {
            Box::pin(class.admit(0)).await;
        }
        // The future is made before the attempt, so that a wake-up right after it is not missed.
        let mut room = self.0.send_room_notified();
        loop {
            match self.try_send(message) {
                Err(SendError::Full(back)) => message = *back,
                done => return done,
            }
            room.await;
            room = self.0.send_room_notified();
        }
    }

    /// Queues a message without waiting.
    ///
    /// # Errors
    ///
    /// [`SendError::Full`] if [`send`](Self::send) would wait, and otherwise the errors of that.
    pub fn try_send(&self, message: Message) -> Result<(), SendError> {
        self.0.post(message, QueueLimit::Send)
    }

    /// Queues the answer to a message from this peer. It never waits, so a
    /// [`Handler`](crate::Handler) can call it.
    ///
    /// The peer is pushed back instead: while `ms_send_queue_bytes` of replies are queued, the
    /// connection dispatches nothing more. That limit is lower if `ms_memory_budget` is running out.
    /// On the connecting side it is 16 times as high, so that the two sides never both stop. A peer
    /// that leaves 32 times as much unread is dropped.
    ///
    /// # Errors
    ///
    /// [`SendError::TooLarge`] or [`SendError::Closed`], and never [`SendError::Full`].
    pub fn reply(&self, message: Message) -> Result<(), SendError> {
        self.0.post(message, QueueLimit::Reply)
    }

    /// Stops delivering this peer's messages until [`resume`](Self::resume), which pushes the peer back. Sending goes
    /// on, and the connection still ends if the peer goes. One message may be on its way to the handler already,
    /// unless the handler itself calls this.
    pub fn pause(&self) {
        self.0.set_paused(true);
    }

    /// Ends a [`pause`](Self::pause).
    pub fn resume(&self) {
        self.0.set_paused(false);
    }

    /// Counts the connection's messages in both directions against a class of traffic, or against none. Its peer's
    /// messages and [`send`](Self::send) then wait for the class's share. [`reply`](Self::reply) and
    /// [`try_send`](Self::try_send) cannot wait, so the class's later messages wait the longer.
    pub fn set_class(&self, class: Option<&TrafficClass>) {
        self.0.set_class(class.cloned());
    }

    /// Returns the worker that calls the handler for this connection.
    pub fn worker(&self) -> Worker {
        self.0.worker()
    }

    /// Moves the connection to one of its network's workers, and keeps it there. With `None`, which is the default, it
    /// moves by itself when its worker is far busier than another. No move loses or reorders anything.
    ///
    /// If the handler calls this, its next message comes on the new worker. So calling it at
    /// [`Event::Accepted`](crate::Event::Accepted) chooses the worker of all messages.
    pub fn set_worker(&self, worker: Option<&Worker>) {
        self.0.pin_to(worker);
    }

    /// Returns a buffer of `len` zeros for a payload. On RDMA it comes from registered memory while
    /// the pool has room, and a large payload is then sent without a copy.
    pub fn buffer(&self, len: usize) -> Buffer {
        self.buffer_with_capacity(len).padded()
    }

    /// Returns an empty buffer to append a payload to. It comes from the same memory as a
    /// [`buffer`](Self::buffer), and saves the time that clearing it takes.
    pub fn buffer_with_capacity(&self, capacity: usize) -> Buffer {
        Buffer::empty(self.0.status(|status| status.buffer_pool.as_ref()?.upgrade()), capacity)
    }

    /// Waits until the session has a link, and any first attempt to upgrade that to RDMA is over.
    ///
    /// # Errors
    ///
    /// Returns the cause if the connection ends first, or if an attempt to connect fails. A
    /// lossless session goes on trying after such an error.
    pub async fn ready(&self) -> Result<(), Error> {
        let earlier = self.0.status(|status| status.failed_connects);
        self.0
            .wait_for(|status| match &status.phase {
                Phase::Ready => Some(Ok(())),
                Phase::Closed(error) => Some(Err(error.clone())),
                Phase::Connecting if status.failed_connects > earlier => {
                    status.latest_fault.clone().map(Err)
                }
                Phase::Connecting => None,
            })
            .await
    }

    /// Waits until the connection has ended, and returns the reason.
    pub async fn closed(&self) -> Error {
        self.0.ended().await
    }

    /// Refuses new messages, sends those that are queued, and ends the connection. It waits at most
    /// twice `ms_close_timeout`. On a lossless session, `Ok` means that the peer has every message.
    ///
    /// # Errors
    ///
    /// An error means that some messages may not have arrived.
    pub async fn close(&self) -> Result<(), Error> {
        self.0.close();
        match self.closed().await {
            Error::Shutdown => Ok(()),
            reason => Err(reason),
        }
    }

    /// Ends the connection at once, and discards what it had queued.
    pub fn mark_down(&self) {
        self.0.abort(Error::MarkedDown);
    }

    /// Returns whether the connection has ended or is closing, and so refuses messages.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Returns a number that no other connection of this process has. Logs and dumps show it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Returns the address that we connected to, or that an accepted peer gave as its own.
    pub fn peer_addr(&self) -> EntityAddr {
        self.0.peer_addr
    }

    /// Returns the peer's type.
    pub fn peer_type(&self) -> EntityType {
        self.0.peer_type
    }

    /// Returns the peer's name, once the session has begun.
    pub fn peer_name(&self) -> Option<EntityName> {
        self.0.status(|status| status.peer.as_ref().map(|peer| peer.name))
    }

    /// Returns the Ceph feature bits that both sides have, once the session has begun.
    pub fn features(&self) -> Option<u64> {
        self.0.status(|status| status.peer.as_ref().map(|peer| peer.features))
    }

    /// Returns whether the session has begun and survives faults.
    pub fn is_lossless(&self) -> bool {
        self.0.status(|status| status.peer.as_ref().is_some_and(|peer| !peer.lossy))
    }

    /// Returns who the peer has proved to be. Only a peer that connected to us with cephx has a
    /// principal.
    pub fn principal(&self) -> Option<Arc<Principal>> {
        self.0.status(|status| status.peer.as_ref()?.principal.clone())
    }

    /// Returns the connection mode of the latest link.
    pub fn mode(&self) -> Mode {
        self.0.status(|status| status.peer.as_ref().map(|peer| peer.mode).unwrap_or_default())
    }

    /// Returns the name of the algorithm with which this side compresses its frames, if there is
    /// one. Only a lossless session between OSDs has one.
    pub fn compression(&self) -> Option<&'static str> {
        self.0.status(|status| Some(status.peer.as_ref()?.compression?.name()))
    }

    /// Returns the transport of the current link, or of the last one.
    pub fn transport(&self) -> Transport {
        self.0.status(|status| status.transport)
    }

    /// Returns the reason why a connection of the RDMA stack is on TCP.
    pub fn fallback_reason(&self) -> Option<String> {
        self.0.status(|status| status.fallback_reason.as_ref().map(ToString::to_string))
    }
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Connection {}

impl Hash for Connection {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({}, {} at {})", self.id(), self.peer_type(), self.peer_addr())
    }
}
