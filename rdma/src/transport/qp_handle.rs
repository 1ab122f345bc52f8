//! The handle through which a link creates, connects and uses its RC QP.

use std::fmt::Display;
use std::ops::{Deref, DerefMut};

use osd_net_msgr::{Error, RdmaFaultKind};

use super::port_finder::{LocalPort, PortFinder};
use super::qp_resources::QpResources;
use super::setup_queue::SetupJob;
use crate::device::{PortGid, QpType, Settings, Stat};
use crate::memory::Buffer;
use crate::verbs::{QpAddr, QpConnectAttr, QpInitAttr, QueuePair, RemoteBuf, WcError};

/// A packet sequence number has 24 bits.
const PSN_MASK: u32 = 0xff_ffff;

/// No longer SEND is posted inline.
pub(super) const MAX_INLINE_DATA: u32 = 256;

/// The parameters of an RC QP that differ between the transports.
#[derive(Default)]
pub(super) struct QpParams {
    /// The depth of the QP's own receive queue. With 0, the QP uses the SRQ.
    pub(super) max_recv_wr: u32,
    pub(super) mw_count: usize,
    /// Whether the send queue is a quarter shorter, so that the receive queue can have its CQ entries.
    pub(super) has_short_send_queue: bool,
    /// Whether the QP stays in RESET, for rdma_cm.
    pub(super) is_for_cm: bool,
}

/// The owner of an RC QP. Dropping the handle sends the QP to the set-up thread, which drains and
/// destroys it.
pub(crate) struct QpHandle {
    /// This is `None` only during the drop.
    resources: Option<QpResources>,
    pub(super) finder: PortFinder,
    sq_psn: u32,
}

impl QpHandle {
    /// Creates a QP in the INIT state. This is slow, so call it on the set-up thread.
    pub(super) fn create(port: LocalPort, params: QpParams) -> Result<Self, Error> {
        let LocalPort { device, port_gid, finder } = port;
        let QpParams { max_recv_wr, mw_count, has_short_send_queue, is_for_cm } = params;
        let name = &device.name;
        // A QP with its own receive queue takes a lease too, because the number of leases is what
        // limits the QPs to those for which the CQ was sized.
        let lease = device.credit_pool.lease().ok_or_else(|| {
            // The recall is too late for this attempt, but can make room for the next.
            device.recall_credits();
            Error::rdma(format!(
                "{name} has no receive buffers left for another peer: raise \
                 ms_async_rdma_pinned_bytes, and memlock with it"
            ))
        })?;
        let depth = device.send_queue_depth;
        let attr = QpInitAttr {
            port_num: port_gid.port,
            pkey_index: (!is_for_cm).then_some(port_gid.pkey_index),
            // One entry is for the drain WR.
            max_send_wr: depth + 1 - if has_short_send_queue { depth / 4 } else { 0 },
            max_recv_wr,
            max_inline_data: if finder.settings.use_inline { MAX_INLINE_DATA } else { 0 },
            mw_count,
        };
        let qp = QueuePair::new_rc(&device.raw, attr).map_err(|error| {
            Error::rdma(format!(
                "{name} cannot make a queue pair ({error}): check `ulimit -l`, and the card's \
                 limits in `ibv_devinfo -v`"
            ))
        })?;
        let qp_type = if max_recv_wr == 0 { QpType::RcOnSrq } else { QpType::Rc };
        let event_queue = device.register_qp(qp.qpn(), qp_type, port_gid);
        let resources =
            QpResources { qp, cm_id: None, lease, event_queue, device, connect_attempted: false };
        let sq_psn = fastrand::u32(..) & PSN_MASK;
        Ok(Self { resources: Some(resources), finder, sq_psn })
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.finder.settings
    }

    pub(super) fn port_gid(&self) -> &PortGid {
        &self.event_queue.port_gid
    }

