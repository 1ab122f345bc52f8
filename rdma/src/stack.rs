//! [`RdmaStack`], and the three traits through which the messenger asks the [`Dispatcher`] for a
//! transport.
//!
//! | Trait | Transport |
//! | --- | --- |
//! | `RdmaProvider` | [`transport::rc`](crate::transport::rc) |
//! | `CephDialect` | [`transport::ceph_compat`](crate::transport::ceph_compat) |
//! | `UdProvider` | [`transport::ud`](crate::transport::ud) |

use std::net::IpAddr;

use async_trait::async_trait;
use osd_net_msgr::Error;
use osd_net_msgr::messenger::Stack;
use osd_net_msgr::transport::{
    CephDialect, RcEndpoint, RdmaProvider, Transport, UdEndpoint, UdProvider,
};
use tokio::net::TcpStream;
use tokio::runtime::Handle;

use crate::dispatcher::Dispatcher;
use crate::transport::ceph_compat;
use crate::transport::rc::UnconnectedQp;
use crate::transport::ud::UnresolvedPeer;

/// A [`Messenger`](osd_net_msgr::Messenger) whose links upgrade to RDMA where they can, and
/// otherwise fall back to TCP.
pub type RdmaStack = Stack<Dispatcher>;

#[async_trait]
impl RdmaProvider for Dispatcher {
    async fn prepare(&self, local_ip: IpAddr) -> Result<(), Error> {
        // Finding the port opens its device, which is all that there is to prepare.
        self.with_port(local_ip, |_port| Ok(())).await
    }

    async fn create_qp(&self, local_ip: IpAddr) -> Result<Box<dyn RcEndpoint>, Error> {
        Ok(Box::new(self.with_port(local_ip, UnconnectedQp::create).await?))
    }

    fn dialect(&self) -> Option<&dyn CephDialect> {
        self.settings.ceph_peers.then_some(self)
    }
}

#[async_trait]
impl CephDialect for Dispatcher {
    async fn connect(
        &self,
        socket: &mut TcpStream,
        local_ip: IpAddr,
    ) -> Result<Box<dyn Transport>, Error> {
        let handle = self.with_port(local_ip, ceph_compat::create_qp).await.map_err(|error| {
            Error::Rdma(format!(
                "the peer does not answer msgr2, so it may be Ceph on async+rdma, but {error}"
            ))
        })?;
        ceph_compat::connect(socket, handle).await
    }

    fn recognises(&self, prefix: &[u8; 3]) -> bool {
        ceph_compat::is_handshake_prefix(prefix)
    }

    async fn accept(
        &self,
        prefix: &[u8],
        socket: &mut TcpStream,
        local_ip: IpAddr,
    ) -> Result<Box<dyn Transport>, Error> {
        ceph_compat::accept(prefix, socket, self.with_port(local_ip, ceph_compat::create_qp)).await
    }
}

#[async_trait]
impl UdProvider for Dispatcher {
    async fn endpoint(&self, local_ip: IpAddr) -> Result<Box<dyn UdEndpoint>, Error> {
        let (qps, worker) = (self.ud_qps.clone(), Handle::current());
        let register = move |port| UnresolvedPeer::register(port, &qps, &worker);
        Ok(Box::new(self.with_port(local_ip, register).await?))
    }
}
