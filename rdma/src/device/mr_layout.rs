//! How a device's budget of pinned memory is divided, and how large that makes its queues.
//!
//! | Part | Share |
//! | --- | --- |
//! | SRQ buffers | 1/2 |
//! | [`Pools::send`] | 1/8 |
//! | [`Pools::ud`] | 1/32 |
//! | [`Pools::bulk`] and [`Pools::bounce`] | The rest, 11/32 |

use std::sync::Arc;

use super::credit_pool::BASE_CREDITS;
use super::settings::Settings;
use crate::memory::{Arena, Extent};
use crate::verbs::QueueSizes;

/// The length of an SRQ buffer, and so of the longest SEND.
pub(crate) const SRQ_BUF_LEN: usize = 16 << 10;

pub(crate) const UD_MAX_SEND_WR: usize = 64;
pub(crate) const UD_MAX_RECV_WR: usize = 64;

/// The CQ is sized for this many UD QPs. An OSD has two on each network.
const MAX_UD_QPS: usize = 16;

/// The upper bound of [`MrLayout::max_read_len`].
const MAX_READ_LEN: usize = 1 << 20;

const PAGE_SIZE: usize = 4096;
const UD_GRANULARITY: usize = 64;

/// The parts of one device's MR, which follow from the number of bytes that it pins.
#[derive(Clone, Copy)]
pub(super) struct MrLayout(pub(super) usize);

/// The buffer pools of one device, all of which lie in its MR.
pub(crate) struct Pools {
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
    pub(super) fn region_len(self) -> usize {
        self.0 / PAGE_SIZE * PAGE_SIZE
    }

    pub(super) fn srq_buffers(self) -> usize {
        self.0 / 2 / SRQ_BUF_LEN
    }

    /// Returns the length of the longest RDMA READ. A longer payload is split over several memory
    /// windows, which also pipelines its transfer.
    pub(super) fn max_read_len(self) -> usize {
        (1 << (self.0 / 32).ilog2()).min(MAX_READ_LEN)
    }

    /// Sizes the CQ for every WR that can be outstanding at once. A flush completes unsignaled WRs
    /// too, and a CQ overrun would be fatal for the whole device.
    pub(super) fn queue_sizes(self, settings: &Settings) -> QueueSizes {
        let srq_wrs = self.srq_buffers();
        let max_rc_qps = srq_wrs / BASE_CREDITS;
        let rc_send_wrs = max_rc_qps * (settings.send_queue_depth as usize + 1);
        let ud_wrs = MAX_UD_QPS * (UD_MAX_SEND_WR + UD_MAX_RECV_WR);
        QueueSizes { srq_max_wr: srq_wrs as u32, cqe: (srq_wrs + rc_send_wrs + ud_wrs) as u32 }
    }

    /// Cuts the whole MR into the memory of the SRQ and the pools.
    pub(super) fn divide(self, mut memory: Extent, settings: &Settings) -> (Extent, Pools) {
        let (srq_buffers, max_read_len) = (self.srq_buffers(), self.max_read_len());
        let srq_memory = memory.split_to(srq_buffers * SRQ_BUF_LEN);
        let send = Arena::new(memory.split_to(srq_buffers / 4 * SRQ_BUF_LEN), SRQ_BUF_LEN);
        let bounce = Arena::new(memory.split_to(2 * max_read_len), max_read_len);
        let ud = Arena::new(memory.split_to(self.0 / 32 / PAGE_SIZE * PAGE_SIZE), UD_GRANULARITY);
        // A stock Ceph peer cannot fall back to TCP, so payloads must leave room for its buffers.
        let ceph_reserve = if settings.ceph_peers { memory.size() / 4 } else { 0 };
        let bulk = Arena::with_reserve(memory, PAGE_SIZE, ceph_reserve);
        (srq_memory, Pools { send, bulk, bounce, ud })
    }
}
