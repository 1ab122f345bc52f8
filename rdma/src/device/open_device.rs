//! An open device: opening it, the table of its QPs, its asynchronous events, and its loss.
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
use rustix::process::{Resource, getrlimit};

use super::credit_pool::CreditPool;
use super::mr_layout::{MrLayout, Pools, SRQ_BUF_LEN};
use super::port_gid::PortGid;
use super::qp_events::{QpEventQueue, QpType};
use super::settings::Settings;
use super::stats::{DeviceStatus, Stats};
use crate::memory::MemoryRegion;
use crate::verbs::{AsyncEvent, Cq, Port, RawDevice, Srq, Verbs};

const MIN_BUDGET: usize = 1 << 20;

/// An open device, with everything that its QPs share.
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) raw: Arc<dyn RawDevice>,
    pub(crate) region: Arc<MemoryRegion>,
    pub(crate) credit_pool: Arc<CreditPool>,
    pub(crate) pools: Pools,
    /// The length of the longest RDMA READ that this side can post.
    pub(crate) max_read_len: usize,
    pub(crate) stats: Stats,
    /// The event queue of each QP, by QP number.
    qps: DashMap<u32, Arc<QpEventQueue>>,
    srq: Arc<Srq>,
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
    /// Opens a device with `settings.pinned_bytes` of pinned memory. If memlock or the device's
    /// queue limits forbid that, this retries with smaller budgets and logs a warning.
    pub(crate) fn open(
        verbs: &dyn Verbs,
        name: &str,
        settings: &Settings,
    ) -> io::Result<Arc<Self>> {
        let memlock =
            getrlimit(Resource::Memlock).current.map_or(usize::MAX, |limit| limit as usize);
        let (mut bytes, mut advice) = (settings.pinned_bytes, "");
        let device = loop {
            let error = match Self::open_with_layout(verbs, name, MrLayout(bytes), settings) {
                Ok(device) => break device,
                Err(error) => error,
            };
            let ceiling;
            (ceiling, advice) = match error.kind() {
                io::ErrorKind::OutOfMemory => {
                    (memlock, "raise `ulimit -l`, or LimitMEMLOCK under systemd")
                }
                io::ErrorKind::QuotaExceeded => {
                    (bytes, "its queues are too short; lower ms_async_rdma_send_queue_depth")
                }
                _ => return Err(error),
            };
            if bytes <= MIN_BUDGET {
                return Err(io::Error::other(format!("cannot pin even 1 MiB: {advice}")));
            }
            // A quarter of the memlock limit is left for the queues that the driver pins.
            bytes = (bytes.min(ceiling) / 4 * 3).max(MIN_BUDGET);
        };
        if bytes < settings.pinned_bytes {
            let [(mib, peers), (full_mib, full_peers)] =
                [bytes, settings.pinned_bytes].map(|bytes| {
                    (bytes >> 20, CreditPool::guaranteed_peers(MrLayout(bytes).srq_buffers()))
                });
            tracing::warn!(
                "{name} pins {mib} MiB, enough for {peers} RDMA connections; the full {full_mib} \
                 MiB would serve {full_peers}: {advice}"
            );
        }
        Ok(Arc::new(device))
    }

    fn open_with_layout(
        verbs: &dyn Verbs,
        name: &str,
        layout: MrLayout,
        settings: &Settings,
    ) -> io::Result<Self> {
        let (region, memory) = MemoryRegion::map(layout.region_len())?;
        let raw = verbs.open_device(name, region.clone(), layout.queue_sizes(settings))?;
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
            region,
            credit_pool: CreditPool::new(layout.srq_buffers()),
            pools,
            max_read_len: layout.max_read_len(),
            stats: Stats::default(),
            qps: DashMap::new(),
            srq,
            polling,
            lost: AtomicBool::new(false),
        })
    }

    /// Creates the queue that receives the completions and errors of the QP `qpn`.
    pub(crate) fn register_qp(
        &self,
        qpn: u32,
        qp_type: QpType,
        port_gid: PortGid,
    ) -> Arc<QpEventQueue> {
        let queue = Arc::new(QpEventQueue::new(port_gid, qp_type));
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

    /// Handles all pending asynchronous events. Returns whether a port has changed or the device is
    /// lost, in which case the caller must have the ports listed again.
    pub(crate) fn handle_async_events(&self) -> bool {
        let mut port_changed = false;
        while !self.is_lost()
            && let Some(event) = self.raw.get_async_event()
        {
            match event {
                AsyncEvent::PortChanged => port_changed = true,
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

    /// Reports an error to each QP whose port and GID are not active in `ports`.
    pub(crate) fn fail_qps_without_port(&self, ports: &[Port]) {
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
        if self.credit_pool.try_begin_recall() {
            self.qps.iter().for_each(|queue| queue.request_credit_recall());
        }
    }

    /// Stops the credit pool from promising the SRQ buffers that the driver has lost.
    pub(crate) fn account_for_missing_srq_buffers(&self) {
        self.credit_pool.set_missing(self.srq.missing());
    }

    pub(crate) fn status(&self) -> DeviceStatus {
        let ud_qps = self.qps.iter().filter(|queue| queue.qp_type == QpType::Ud).count();
        DeviceStatus {
            name: self.name.clone(),
            pinned_bytes: self.region.size(),
            memory_windows: self.raw.caps().memory_windows,
            queue_pairs: self.qps.len().saturating_sub(ud_qps),
            datagram_pairs: ud_qps,
            receive_buffers: self.srq.buffer_count(),
            receive_buffers_held: self.srq.held(),
            receive_buffers_missing: self.srq.missing(),
            credits_promised: self.credit_pool.promised(),
            send_bytes_in_use: self.pools.send.used_bytes(),
            bulk_bytes_in_use: self.pools.bulk.used_bytes() + self.pools.bounce.used_bytes(),
            stats: self.stats.totals(),
        }
    }
}
