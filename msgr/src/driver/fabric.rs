//! What a stack must supply to carry links over something faster than their sockets.

use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::net::TcpStream;

use crate::Error;
use crate::wire::Outgoing;

/// A network that a link can move to once its peer has authenticated.
#[async_trait]
pub trait Fabric: Send + Sync + 'static {
    /// Gets ready for links on this local address, or says why it cannot carry them.
    async fn prepare(&self, local: IpAddr) -> Result<(), Error>;

    /// Makes our end of a channel, for a link on this local address.
    async fn open(&self, local: IpAddr) -> Result<Box<dyn Endpoint>, Error>;

    /// Stock Ceph's way onto this fabric, unless that is switched off.
    fn dialect(&self) -> Option<&dyn Dialect>;
}

/// A set-up over the socket that puts a link on the fabric before its banner.
#[async_trait]
pub trait Dialect: Send + Sync {
    /// Sets a channel up as the dialer.
    async fn dial(&self, socket: &mut TcpStream, local: IpAddr) -> Result<Box<dyn Channel>, Error>;

    /// Whether a dialer that begins with these bytes speaks it.
    fn recognises(&self, opening: &[u8; 3]) -> bool;

    /// Sets a channel up as the acceptor, having read the `opening` already.
    async fn accept(
        &self,
        opening: &[u8],
        socket: &mut TcpStream,
        local: IpAddr,
    ) -> Result<Box<dyn Channel>, Error>;
}

/// One end of a channel that is not connected yet.
#[async_trait]
pub trait Endpoint: Send {
    /// What the peer needs to know to reach it.
    fn describe(&self) -> Bytes;

    /// Connects it to the end that the peer described.
    async fn connect(self: Box<Self>, peer: Bytes) -> Result<Box<dyn Channel>, Error>;
}

/// A reliable byte stream over a fabric. One task polls it.
pub trait Channel: Send {
    /// The next bytes, or [`Error::PeerClosed`] after the last. The reader has no use for fewer
    /// than `wanted`, and has room for `most`, beyond which the channel asks its peer for no more.
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        most: usize,
    ) -> Poll<Result<Bytes, Error>>;

    /// The memory that it keeps alive for bytes that have arrived and that it has not given yet.
    fn footprint(&self) -> usize;

    /// Whether the peer has sent or advertised bytes that wait to be read.
    fn has_input(&self) -> bool;

    /// See [`ReadBuffer::unshare`](super::ReadBuffer::unshare).
    fn unshare(&mut self);

    /// Takes bytes from `out`, and is ready when none are left. It is also called with none, so
    /// that the channel can keep house, and the task is woken when there is more to keep.
    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut Outgoing) -> Poll<Result<(), Error>>;

    /// Tells the peer that no more bytes will come.
    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>>;

    /// The memory that it can send from without a copy.
    fn pool(&self) -> Option<Arc<dyn Pool>>;

    /// Where its news comes in.
    fn watchpost(&self) -> Arc<dyn Watchpost>;
}

/// A place where a worker that spins can look for a fabric's news itself.
pub trait Watchpost: Send + Sync {
    /// The calling worker will look often from now on.
    fn arrive(&self);

    /// Wakes the channels that have news. Says whether any had.
    fn look(&self) -> bool;

    /// It will look no more.
    fn leave(&self);
}

/// Memory that a fabric's device can reach.
pub trait Pool: Send + Sync {
    /// A block of exactly `len` bytes, if there is room.
    fn allocate(self: Arc<Self>, len: usize) -> Option<Box<dyn Block>>;
}

/// Bytes that go back to their pool on drop.
pub trait Block: AsRef<[u8]> + AsMut<[u8]> + Send + Sync {}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + Sync> Block for T {}
