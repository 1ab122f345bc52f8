//! A queue pair (QP) that owns the memory of its work requests and memory windows.
//!
//! # The send queue
//!
//! 1. The `push_*` methods add WRs to a list. The caller first checks
//!    [`send_queue_space`](QueuePair::send_queue_space).
//! 2. [`post_send`](QueuePair::post_send) posts the whole list with one doorbell.
//! 3. [`complete_sends`](QueuePair::complete_sends) takes a completion. A send queue finishes its
//!    WRs in order, so this releases the memory of that WR and of all earlier ones. Most WRs can
//!    therefore be unsignaled.
//!
//! # The receive queue
//!
//! A QP that does not use the SRQ has a fixed set of receive buffers. For each receive completion,
//! call [`received`](QueuePair::received) to read the bytes, and then
//! [`repost_recv`](QueuePair::repost_recv).

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::ah::AddressHandle;
use super::attr::QpConnectAttr;
use super::cq::CompletedWr;
use super::mw::{MemoryWindows, RemoteBuf};
use super::raw::RawQp;
use super::wr::{SendOp, SendWr, WrId};
use crate::memory::{Buffer, Sge};

/// After this many unsignaled WRs, the last WR of the list is signaled.
const SIGNAL_INTERVAL: usize = 16;

pub(crate) struct QueuePair {
    /// This field comes first, so that the QP is destroyed before any memory that it may use is
    /// freed.
    raw: Box<dyn RawQp>,
    /// The limit on `outstanding`, not counting the drain WR.
    send_depth: usize,
    /// The WRs that have been pushed and not yet posted.
    unposted: Vec<SendWr>,
    /// The memory of each WR that is not known to have finished, oldest first. The last entries
    /// belong to `unposted`.
    outstanding: VecDeque<WrMemory>,
    /// The sequence number of the first entry of `outstanding`.
    oldest_seq: u64,
    /// The number of WRs since the last signaled one.
    unsignaled: usize,
    windows: MemoryWindows,
    recv_slots: Vec<RecvSlot>,
}

/// What must stay alive until a WR of the send queue has finished.
#[expect(dead_code, reason = "most of these fields exist only to be dropped at the right time")]
enum WrMemory {
    None,
    /// The post copies an inline SEND, so this buffer is freed straight after the post.
    InlineSend(Buffer),
    Send(Buffer),
    UdSend(Buffer, Arc<dyn AddressHandle>),
    ReadTarget(Buffer),
    /// The peer can still read a window's payload until the invalidation has finished.
    Invalidated(Bytes),
}

/// One buffer of the QP's own receive queue.
struct RecvSlot {
    buffer: Buffer,
    is_posted: bool,
}

impl QueuePair {
    /// Wraps `raw`, and posts `recv_buffers` to its own receive queue.
    ///
    /// `max_send_wr` is the depth with which `raw` was created. One entry of that is kept for
    /// [`post_drain_wr`](Self::post_drain_wr).
    pub(crate) fn new(
        raw: Box<dyn RawQp>,
        max_send_wr: u32,
        recv_buffers: Vec<Buffer>,
    ) -> io::Result<Self> {
        let slots = recv_buffers.into_iter().map(|buffer| RecvSlot { buffer, is_posted: false });
        let mut qp = Self {
            windows: MemoryWindows::new(raw.mw_rkeys()),
            raw,
            send_depth: max_send_wr as usize - 1,
            unposted: Vec::new(),
            outstanding: VecDeque::new(),
            oldest_seq: 0,
            unsignaled: 0,
            recv_slots: slots.collect(),
        };
        (0..qp.recv_slots.len()).try_for_each(|index| qp.post_recv(index))?;
        Ok(qp)
    }

    pub(crate) fn qpn(&self) -> u32 {
        self.raw.qpn()
    }

    /// See [`RawQp::modify_to_rts`], which can block.
    pub(crate) fn modify_to_rts(&mut self, attr: &QpConnectAttr) -> io::Result<()> {
        self.raw.modify_to_rts(attr)
    }

    /// See [`RawQp::modify_to_error`].
    pub(crate) fn modify_to_error(&mut self) -> io::Result<()> {
        self.raw.modify_to_error()
    }

    /// Returns how many more WRs fit in the send queue. This is independent of the peer's credits.
    pub(crate) fn send_queue_space(&self) -> usize {
        self.send_depth.saturating_sub(self.outstanding.len())
    }

    pub(crate) fn is_send_queue_empty(&self) -> bool {
        self.outstanding.is_empty()
    }

    pub(crate) fn has_free_mw(&self) -> bool {
        self.windows.has_free()
    }

    pub(crate) fn bound_mw_count(&self) -> usize {
        self.windows.bound_count()
    }

    /// Adds a SEND, which is inline if it is short enough. With no buffer, the SEND has no bytes.
    pub(crate) fn push_send(&mut self, buffer: Option<Buffer>, imm_data: Option<u32>) {
        let sge = buffer.as_ref().map_or(Sge::default(), Buffer::sge);
        let inline = sge.length as usize <= self.raw.max_inline_data();
        let memory = match buffer {
            None => WrMemory::None,
            Some(buffer) if inline => WrMemory::InlineSend(buffer),
            Some(buffer) => WrMemory::Send(buffer),
        };
        self.push(SendOp::Send { sge, imm_data, inline }, memory);
    }

    /// Adds a signaled UD SEND to the QP `remote_qpn` on the port that `ah` leads to.
    pub(crate) fn push_ud_send(
        &mut self,
        ah: Arc<dyn AddressHandle>,
        remote_qpn: u32,
        buffer: Buffer,
    ) {
        let op = SendOp::UdSend { sge: buffer.sge(), ah: ah.handle(), remote_qpn };
        self.push(op, WrMemory::UdSend(buffer, ah));
        self.signal_last();
    }

