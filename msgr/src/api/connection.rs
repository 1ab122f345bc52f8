use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Buffer, EntityAddr, EntityName, EntityType, Error, Message, SendError};
use crate::auth::Principal;
use crate::driver::mailbox::{Mailbox, Phase};
use crate::engine::Account;
use crate::wire::compression::Algorithm;

/// What carries a connection's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// A TCP socket.
    #[default]
    Tcp,
    /// A reliable queue pair, to another osd-net peer.
    Rdma,
    /// A reliable queue pair, in the dialect of stock Ceph's `async+rdma`.
    RdmaCeph,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
            Self::RdmaCeph => "rdma-ceph",
        })
    }
}

/// How a connection's frames are protected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// By checksums, against accidents.
    #[default]
    Crc,
    /// By AES-128-GCM, against reading and forging.
    Secure,
}

impl Mode {
    pub(crate) fn code(self) -> u32 {
        self as u32 + 1
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        [Self::Crc, Self::Secure].into_iter().find(|mode| mode.code() == code)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Crc { "crc" } else { "secure" })
    }
}

/// A handle to one session with a peer. It is cheap to clone and works from any thread.
///
/// Dropping the handles does not end the session: the messenger owns it.
#[derive(Clone)]
pub struct Connection(pub(crate) Arc<Mailbox>);

impl Connection {
    /// Queues a message, and first waits while `ms_send_queue_bytes` are queued already.
    ///
    /// If the future is dropped before it finishes, the message is not sent.
    pub async fn send(&self, mut message: Message) -> Result<(), SendError> {
        // Made before the attempt, so that room which appears after it isn't missed.
        let mut room = self.0.room();
        loop {
            match self.try_send(message) {
                Err(SendError::Full(back)) => message = *back,
                done => return done,
            }
            room.await;
            room = self.0.room();
        }
    }

    /// Queues a message if there is room.
    pub fn try_send(&self, message: Message) -> Result<(), SendError> {
        self.0.post(message, Account::Sent)
    }

    /// Queues the answer to a message from this peer. It never waits and is never `Full`.
    ///
    /// The peer is pushed back instead: while `ms_send_queue_bytes` of replies are queued, the
    /// connection delivers nothing more.
    pub fn reply(&self, message: Message) -> Result<(), SendError> {
        self.0.post(message, Account::Replied)
    }

    /// A buffer of `len` bytes for a payload. On RDMA it comes from registered memory while that
    /// has room, and a large payload is then sent without a copy.
    ///
    /// Fill all of it: it may hold the bytes of earlier messages.
    pub fn buffer(&self, len: usize) -> Buffer {
        let pool = self.0.status(|status| status.pool.as_ref()?.upgrade());
        Buffer::new(pool.and_then(|pool| pool.allocate(len)), len)
    }

    /// Waits until the session has a link, on the transport that it will use. Gives the error
    /// if the connection ends, or an attempt at a link fails, before that.
    pub async fn ready(&self) -> Result<(), Error> {
        let earlier = self.0.status(|status| status.failures.0);
        self.0
            .wait_for(|status| match (&status.phase, &status.failures) {
                (Phase::Ready, _) => Some(Ok(())),
                (Phase::Ended(error), _) => Some(Err(error.clone())),
                (Phase::Linking, (count, latest)) => {
                    latest.clone().filter(|_| *count > earlier).map(Err)
                }
            })
            .await
    }

    /// Waits until the connection has ended, and says why.
    pub async fn closed(&self) -> Error {
        self.0
            .wait_for(|status| match &status.phase {
                Phase::Ended(reason) => Some(reason.clone()),
                _ => None,
            })
            .await
    }

    /// Refuses new messages, sends those that are queued, and ends the connection.
    /// An error means that some may not have arrived, and on a lossless session `Ok` that all
    /// have. It waits at most twice `ms_close_timeout`.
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

    /// Whether it has ended or is closing, and so refuses messages.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// A number that no other connection of this process has.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The address that was dialled, or that an accepted peer gave as its own.
    pub fn peer_addr(&self) -> EntityAddr {
        self.0.peer_addr
    }

    /// The peer's type.
    pub fn peer_type(&self) -> EntityType {
        self.0.peer_type
    }

    /// The peer's name, once the session has begun.
    pub fn peer_name(&self) -> Option<EntityName> {
        self.0.status(|status| status.peer.as_ref().map(|peer| peer.name))
    }

    /// Ceph's feature bits that both sides have, once the session has begun.
    pub fn features(&self) -> Option<u64> {
        self.0.status(|status| status.peer.as_ref().map(|peer| peer.features))
    }

    /// Whether the session has begun and survives faults.
    pub fn is_lossless(&self) -> bool {
        self.0.status(|status| status.peer.as_ref().is_some_and(|peer| !peer.lossy))
    }

    /// Who the peer has proved to be, if it dialled and showed a key.
    pub fn principal(&self) -> Option<Arc<Principal>> {
        self.0.status(|status| status.peer.as_ref()?.principal.clone())
    }

    /// How its frames are protected.
    pub fn mode(&self) -> Mode {
        self.0.status(|status| status.peer.as_ref().map(|peer| peer.mode).unwrap_or_default())
    }

    /// The name of the algorithm that its frames are compressed with.
    pub fn compression(&self) -> Option<&'static str> {
        self.0.status(|status| {
            Some(Algorithm::ALL[status.peer.as_ref()?.compression? as usize - 1].1)
        })
    }

    /// What carries its bytes now, or last did.
    pub fn transport(&self) -> Transport {
        self.0.status(|status| status.transport)
    }

    /// Why a connection of the RDMA stack is on TCP.
    pub fn fallback_reason(&self) -> Option<String> {
        self.0.status(|status| status.fallback.clone())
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
