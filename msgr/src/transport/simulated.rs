//! The trait through which a messenger of the test kit gets its links, in place of sockets.

use std::io;
use std::net::SocketAddr;

use async_trait::async_trait;
use tokio::sync::mpsc::UnboundedReceiver;

use super::Transport;
use crate::Error;
use crate::proto::SocketAddrs;

/// One end of a link that has no socket.
pub type SimulatedLink = (Box<dyn Transport>, SocketAddrs);

/// One host of a simulated network.
#[async_trait]
pub trait SimulatedHost: Send + Sync {
    /// Opens a link. The error is [`Error::Refused`] if nothing listens at `addr`.
    async fn connect(&self, addr: SocketAddr) -> Result<SimulatedLink, Error>;

    /// Listens until the queue is dropped. Returns the port, which is a free one if `addr` has none.
    fn listen(&self, addr: SocketAddr) -> io::Result<(u16, UnboundedReceiver<SimulatedLink>)>;
}
