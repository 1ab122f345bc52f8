//! The set-up of the RC transport: what two osd-net peers exchange to connect their QPs.
//!
//! The messenger calls `describe`, sends the result to the peer over TCP, and passes the peer's
//! description to `connect`.

use async_trait::async_trait;
use bytes::Bytes;
use osd_net_msgr::transport::{RcEndpoint, Transport};
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use osd_net_msgr::{Error, encoded_as_fields};

use super::limits::{MAX_REMOTE_BUFS, NegotiatedLimits};
use super::stream::RcStream;
use crate::device::SRQ_BUF_LEN;
use crate::transport::qp_handle::{LocalPort, QpHandle, QpParams};
use crate::verbs::{QpAddr, QpConnectAttr};

const VERSION: u8 = 1;

/// The smallest `max_send_len` that is accepted from a peer. A SEND must have room for a
/// `RemoteBuf` and a useful amount of data.
const MIN_SEND_LEN: u32 = 1024;

/// One side's description of its QP and its limits.
struct EndpointInfo {
    network_type: u8,
    gid: [u8; 16],
    lid: u16,
    qpn: u32,
    psn: u32,
    mtu: u16,
    max_send_len: u32,
    max_rd_atomic: u8,
    max_read_len: u32,
}

encoded_as_fields!(EndpointInfo {
    network_type,
    gid,
    lid,
    qpn,
    psn,
    mtu,
    max_send_len,
    max_rd_atomic,
    max_read_len
});

/// A QP in the INIT state that waits for its peer's description.
pub(crate) struct UnconnectedQp {
    handle: QpHandle,
}

impl UnconnectedQp {
    /// Creates a QP that receives from the SRQ. This is slow, so call it on the set-up thread.
    pub(crate) fn create(port: LocalPort) -> Result<Self, Error> {
        let params = QpParams {
            max_send_wr: port.settings.send_queue_depth + 1,
            mw_count: if port.device.raw.caps().memory_windows { MAX_REMOTE_BUFS } else { 0 },
            recv_buffers: Vec::new(),
        };
        Ok(Self { handle: QpHandle::create(port, params)? })
    }

    fn local_info(&self) -> EndpointInfo {
        let QpAddr { gid, lid, qpn, psn } = self.handle.local_addr();
        let (port_gid, device) = (self.handle.port_gid(), &self.handle.device);
        EndpointInfo {
            network_type: port_gid.network_type(),
            gid: gid.octets(),
            lid,
            qpn,
            psn,
            mtu: port_gid.mtu,
            max_send_len: SRQ_BUF_LEN as u32,
            max_rd_atomic: device.raw.caps().max_rd_atomic,
            max_read_len: device.max_read_len as u32,
        }
    }
}

#[async_trait]
impl RcEndpoint for UnconnectedQp {
    fn describe(&self) -> Bytes {
        Encoder::default().versioned(VERSION, 1, |out| _ = out.put(self.local_info())).finish()
    }

    async fn connect(self: Box<Self>, peer: Bytes) -> Result<Box<dyn Transport>, Error> {
        let local = self.local_info();
        let peer: EndpointInfo =
            Decoder::new(&peer).versioned("an RDMA endpoint", VERSION)?.1.get()?;
        self.handle.port_gid().check_peer(peer.network_type, peer.mtu)?;
        if peer.max_send_len < MIN_SEND_LEN {
            return Err(Error::Protocol("an RDMA endpoint has impossible sizes".into()));
        }
        let EndpointInfo { gid, lid, qpn, psn, .. } = peer;
        let attr = QpConnectAttr {
            path_mtu: local.mtu.min(peer.mtu),
            max_rd_atomic: local.max_rd_atomic.min(peer.max_rd_atomic),
            ..self.handle.connect_attr(QpAddr { gid: gid.into(), lid, qpn, psn })
        };
        let limits = NegotiatedLimits {
            max_send_len: local.max_send_len.min(peer.max_send_len) as usize,
            max_read_len: match attr.max_rd_atomic {
                0 => 0,
                _ => local.max_read_len.min(peer.max_read_len) as usize,
            },
        };
        Ok(Box::new(RcStream::new(self.handle.connect(attr).await?, limits)))
    }
}
