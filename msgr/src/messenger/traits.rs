//! The trait that both stacks implement.

use std::fmt::Debug;

use async_trait::async_trait;

use super::Connection;
use crate::runtime::ListenPlan;
use crate::wire::codec::AddrVec;
use crate::{Counter, EntityAddr, EntityName, EntityType, Error};

/// One endpoint of a daemon. It listens, connects to peers, and passes what arrives to its
/// [`Handler`](crate::Handler).
///
/// All I/O runs on the `msgr-worker-N` threads, so its futures work on any runtime. Dropping a
/// messenger marks its connections down; [`shutdown`](Self::shutdown) flushes them first.
///
/// Only the two stacks implement the trait, so that it can gain methods.
#[async_trait]
pub trait Messenger: Sealed + Debug + Send + Sync {
    /// Returns the name that peers see.
    fn name(&self) -> EntityName;

    /// Listens on `addr`, and returns it with the port filled in.
    ///
    /// # Errors
    ///
    /// [`Error::Bind`] if the address cannot be used or the messenger is bound already,
    /// [`Error::Exposed`] for an address other than loopback if peers need no key,
    /// [`Error::Shutdown`] after a shutdown, and the device's error if RDMA is required and cannot
    /// be used.
    async fn bind(&self, addr: EntityAddr) -> Result<EntityAddr, Error>;

    /// Listens on several addresses, and returns those that peers are given. This is for the
    /// sibling crates, and is no part of the API.
    #[doc(hidden)]
    async fn listen(&self, plan: &ListenPlan) -> Result<AddrVec, Error>;

    /// Gives the messenger's addresses a new nonce, marks every connection down, and returns the new addresses. This is
    /// for the sibling crates, and is no part of the API.
    #[doc(hidden)]
    fn rebind(&self) -> AddrVec;

    /// Returns the address that the messenger listens on.
    fn local_addr(&self) -> Option<EntityAddr>;

    /// Returns the connection to `addr`. If there is none, a new one connects in the background,
    /// and messages can be queued on it at once.
    fn connection(&self, peer: EntityType, addr: EntityAddr) -> Connection;

    /// Returns the [`connection`](Self::connection) to `addr`, once that is
    /// [`ready`](Connection::ready).
    ///
    /// # Errors
    ///
    /// Returns the cause of the first failed attempt. A lossless session then goes on trying until
    /// it is marked down.
    async fn connect(&self, peer: EntityType, addr: EntityAddr) -> Result<Connection, Error> {
        let connection = self.connection(peer, addr);
        connection.ready().await?;
        Ok(connection)
    }

    /// Returns the connections that have not ended, oldest first.
    fn connections(&self) -> Vec<Connection>;

    /// Ends every connection with `addr` at once, and discards what they had queued.
    fn mark_down(&self, addr: EntityAddr);

    /// Returns how often an event has happened since the messenger was made.
    fn count(&self, counter: Counter) -> u64;

    /// Stops listening, [closes](Connection::close) every connection, and drops the handler.
    async fn shutdown(&self);
}

/// Other crates cannot name this trait, so they cannot implement [`Messenger`].
pub trait Sealed {}
