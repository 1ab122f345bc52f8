//! What a fabric must supply to carry heartbeats without connections.

use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::mpsc;

use crate::Error;

/// A network that carries unreliable datagrams.
#[async_trait]
pub trait DatagramFabric: Send + Sync + 'static {
    /// Makes our end of a lane to one peer, on this local address. Call it on a worker.
    async fn endpoint(&self, local: IpAddr) -> Result<Box<dyn DatagramEndpoint>, Error>;
}

/// One end of a lane that does not know the other yet.
#[async_trait]
pub trait DatagramEndpoint: Send {
    /// What the peer needs to know to reach it.
    fn describe(&self) -> Bytes;

    /// Finds the way to the end that the peer described. The receiver closes if the lane fails,
    /// and the outlet must then be dropped.
    async fn aim(
        self: Box<Self>,
        peer: Bytes,
    ) -> Result<(Arc<dyn Outlet>, mpsc::Receiver<Bytes>), Error>;
}

/// Sends datagrams to one peer.
pub trait Outlet: Send + Sync {
    /// The longest that it carries.
    fn longest(&self) -> usize;

    /// Sends one now, or loses it.
    fn send(&self, datagram: &[u8]);
}
