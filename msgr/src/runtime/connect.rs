//! Connects a session's socket. The RDMA stack must also find out whether the peer is a stock Ceph
//! daemon on `async+rdma`, which speaks its own dialect before any banner.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use super::messenger_state::MessengerState;
use crate::Error;
use crate::proto::SocketAddrs;
use crate::transport::{CephDialect, LinkTransport, TcpTransport, Transport};
use crate::wire::OutBuffer;

/// If a listener leaves our banner unanswered for this long, the dialect is tried beside msgr2.
const BANNER_WAIT: Duration = Duration::from_millis(500);

/// A transport that this side has connected.
pub(super) struct Connected {
    pub transport: LinkTransport,
    pub addrs: SocketAddrs,
    /// This many bytes of the link's output, its banner, have been written already.
    pub bytes_written: usize,
}

pub(super) async fn connect(
    state: Arc<MessengerState>,
    addr: SocketAddr,
) -> Result<Connected, Error> {
    let interval = state.local.settings.tcp_reconnect_timeout / 2;
    let (mut tcp, addrs) = TcpTransport::connect(addr, interval).await?;
    let Some(dialect) = state.dialect() else {
        return Ok(Connected { transport: LinkTransport::on_tcp(tcp), addrs, bytes_written: 0 });
    };
    let mut banner = OutBuffer::default();
    banner.copy(&state.local.banner.to_bytes());
    let bytes_written = banner.len();
    poll_fn(|cx| tcp.poll_write(cx, &mut banner)).await?;

    // Ceph's RDMA listener does not answer a banner, and closes in the end. A slow msgr2 listener
    // does not answer at first either, so its socket stays open while the dialect is tried.
    let in_dialect = {
        let mut answers = pin!(async { matches!(tcp.stream.peek(&mut [0]).await, Ok(1)) });
        match tokio::time::timeout(BANNER_WAIT, &mut answers).await {
            Ok(true) => None,
            Ok(false) => Some(connect_in_dialect(dialect, addr, interval).await?),
            Err(_) => tokio::select! {
                biased;
                true = answers => None,
                Ok(connected) = connect_in_dialect(dialect, addr, interval) => Some(connected),
                else => Some(connect_in_dialect(dialect, addr, interval).await?),
            },
        }
    };
    let transport = LinkTransport::on_tcp(tcp);
    Ok(in_dialect.unwrap_or(Connected { transport, addrs, bytes_written }))
}

async fn connect_in_dialect(
    dialect: &dyn CephDialect,
    addr: SocketAddr,
    interval: Duration,
) -> Result<Connected, Error> {
    let (mut tcp, addrs) = TcpTransport::connect(addr, interval).await?;
    let qp = dialect.connect(&mut tcp.stream, addrs.local.ip()).await?;
    Ok(Connected {
        transport: LinkTransport::on_rdma(tcp, qp),
        addrs: SocketAddrs { starts_on_rdma: true, ..addrs },
        bytes_written: 0,
    })
}
