//! The traits through which heartbeats get unreliable datagram (UD) queue pairs. The RDMA crate
//! implements them.

use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::mpsc;

use crate::Error;

/// Creates UD endpoints.
#[async_trait]
pub trait UdProvider: Send + Sync + 'static {
    /// Creates an endpoint for one peer, on the port that has `local_ip`. Call this on a worker.
    async fn endpoint(&self, local_ip: IpAddr) -> Result<Box<dyn UdEndpoint>, Error>;
}

/// An endpoint that does not know its peer yet.
#[async_trait]
pub trait UdEndpoint: Send {
    /// Encodes what the peer needs to send to this endpoint.
    fn describe(&self) -> Bytes;

    /// Creates the address handle for the endpoint that the peer has described. Returns a sender,
    /// and the datagrams from that peer. The receiver closes if the queue pair fails, and the
    /// sender must then be dropped.
    async fn create_ah(
        self: Box<Self>,
        peer: Bytes,
    ) -> Result<(Arc<dyn UdSender>, mpsc::Receiver<Bytes>), Error>;
}

/// Sends datagrams to one peer.
pub trait UdSender: Send + Sync {
    /// Returns the length of the longest datagram that fits the path's MTU.
    fn max_len(&self) -> usize;

    /// Sends a datagram at once. It is dropped if it is too long, or if the send queue is full.
    fn send(&self, datagram: &[u8]);
}