    /// Adds a signaled RDMA READ. [`complete_sends`](Self::complete_sends) returns `target`.
    pub(crate) fn push_rdma_read(&mut self, target: Buffer, source: RemoteBuf) {
        let RemoteBuf { addr: remote_addr, rkey, .. } = source;
        let op = SendOp::RdmaRead { sge: target.sge(), remote_addr, rkey };
        self.push(op, WrMemory::ReadTarget(target));
        self.signal_last();
    }

    /// Adds a bind that lets the peer read `payload`, which must lie in the MR. Returns `None` if
    /// no window is free.
    pub(crate) fn push_bind_mw(&mut self, payload: Bytes) -> Option<RemoteBuf> {
        let (bind, remote) = self.windows.bind(payload)?;
        self.push(bind, WrMemory::None);
        Some(remote)
    }

    /// Adds invalidations of the `count` oldest windows. The last is signaled, and its completion
    /// releases all of their payloads.
    pub(crate) fn push_local_invalidates(&mut self, count: usize) {
        for _ in 0..count {
            let Some((invalidate, payload)) = self.windows.invalidate_oldest() else { break };
            self.push(invalidate, WrMemory::Invalidated(payload));
        }
        if count > 0 {
            self.signal_last();
        }
    }

    /// Makes the last unposted WR signaled, if there is one.
    pub(crate) fn signal_last(&mut self) {
        let next_seq = self.next_seq();
        if let Some(wr) = self.unposted.last_mut() {
            wr.wr_id = WrId::Send { seq: next_seq - 1, signaled: true }.pack();
            wr.signaled = true;
            self.unsignaled = 0;
        }
    }

    fn push(&mut self, op: SendOp, memory: WrMemory) {
        let wr_id = WrId::Send { seq: self.next_seq(), signaled: false }.pack();
        self.unposted.push(SendWr { wr_id, signaled: false, op });
        self.outstanding.push_back(memory);
        self.unsignaled += 1;
    }

    fn next_seq(&self) -> u64 {
        self.oldest_seq + self.outstanding.len() as u64
    }

    /// Posts the WRs that have been pushed, and returns whether there were any.
    pub(crate) fn post_send(&mut self) -> io::Result<bool> {
        if self.unposted.is_empty() {
            return Ok(false);
        }
        // Only a completion frees send queue entries. So a shallow queue signals sooner, or it
        // could fill up with unsignaled WRs and stall for ever.
        if self.unsignaled >= SIGNAL_INTERVAL.min(self.send_depth / 2) {
            self.signal_last();
        }
        // SAFETY: `outstanding` and `windows` own the memory of every WR until a `CompletedWr`
        // shows that the WR has finished, or until `raw` is gone. Nothing can write to `Bytes`.
        let result = unsafe { self.raw.post_send(&self.unposted) };
        for memory in self.outstanding.iter_mut().rev().take(self.unposted.len()) {
            if matches!(memory, WrMemory::InlineSend(_)) {
                *memory = WrMemory::None;
            }
        }
        self.unposted.clear();
        result.map(|()| true)
    }

    /// Posts a signaled empty SEND on a QP in the error state, as the kernel's `ib_drain_sq` does.
    /// Its flush comes after that of every other WR, and leaves the send queue empty.
    pub(crate) fn post_drain_wr(&mut self) -> io::Result<()> {
        self.push_send(None, None);
        self.signal_last();
        self.post_send().map(drop)
    }

    /// Releases the memory of `wr` and of all earlier WRs, and yields the buffers of the READs
    /// among them. A completion of any other queue releases nothing.
    pub(crate) fn complete_sends(
        &mut self,
        wr: &CompletedWr,
    ) -> impl Iterator<Item = Buffer> + use<'_> {
        let posted = (self.outstanding.len() - self.unposted.len()) as u64;
        let count = match wr.wr_id {
            WrId::Send { seq, .. } if wr.qpn == self.qpn() => {
                (seq + 1).saturating_sub(self.oldest_seq).min(posted)
            }
            _ => 0,
        };
        self.oldest_seq += count;
        self.outstanding.drain(..count as usize).filter_map(|memory| match memory {
            WrMemory::ReadTarget(buffer) => Some(buffer),
            _ => None,
        })
    }

    /// Returns the bytes that arrived, or `None` if `wr` is not of this QP's own receive queue.
    pub(crate) fn received(&mut self, wr: &CompletedWr) -> Option<&[u8]> {
        let WrId::Recv(index) = wr.wr_id else { return None };
        let is_ours = wr.qpn == self.qpn();
        let slot = self.recv_slots.get_mut(index as usize).filter(|_| is_ours)?;
        slot.is_posted = false;
        slot.buffer.get(..wr.byte_len)
    }

    /// Posts the buffer of `wr` again. Unless [`received`](Self::received) has been called for
    /// `wr`, this does nothing.
    pub(crate) fn repost_recv(&mut self, wr: CompletedWr) -> io::Result<()> {
        match wr.wr_id {
            WrId::Recv(index) => self.post_recv(index as usize),
            _ => Ok(()),
        }
    }

    fn post_recv(&mut self, index: usize) -> io::Result<()> {
        let Some(slot) = self.recv_slots.get_mut(index).filter(|slot| !slot.is_posted) else {
            return Ok(());
        };
        slot.is_posted = true;
        // SAFETY: the buffer is next read by `received`, which needs this WR's `CompletedWr`.
        unsafe { self.raw.post_recv(WrId::Recv(index as u32).pack(), slot.buffer.sge()) }
    }
}
