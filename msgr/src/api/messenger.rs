use std::fmt::Debug;

use async_trait::async_trait;

use super::{Connection, Counter, EntityAddr, EntityName, EntityType, Error};

/// One endpoint of a daemon: it listens, dials, and hands what arrives to its
/// [`Handler`](super::Handler).
///
/// All I/O runs on the `msgr-worker-N` threads, so its futures work on any runtime. Dropping a
/// messenger marks its connections down; [`shutdown`](Self::shutdown) flushes them first.
///
/// Only the two stacks implement it, so that it can gain methods.
#[async_trait]
pub trait Messenger: Sealed + Debug + Send + Sync {
    /// The name that peers see.
    fn name(&self) -> EntityName;

    /// Listens on `addr`, and returns it with the port filled in. A messenger binds once.
    async fn bind(&self, addr: EntityAddr) -> Result<EntityAddr, Error>;

    /// The address that it listens on.
    fn local_addr(&self) -> Option<EntityAddr>;

    /// The connection to `addr`, which is dialled in the background if there is none.
    /// Messages can be queued on it at once.
    fn connection(&self, peer: EntityType, addr: EntityAddr) -> Connection;

    /// Like [`connection`](Self::connection), but waits until it is
    /// [`ready`](Connection::ready).
    ///
    /// After an error a lossless session goes on dialling until it is marked down.
    async fn connect(&self, peer: EntityType, addr: EntityAddr) -> Result<Connection, Error> {
        let connection = self.connection(peer, addr);
        connection.ready().await?;
        Ok(connection)
    }

    /// The connections that have not ended, oldest first.
    fn connections(&self) -> Vec<Connection>;

    /// Ends every connection with `addr` at once, and discards what they had queued.
    fn mark_down(&self, addr: EntityAddr) {
        self.connections().iter().filter(|c| c.peer_addr() == addr).for_each(Connection::mark_down);
    }

    /// How often something has happened since the messenger was made.
    fn count(&self, counter: Counter) -> u64;

    /// Stops listening, [closes](Connection::close) every connection, and drops the handler.
    async fn shutdown(&self);
}

pub trait Sealed {}
