//! Stock Ceph's handshake, in which three [`CmMeta`] messages over TCP connect two QPs.
//!
//! ```text
//! connecting side                               accepting side
//! creates its QP
//!         ---- its address, peer_qpn = 0 ---->
//!                                               creates its QP, and moves it to RTS
//!         <--- its address, and peer_qpn -----
//! moves its QP to RTS
//!         ---- its address, and peer_qpn ---->
//! ```

use osd_net_msgr::Error;
use osd_net_msgr::transport::Transport;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::cm_meta::CmMeta;
use super::stream::CephStream;
use crate::device::BASE_CREDITS;
use crate::transport::qp_handle::{LocalPort, QpHandle, QpParams};
use crate::verbs::{QpAddr, QpConnectAttr, RNR_RETRY_FOREVER};

/// Ceph always uses this MTU, and does not negotiate it.
const PATH_MTU: u16 = 1024;

const MIN_RECV_BUFFERS: usize = 2;
const MAX_RECV_BUFFERS: usize = 16;

/// Returns whether a socket's first bytes begin a [`CmMeta`] and not a msgr2 banner. The banner's
/// "ce" is hex too, so the third byte decides.
pub(crate) fn is_handshake_prefix(prefix: &[u8; 3]) -> bool {
    prefix.iter().all(u8::is_ascii_hexdigit)
}

/// Creates a QP with its own receive queue. This is slow, so call it on the set-up thread.
pub(crate) fn create_qp(port: LocalPort) -> Result<QpHandle, Error> {
    let (depth, buffer_len) = (port.settings.send_queue_depth, port.settings.ceph_buffer_len);
    let bulk_pool = &port.device.pools.bulk;
    // The CQ has `BASE_CREDITS + depth + 1` entries for each peer. Whatever the receive queue may
    // need beyond the base is therefore taken from the send queue.
    let extra_recv_wrs = depth / 4;
    let max_count = MAX_RECV_BUFFERS.min(BASE_CREDITS + extra_recv_wrs as usize);
    // A peer gets a tenth of the free space, so later peers get fewer buffers instead of none.
    let count = (bulk_pool.free_bytes() / buffer_len / 10).clamp(MIN_RECV_BUFFERS, max_count);
    let recv_buffers: Vec<_> =
        (0..count).map_while(|_| bulk_pool.alloc_reserved(buffer_len)).collect();
    if recv_buffers.len() < MIN_RECV_BUFFERS {
        let name = &port.device.name;
        let advice = "raise ms_async_rdma_pinned_bytes, and memlock with it";
        return Err(Error::Rdma(format!(
            "{name} has no buffers left for another Ceph peer: {advice}"
        )));
    }
    let max_send_wr = depth + 1 - extra_recv_wrs;
    QpHandle::create(port, QpParams { max_send_wr, mw_count: 0, recv_buffers })
}

/// Runs the handshake as the connecting side, with a QP from [`create_qp`].
pub(crate) async fn connect(
    socket: &mut TcpStream,
    handle: QpHandle,
) -> Result<Box<dyn Transport>, Error> {
    let local = handle.local_addr();
    send_cm_meta(socket, local, 0).await?;
    let peer = recv_cm_meta(socket, &[], local.qpn).await?;
    let handle = connect_qp(handle, peer).await?;
    send_cm_meta(socket, local, peer.qpn).await?;
    Ok(Box::new(CephStream::new(handle)))
}

/// Runs the handshake as the accepting side. `prefix` has already been read from the socket.
///
/// `new_qp` is awaited only after a valid first message, so that garbage costs no QP.
pub(crate) async fn accept(
    prefix: &[u8],
    socket: &mut TcpStream,
    new_qp: impl Future<Output = Result<QpHandle, Error>>,
) -> Result<Box<dyn Transport>, Error> {
    let peer = recv_cm_meta(socket, prefix, 0).await?;
    let handle = connect_qp(new_qp.await?, peer).await?;
    let local = handle.local_addr();
    send_cm_meta(socket, local, peer.qpn).await?;
    recv_cm_meta(socket, &[], local.qpn).await?;
    Ok(Box::new(CephStream::new(handle)))
}

async fn connect_qp(handle: QpHandle, peer: QpAddr) -> Result<QpHandle, Error> {
    // There are no credits, so RNR retries are the only flow control.
    let attr = QpConnectAttr {
        path_mtu: PATH_MTU,
        rnr_retry: RNR_RETRY_FOREVER,
        ..handle.connect_attr(peer)
    };
    handle.connect(attr).await
}

async fn send_cm_meta(socket: &mut TcpStream, sender: QpAddr, peer_qpn: u32) -> Result<(), Error> {
    // Ceph expects the whole message from one read, so it must go in one write.
    Ok(socket.write_all(&CmMeta { sender, peer_qpn }.to_bytes()).await?)
}

/// Reads the rest of a message that begins with `prefix`, and returns its sender's address. The
/// message's `peer_qpn` must be `expected_qpn`.
async fn recv_cm_meta(
    socket: &mut TcpStream,
    prefix: &[u8],
    expected_qpn: u32,
) -> Result<QpAddr, Error> {
    let mut bytes = [0; CmMeta::ENCODED_LEN];
    let (start, rest) = bytes.split_at_mut(prefix.len());
    start.copy_from_slice(prefix);
    socket.read_exact(rest).await?;
    match CmMeta::parse(&bytes) {
        Some(meta) if meta.peer_qpn == expected_qpn => Ok(meta.sender),
        _ => Err(Error::Protocol(format!(
            "a bad line of Ceph's RDMA set-up: \"{}\"",
            bytes.escape_ascii()
        ))),
    }
}
