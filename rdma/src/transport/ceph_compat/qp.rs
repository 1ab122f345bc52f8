//! The QP for a stock Ceph peer, which is the same in both dialects.

use osd_net_msgr::Error;

use crate::device::{BASE_CREDITS, Settings};
use crate::memory::Buffer;
use crate::transport::port_finder::LocalPort;
use crate::transport::qp_handle::{QpHandle, QpParams};
use crate::verbs::{RNR_RETRY_FOREVER, Retries};

const MIN_RECV_BUFFERS: usize = 2;
const MAX_RECV_BUFFERS: usize = 16;

/// This code asks a sender to wait 0.64 ms after an RNR NAK.
const MIN_RNR_TIMER: u8 = 12;

/// There are no credits, so RNR retries are the only flow control.
pub(super) fn retries(settings: &Settings) -> Retries {
    Retries { rnr_retry: RNR_RETRY_FOREVER, min_rnr_timer: MIN_RNR_TIMER, ..settings.retries() }
}

/// Creates a QP with its own receive queue, and the buffers that the caller must post to that. This is
/// slow, so call it on the set-up thread.
pub(super) fn create(port: LocalPort, is_for_cm: bool) -> Result<(QpHandle, Vec<Buffer>), Error> {
    let (bulk_pool, buffer_len) = (&port.device.pools.bulk, port.finder.settings.ceph_buffer_len);
    // The CQ has `BASE_CREDITS + depth + 1` entries for each peer. Whatever the receive queue may
    // need beyond the base is therefore taken from the send queue.
    let max_count = MAX_RECV_BUFFERS.min(BASE_CREDITS + port.device.send_queue_depth as usize / 4);
    // A peer gets a tenth of the free space, so later peers get fewer buffers instead of none.
    let count = (bulk_pool.free_bytes() / buffer_len / 10).clamp(MIN_RECV_BUFFERS, max_count);
    let buffers: Vec<_> = (0..count).map_while(|_| bulk_pool.alloc_reserved(buffer_len)).collect();
    if buffers.len() < MIN_RECV_BUFFERS {
        let name = &port.device.name;
        let advice = "raise ms_async_rdma_pinned_bytes, and memlock with it";
        return Err(Error::rdma(format!(
            "{name} has no buffers left for another Ceph peer: {advice}"
        )));
    }
    let max_recv_wr = buffers.len() as u32;
    let params = QpParams { max_recv_wr, mw_count: 0, has_short_send_queue: true, is_for_cm };
    Ok((QpHandle::create(port, params)?, buffers))
}
