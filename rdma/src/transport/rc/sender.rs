//! The sending half of the RC transport. It turns the link's output into SENDs and memory window
//! binds, and invalidates the windows that the peer has read.

use std::task::Waker;

use bytes::Bytes;
use osd_net_msgr::wire::OutBuffer;
use osd_net_msgr::{Payload, perf};

use super::credits::Credits;
use super::imm_data::ImmData;
use super::limits::{NegotiatedLimits, RESERVED_FOR_CONTROL};
use super::rails::Rails;
use super::remote_buf::{self, RailKeys};
use crate::device::{Device, Stat};
use crate::memory::Sge;
use crate::transport::qp_handle::QpHandle;

/// A piece of a large payload needs two WRs: the bind and the SEND.
const MAX_WRS_PER_SEND: usize = 2;

pub(super) struct Sender {
    limits: NegotiatedLimits,
    /// The number of windows that the peer has read, and that wait for room in the send queue to be
    /// invalidated.
    pending_invalidations: usize,
    /// The shortest buffer that the peer fetches with RDMA READs.
    pub(super) bulk_threshold: usize,
    /// How many pieces have been advertised, and how many of them the peer has read.
    advertised: u64,
    read: u64,
    /// The next piece in the MR, with its keys, while the rails bind their windows to it.
    staged: Option<(Bytes, RailKeys)>,
}

/// The part of the output that the peer should fetch with its next RDMA READ.
struct BulkPiece {
    /// The number of stream bytes before the piece. They go in the SEND with its `RemoteBuf`.
    offset: usize,
    bytes: Bytes,
}

impl Sender {
    pub(super) fn new(limits: NegotiatedLimits, bulk_threshold: usize) -> Self {
        Self {
            limits,
            pending_invalidations: 0,
            bulk_threshold,
            advertised: 0,
            read: 0,
            staged: None,
        }
    }

    /// Records that the peer has read `count` more windows. An error is a protocol violation.
    pub(super) fn on_reads_reported(
        &mut self,
        count: u8,
        handle: &QpHandle,
    ) -> Result<(), &'static str> {
        self.pending_invalidations += usize::from(count);
        self.read += u64::from(count);
        if self.pending_invalidations > handle.qp.bound_mw_count() {
            return Err("the peer reports more READs than there are bound memory windows");
        }
        Ok(())
    }

    /// Pushes as many of the pending invalidations as fit in the send queue.
    pub(super) fn push_invalidations(&mut self, handle: &mut QpHandle, rails: &mut Rails) {
        rails.push_invalidations(self.read);
        let space = handle.qp.send_queue_space().saturating_sub(RESERVED_FOR_CONTROL);
        let count = self.pending_invalidations.min(space);
        if count > 0 {
            handle.qp.push_local_invalidates(count);
            self.pending_invalidations -= count;
            handle.device.stats.add(Stat::WindowInvalidations, count);
        }
    }

    /// Pushes data SENDs until `out` is empty, or until the credits, the send queue, the memory
    /// windows or the send pool run out, or a rail is still binding. The pool wakes `waker`, and a
    /// completion ends the other waits.
    pub(super) fn push_data(
        &mut self,
        out: &mut OutBuffer,
        credits: &mut Credits,
        handle: &mut QpHandle,
        rails: &mut Rails,
        waker: &Waker,
    ) {
        while !out.is_empty()
            && credits.has_data_credit()
            && handle.qp.send_queue_space() >= MAX_WRS_PER_SEND + RESERVED_FOR_CONTROL
        {
            let bulk = self.next_bulk_piece(out, handle);
            let has_free_mw = handle.qp.has_free_mw();
            if !has_free_mw && matches!(bulk, Some(BulkPiece { offset: 0, .. })) {
                break;
            }
            if let Some(BulkPiece { bytes, .. }) = bulk.as_ref().filter(|_| has_free_mw) {
                self.stage(bytes, &handle.device, rails);
                if rails.is_binding() {
                    break;
                }
            }
            let send_pool = &handle.device.pools.send;
            let Some(mut buffer) = send_pool.alloc(self.limits.max_send_len, Some(waker)) else {
                break;
            };
            let max_copy_len = match bulk {
                // A piece that waits for a window does not hold up the bytes before it.
                Some(BulkPiece { offset, .. }) if !has_free_mw || self.staged.is_some() => offset,
                // If the bulk pool is full, this SEND carries the start of the piece itself.
                _ => buffer.len(),
            };
            let mut len = out.move_to(&mut buffer[..max_copy_len]);
            handle.device.stats.add(Stat::SendBytesCopied, len);
            let (piece, keys) = self.staged.take().unzip();
            let (remote, keys) =
                (piece.and_then(|it| handle.qp.push_bind_mw(it)), keys.unwrap_or_default());
            if let Some(remote) = remote {
                out.advance(remote.length as usize);
                len += remote_buf::encode(remote, &keys, &mut buffer[len..]);
                self.advertised += 1;
                handle.device.stats.add(Stat::WindowBinds, 1);
            }
            buffer.truncate(len);
            let imm =
                ImmData { for_rails: !keys.is_empty(), ..credits.next_data_imm(remote.is_some()) };
            handle.qp.push_send(Some(buffer), Some(imm.pack()));
            handle.device.stats.add(Stat::Sends, 1);
            if len <= handle.qp.max_inline_data() {
                handle.device.stats.add(Stat::InlineSends, 1);
            }
            if imm.last_credit {
                handle.device.stats.add(Stat::CreditStalls, 1);
            }
        }
    }

    /// Brings the next piece into the MR, if there is room, and has the rails bind their windows to it.
    fn stage(&mut self, bytes: &Bytes, device: &Device, rails: &mut Rails) {
        if self.staged.is_none() {
            let piece = to_registered(bytes, device);
            self.staged =
                piece.map(|piece| (piece.clone(), rails.push_binds(self.advertised, &piece)));
        }
    }

    /// Returns the first piece of the next large buffer in `out`, provided that the bytes before it
    /// fit in one SEND together with a `RemoteBuf`.
    fn next_bulk_piece(&self, out: &OutBuffer, handle: &QpHandle) -> Option<BulkPiece> {
        let NegotiatedLimits { max_send_len, max_read_len, rails, .. } = self.limits;
        if max_read_len < max_send_len || !handle.device.caps.memory_windows {
            return None;
        }
        let max_offset = max_send_len - remote_buf::encoded_len(rails);
        let (offset, bytes) = out.find_shared(self.bulk_threshold, max_offset)?;
        // The pieces are of equal length, because a short remainder would have to be copied. They end with a page,
        // so that the peer can keep each as it is.
        let piece_count = bytes.len().div_ceil(max_read_len);
        let len = bytes.len().div_ceil(piece_count).next_multiple_of(Payload::BLOCK_LEN);
        Some(BulkPiece { offset, bytes: bytes.slice(..len.min(max_read_len).min(bytes.len())) })
    }
}

/// Returns `bytes` if they lie in the device's MR, and otherwise a copy in the bulk pool. Returns
/// `None` if the pool has no room for the copy.
fn to_registered(bytes: &Bytes, device: &Device) -> Option<Bytes> {
    if device.region.contains(Sge::from_slice(bytes)) {
        return Some(bytes.clone());
    }
    let mut copy = device.pools.bulk.alloc(bytes.len(), None)?;
    copy.copy_from_slice(bytes);
    perf::add_copy(bytes.len());
    device.stats.add(Stat::BulkBytesCopied, bytes.len());
    Some(Bytes::from_owner(copy))
}
