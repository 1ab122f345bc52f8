//! An open device: the table of its QPs, its asynchronous events, and its loss.
//!
//! A device is either usable or lost. It is lost after a fatal event, a CQ error or its removal,
//! and it never recovers: every QP gets an error, and the device is closed when the last QP has
//! been destroyed. A later connection opens the card again as a new [`Device`].

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use dashmap::DashMap;
use parking_lot::Mutex;

use super::credit_pool::CreditPool;
use super::mr_layout::{MrLayout, Pools, SRQ_BUF_LEN};
use super::port_gid::PortGid;
use super::qp_events::{QpEventQueue, QpType};
use super::settings::Settings;
use super::stats::{DeviceStatus, Stats};
use crate::memory::{Extent, MemoryRegion};
use crate::verbs::{AsyncEvent, Cq, DeviceCaps, RawDevice, Srq};

/// An open device, with everything that its QPs share.
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) raw: Arc<dyn RawDevice>,
    /// The abilities of the card that the options allow.
    pub(crate) caps: DeviceCaps,
    pub(crate) region: Arc<MemoryRegion>,
    pub(crate) credit_pool: Arc<CreditPool>,
    pub(crate) pools: Pools,
    /// The length of the longest RDMA READ that this side can post.
    pub(crate) max_read_len: usize,
    /// How many WRs an RC QP may have outstanding.
    pub(crate) send_queue_depth: u32,
    /// What memlock is charged once the device has its guaranteed peers.
    pub(crate) memlock_bytes: usize,
    /// Whether the card has let an RC QP be connected to a multicast GID.
    pub(crate) takes_multicast_gid: AtomicBool,
    pub(crate) stats: Stats,
    /// Whether a port has changed since the ports were last queried. This merges a burst of events.
    port_changed: AtomicBool,
    /// The event queue of each QP, by QP number.
    pub(super) qps: DashMap<u32, Arc<QpEventQueue>>,
    pub(super) srq: Arc<Srq>,
    pub(super) polling: PollState,
    lost: AtomicBool,
}

/// The state that the threads which poll one CQ share. The `polling` module describes its use.
pub(super) struct PollState {
    /// This lock is held from a poll until its completions have been dispatched, so that each QP
    /// gets its completions in order. The vector collects the tasks to wake after a batch.
    pub(super) cq: Mutex<(Cq, Vec<Waker>)>,
    /// The number of workers that are busy-polling the CQ.
    pub(super) busy_pollers: AtomicUsize,
    /// Whether a CQ event has been requested and not yet taken. Arming can be a system call, so it
    /// is not repeated.
    pub(super) is_armed: AtomicBool,
    /// The eventfd that wakes the device's polling thread.
    pub(super) poller_eventfd: OnceLock<Arc<OwnedFd>>,
}

impl Device {
    pub(super) fn new(
        name: &str,
        raw: Arc<dyn RawDevice>,
        caps: DeviceCaps,
        (region, memory): (Arc<MemoryRegion>, Extent),
        layout: MrLayout,
        settings: &Settings,
    ) -> io::Result<Self> {
        let (srq_memory, pools) = layout.divide(memory, settings);
        let srq = Srq::new(raw.clone(), srq_memory, SRQ_BUF_LEN)?;
        let polling = PollState {
            cq: Mutex::new((Cq::new(srq.clone()), Vec::new())),
            busy_pollers: AtomicUsize::new(0),
            is_armed: AtomicBool::new(false),
            poller_eventfd: OnceLock::new(),
        };
        Ok(Self {
            name: name.to_owned(),
            raw,
            caps,
            region,
            credit_pool: CreditPool::new(layout.recv_buffers, caps.max_srq_wr > 0),
            pools,
            max_read_len: layout.max_read_len(),
            send_queue_depth: layout.send_queue_depth,
            memlock_bytes: layout.memlock_bytes(),
            takes_multicast_gid: AtomicBool::new(false),
            stats: Stats::default(),
            port_changed: AtomicBool::new(false),
            qps: DashMap::new(),
            srq,
            polling,
            lost: AtomicBool::new(false),
        })
    }

    pub(crate) fn has_srq(&self) -> bool {
        self.caps.max_srq_wr > 0
    }

