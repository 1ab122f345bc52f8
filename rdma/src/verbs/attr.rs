//! The attributes with which devices are opened, and queue pairs are created and connected.

use std::net::Ipv6Addr;

use super::ah::AhAttr;

/// The value of `rnr_retry` that makes a device retry without limit.
pub const RNR_RETRY_FOREVER: u8 = 7;

/// The optional features of a device. The layers above adapt to a card only through this type.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCaps {
    /// Whether the device has type 2 memory windows.
    pub memory_windows: bool,
    /// How many RDMA READs a QP can have outstanding, both as initiator and as responder.
    pub max_rd_atomic: u8,
}

/// The sizes of the two queues that all QPs of a device share.
#[derive(Clone, Copy, Debug)]
pub struct QueueSizes {
    /// The depth of the SRQ.
    pub srq_max_wr: u32,
    /// The number of entries in the CQ.
    pub cqe: u32,
}

/// What is needed to create a QP and move it to INIT.
#[derive(Clone, Copy, Debug)]
pub struct QpInitAttr {
    /// The local port.
    pub port_num: u8,
    /// The depth of the send queue.
    pub max_send_wr: u32,
    /// The depth of the QP's own receive queue. With 0, the QP uses the SRQ.
    pub max_recv_wr: u32,
    /// How many type 2 memory windows to allocate. With 0, the QP allows no remote access.
    pub mw_count: usize,
}

/// What is needed to move an RC QP from INIT through RTR to RTS: the fields of `ibv_qp_attr` that
/// vary.
#[derive(Clone, Copy, Debug)]
pub struct QpConnectAttr {
    /// The path to the peer's port.
    pub ah_attr: AhAttr,
    /// The path MTU in bytes. Both sides must use the same.
    pub path_mtu: u16,
    /// The peer's QP number.
    pub dest_qpn: u32,
    /// The first packet sequence number (PSN) that the peer sends.
    pub rq_psn: u32,
    /// The first PSN that this QP sends.
    pub sq_psn: u32,
    /// How many RDMA READs may be outstanding. This is also used as `max_dest_rd_atomic`.
    pub max_rd_atomic: u8,
    /// How often a SEND is retried when the receiver is not ready (RNR), having no buffer posted.
    pub rnr_retry: u8,
}

/// What a peer must be told before it can connect to an RC QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QpAddr {
    /// The GID of the QP's port.
    pub(crate) gid: Ipv6Addr,
    /// The LID of the QP's port.
    pub(crate) lid: u16,
    /// The QP number.
    pub(crate) qpn: u32,
    /// The first PSN that the QP sends.
    pub(crate) psn: u32,
}
