//! The traits through which a messenger gets RDMA transports. The RDMA crate implements them, so
//! this crate builds without verbs.

use std::net::IpAddr;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::net::TcpStream;

use super::Transport;
use crate::Error;

/// Creates the queue pairs that links upgrade to once their peers have authenticated. This is the
/// RDMA crate's `Dispatcher`, and not a provider library of rdma-core.
///
/// In each method, `local_ip` selects the device, the port and the GID.
#[async_trait]
pub trait RdmaProvider: Send + Sync + 'static {
    /// Opens the device for this address. It fails if RDMA cannot be used there.
    async fn prepare(&self, local_ip: IpAddr) -> Result<(), Error>;

    /// Creates an RC queue pair that is not connected yet.
    async fn create_qp(&self, local_ip: IpAddr) -> Result<Box<dyn RcEndpoint>, Error>;

    /// Returns the handshake of stock Ceph's `async+rdma`, unless that is switched off.
    fn dialect(&self) -> Option<&dyn CephDialect>;
}

/// An RC queue pair that is not connected yet.
#[async_trait]
pub trait RcEndpoint: Send {
    /// Encodes what the peer needs to connect to this queue pair, such as its GID and number.
    fn describe(&self) -> Bytes;

    /// Connects the queue pair to the endpoint that the peer has described.
    async fn connect(self: Box<Self>, peer: Bytes) -> Result<Box<dyn Transport>, Error>;
}

/// The handshake of stock Ceph's `async+rdma`. It connects a queue pair over a new socket, and all
/// of msgr2 then runs on that queue pair, from the banner on.
#[async_trait]
pub trait CephDialect: Send + Sync {
    /// Runs the connecting side of the handshake.
    async fn connect(
        &self,
        socket: &mut TcpStream,
        local_ip: IpAddr,
    ) -> Result<Box<dyn Transport>, Error>;

    /// Returns whether an accepted socket that begins with these bytes speaks the dialect.
    fn recognises(&self, prefix: &[u8; 3]) -> bool;

    /// Runs the accepting side of the handshake. The caller has read `prefix` already.
    async fn accept(
        &self,
        prefix: &[u8],
        socket: &mut TcpStream,
        local_ip: IpAddr,
    ) -> Result<Box<dyn Transport>, Error>;
}
