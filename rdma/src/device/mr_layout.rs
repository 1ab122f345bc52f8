//! How a device's budget of pinned memory is divided, and how large that makes its queues.
//!
//! | Part | Share |
//! | --- | --- |
//! | Receive buffers | 1/2, or as many as the card's SRQ and CQ can serve |
//! | [`Pools::send`] | 1/8 |
//! | [`Pools::ud`] | 1/32 |
//! | [`Pools::bulk`] and [`Pools::bounce`] | The rest, 11/32 |

use std::sync::Arc;

use super::credit_pool::{BASE_CREDITS, CreditPool};
use super::settings::Settings;
use crate::memory::{Arena, Extent};
use crate::verbs::DeviceCaps;

/// The length of an SRQ buffer, and so of the longest SEND.
pub(crate) const SRQ_BUF_LEN: usize = 16 << 10;

pub(crate) const UD_MAX_SEND_WR: usize = 64;
pub(crate) const UD_MAX_RECV_WR: usize = 64;

/// The CQ is sized for this many UD QPs. An OSD has two on each network.
const MAX_UD_QPS: usize = 16;

/// The upper bound of [`MrLayout::max_read_len`].
const MAX_READ_LEN: usize = 1 << 20;

const UD_WRS: usize = MAX_UD_QPS * (UD_MAX_SEND_WR + UD_MAX_RECV_WR);

/// A driver pins the queues that it shares with the card. These are the sizes of mlx5's entries, for
/// which a send queue of 64 takes 32 KiB.
const CQE_BYTES: usize = 64;
const SEND_WQE_BYTES: usize = 512;

const PAGE_SIZE: usize = 4096;
const UD_GRANULARITY: usize = 64;

/// The parts of one device's MR, which follow from the number of bytes that it pins.
#[derive(Clone, Copy)]
pub(super) struct MrLayout {
    bytes: usize,
    /// How often the region will be registered.
    registrations: usize,
    pub(super) recv_buffers: usize,
    pub(super) send_queue_depth: u32,
    has_srq: bool,
}

/// The buffer pools of one device, all of which lie in its MR.
pub(crate) struct Pools {
    /// The receive buffers of a card without an SRQ. On any other this pool is empty.
    pub(crate) recv: Arc<Arena>,
    /// Buffers for the SENDs of RC QPs.
    pub(crate) send: Arc<Arena>,
    /// Large payloads, which the embedder may keep for as long as it likes, and the receive buffers
    /// of stock Ceph peers.
    pub(crate) bulk: Arc<Arena>,
    /// Targets for RDMA READs while `bulk` is full. Their bytes are copied out on completion, so
    /// this pool never stays full.
    pub(crate) bounce: Arc<Arena>,
    /// Buffers for heartbeats. The pool is separate so that no flood of messages can exhaust it.
    pub(crate) ud: Arc<Arena>,
}

impl MrLayout {
    /// A short SRQ or CQ limits only the number of peers. The memory that this saves goes to payloads.
    pub(super) fn new(
        bytes: usize,
        registrations: usize,
        caps: DeviceCaps,
        settings: &Settings,
    ) -> Self {
        let has_srq = caps.max_srq_wr > 0;
        let send_queue_depth = settings.send_queue_depth.min(caps.max_qp_wr.saturating_sub(1));
        let wrs_per_qp = BASE_CREDITS + send_queue_depth as usize + 1;
        let recv_buffers = (bytes / 2 / SRQ_BUF_LEN)
            .min(if has_srq { caps.max_srq_wr as usize } else { usize::MAX })
            .min((caps.max_cqe as usize).saturating_sub(UD_WRS) / wrs_per_qp * BASE_CREDITS);
        Self { bytes, registrations, recv_buffers, send_queue_depth, has_srq }
    }

    pub(super) fn region_len(self) -> usize {
        self.bytes / PAGE_SIZE * PAGE_SIZE
    }

    pub(super) fn srq_buffers(self) -> usize {
        if self.has_srq { self.recv_buffers } else { 0 }
    }

    pub(super) fn guaranteed_peers(self) -> usize {
        CreditPool::guaranteed_peers(self.recv_buffers)
    }

    /// Returns what memlock is charged once the device has its guaranteed peers.
    pub(super) fn memlock_bytes(self) -> usize {
        let qp_bytes = (self.send_queue_depth as usize + 1).next_power_of_two() * SEND_WQE_BYTES;
        self.region_len() * self.registrations
            + self.cqe() * CQE_BYTES
            + self.guaranteed_peers() * qp_bytes
    }

    /// Returns the length of the longest RDMA READ. A longer payload is split over several memory
    /// windows, which also pipelines its transfer.
    pub(super) fn max_read_len(self) -> usize {
        (1 << (self.bytes / 32).ilog2()).min(MAX_READ_LEN)
    }

    /// Sizes the CQ for every WR that can be outstanding at once. A flush completes unsignaled WRs
    /// too, and a CQ overrun would be fatal for the whole device.
    pub(super) fn cqe(self) -> usize {
        let max_rc_qps = self.recv_buffers / BASE_CREDITS;
        self.recv_buffers + max_rc_qps * (self.send_queue_depth as usize + 1) + UD_WRS
    }

    /// Cuts the whole MR into the memory of the SRQ and the pools.
    pub(super) fn divide(self, mut memory: Extent, settings: &Settings) -> (Extent, Pools) {
        let (srq_buffers, max_read_len) = (self.srq_buffers(), self.max_read_len());
        let srq_memory = memory.split_to(srq_buffers * SRQ_BUF_LEN);
        let recv_bytes = (self.recv_buffers - srq_buffers) * SRQ_BUF_LEN;
        let recv = Arena::new(memory.split_to(recv_bytes), SRQ_BUF_LEN);
        let send =
            Arena::new(memory.split_to(self.bytes / 8 / SRQ_BUF_LEN * SRQ_BUF_LEN), SRQ_BUF_LEN);
        let bounce = Arena::new(memory.split_to(2 * max_read_len), max_read_len);
        let ud =
            Arena::new(memory.split_to(self.bytes / 32 / PAGE_SIZE * PAGE_SIZE), UD_GRANULARITY);
        // A stock Ceph peer cannot fall back to TCP, so payloads must leave room for its buffers.
        let ceph_reserve = if settings.ceph_peers { memory.size() / 4 } else { 0 };
        let bulk = Arena::with_reserve(memory, PAGE_SIZE, ceph_reserve);
        (srq_memory, Pools { recv, send, bulk, bounce, ud })
    }
}