    /// Returns the address that the peer needs to connect its own QP to this one.
    pub(super) fn local_addr(&self) -> QpAddr {
        let port_gid = self.port_gid();
        QpAddr { gid: port_gid.gid.value, lid: port_gid.lid, qpn: self.qp.qpn(), psn: self.sq_psn }
    }

    /// Returns the attributes for a connection to `peer` at the local port's MTU, with no RDMA
    /// READs. Each transport overrides some of them.
    pub(super) fn connect_attr(&self, peer: QpAddr) -> QpConnectAttr {
        QpConnectAttr {
            ah_attr: self.port_gid().ah_attr(peer.gid, peer.lid, self.settings()),
            path_mtu: self.port_gid().mtu,
            dest_qpn: peer.qpn,
            rq_psn: peer.psn & PSN_MASK,
            sq_psn: self.sq_psn,
            max_rd_atomic: 0,
            retries: self.settings().retries(),
        }
    }

    /// Moves the QP to RTS. That can block, so it is done on an `rdma-route-N` thread.
    pub(super) async fn connect(mut self, attr: QpConnectAttr) -> Result<Self, Error> {
        let setup = self.finder.setup.clone();
        let connect = move || {
            self.connect_attempted = true;
            match self.qp.modify_to_rts(&attr) {
                Ok(()) => Ok(self),
                Err(error) => Err(self.port_gid().no_path_error(&attr.ah_attr, &error)),
            }
        };
        setup.run_on_route_thread(connect).await
    }

    /// Posts the WRs that have been pushed to the QP.
    pub(super) fn post_send(&mut self) -> Result<(), Error> {
        // An idle QP keeps the buffers of its last unsignaled SENDs indefinitely. So once half of
        // the pool is in use, every post ends with a signaled WR.
        let send_pool = &self.device.pools.send;
        if send_pool.free_bytes() < send_pool.size() / 2 {
            self.qp.signal_last();
        }
        let posted =
            self.qp.post_send().map_err(|error| self.error(format!("cannot post: {error}")))?;
        if posted {
            self.device.stats.add(Stat::Doorbells, 1);
            let one_in = self.settings().inject_failures;
            if one_in > 0 && fastrand::u64(..one_in) == 0 {
                self.qp.modify_to_error()?;
            }
        }
        Ok(())
    }

    /// Pushes an RDMA READ, and counts it.
    pub(super) fn push_rdma_read(&mut self, target: Buffer, source: RemoteBuf) {
        self.device.stats.add(Stat::Reads, 1);
        self.device.stats.add(Stat::ReadBytes, target.len());
        self.qp.push_rdma_read(target, source);
    }

    /// Posts a buffer to the QP's own receive queue.
    pub(super) fn post_recv(&mut self, buffer: Buffer) -> Result<(), Error> {
        let posted = self.qp.post_recv(buffer);
        posted.map_err(|error| self.error(format!("cannot post a receive buffer: {error}")))
    }

    /// Returns the error for a failed completion, with the advice that fits the network.
    pub(super) fn completion_error(&self, error: WcError) -> Error {
        match error {
            WcError::RetryExceeded => {
                let text = self.error(format!("{error}: {}", self.port_gid().path_advice()));
                RdmaFaultKind::Blocked.because(text).into()
            }
            _ => self.error(error),
        }
    }

    /// Returns an error that names the device.
    pub(super) fn error(&self, cause: impl Display) -> Error {
        Error::rdma(format!("RDMA on {}: {cause}", self.device.name))
    }
}

impl Deref for QpHandle {
    type Target = QpResources;

    fn deref(&self) -> &QpResources {
        self.resources.as_ref().expect("only the drop takes the resources")
    }
}

impl DerefMut for QpHandle {
    fn deref_mut(&mut self) -> &mut QpResources {
        self.resources.as_mut().expect("only the drop takes the resources")
    }
}

impl Drop for QpHandle {
    fn drop(&mut self) {
        if let Some(resources) = self.resources.take() {
            self.finder.setup.submit(SetupJob::Drain(Box::new(resources)));
        }
    }
}