    /// Creates the queue that receives the completions and errors of the QP `qpn`.
    pub(crate) fn register_qp(
        &self,
        qpn: u32,
        qp_type: QpType,
        port_gid: PortGid,
    ) -> Arc<QpEventQueue> {
        let queue = Arc::new(QpEventQueue::new(port_gid, qp_type, self.srq.max_completed_seq()));
        self.qps.insert(qpn, queue.clone());
        queue
    }

    /// Forgets a QP. Call this before destroying the QP, because the device then reuses its number.
    pub(crate) fn unregister_qp(&self, qpn: u32) {
        self.qps.remove(&qpn);
    }

    pub(super) fn event_queue(&self, qpn: u32) -> Option<Arc<QpEventQueue>> {
        self.qps.get(&qpn).map(|queue| queue.clone())
    }

    /// Handles all pending asynchronous events. Returns whether the caller must have the devices
    /// checked, because this one is lost, or a port has changed and no check is pending yet.
    pub(crate) fn handle_async_events(&self) -> bool {
        let mut port_changed = false;
        while !self.is_lost()
            && let Some(event) = self.raw.get_async_event()
        {
            match event {
                AsyncEvent::PortChanged => {
                    port_changed |= !self.port_changed.swap(true, Ordering::SeqCst)
                }
                AsyncEvent::DeviceFatal => self.mark_lost("it reported a fatal error"),
                AsyncEvent::QpLastWqeReached(qpn) => {
                    if let Some(queue) = self.event_queue(qpn) {
                        queue.set_last_wqe_reached();
                    }
                }
                AsyncEvent::QpFatal(qpn) => {
                    if let Some(queue) = self.event_queue(qpn) {
                        queue.report_error("the queue pair failed".into());
                    }
                }
            }
        }
        port_changed || self.is_lost()
    }

    /// If a port has changed, reports an error to each QP whose port, GID or partition has gone.
    pub(crate) fn fail_qps_without_port(&self) {
        if !self.port_changed.swap(false, Ordering::SeqCst) {
            return;
        }
        // A query can fail for lack of memory, which says nothing about the ports.
        let Ok(ports) = &self.raw.ports() else { return };
        for queue in self.qps.iter().filter(|queue| !queue.port_gid.is_active_in(ports)) {
            let port = queue.port_gid.port;
            queue.report_error(format!("port {port} went down or lost its address"));
        }
    }

    /// Marks the device as lost, and reports an error to every QP.
    pub(crate) fn mark_lost(&self, cause: &str) {
        if !self.lost.swap(true, Ordering::SeqCst) {
            let reason = format!("RDMA device {} is lost: {cause}", self.name);
            tracing::warn!("{reason}");
            self.qps.iter().for_each(|queue| queue.report_error(reason.clone()));
        }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.lost.load(Ordering::SeqCst)
    }

    /// Asks every QP to recall the borrowed credits of an idle peer. Calls are rate-limited.
    pub(crate) fn recall_credits(&self) {
        if self.has_srq() && self.credit_pool.try_begin_recall() {
            self.qps.iter().for_each(|queue| queue.request_credit_recall());
        }
    }

    pub(crate) fn status(&self) -> DeviceStatus {
        let ud_qps = self.qps.iter().filter(|queue| queue.qp_type == QpType::Ud).count();
        let receive_buffers = self.srq.buffer_count() + self.pools.recv.size() / SRQ_BUF_LEN;
        DeviceStatus {
            name: self.name.clone(),
            pinned_bytes: self.region.size(),
            memory_windows: self.caps.memory_windows,
            shared_receive_queue: self.has_srq(),
            guaranteed_peers: CreditPool::guaranteed_peers(receive_buffers),
            queue_pairs: self.qps.len().saturating_sub(ud_qps),
            datagram_pairs: ud_qps,
            receive_buffers,
            receive_buffers_held: self.srq.held(),
            receive_buffers_missing: self.srq.missing(),
            credits_promised: self.credit_pool.promised(),
            send_bytes_in_use: self.pools.send.used_bytes(),
            bulk_bytes_in_use: self.pools.bulk.used_bytes() + self.pools.bounce.used_bytes(),
            stats: self.stats.totals(),
        }
    }
}
