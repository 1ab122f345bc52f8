//! A device's shared receive queue (SRQ), which owns its buffers.
//!
//! A buffer is either posted or held by one [`RecvBuf`]. Polling its completion creates the
//! `RecvBuf`, and dropping that posts the buffer again, so no code path can leak a buffer.
//!
//! A driver can lose one, though: some never complete the buffer that a QP was filling when it
//! failed. [`Srq::missing`] detects this, and [`Srq::repost_lost`] mends it.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::raw::RawDevice;
use super::wr::{WorkCompletion, WrId};
use crate::memory::{Extent, Sge};

const NOT_POSTED: u64 = u64::MAX;

pub(crate) struct Srq {
    /// The device also holds the region, so the buffers stay mapped for as long as the SRQ exists.
    device: Arc<dyn RawDevice>,
    /// The buffers, which are of equal length and lie end to end.
    memory: Extent,
    buf_len: usize,
    /// The number of buffers that are not posted.
    held: AtomicUsize,
    /// For each buffer, the sequence number of its post, or [`NOT_POSTED`].
    post_seqs: Vec<AtomicU64>,
    /// This lock is held during a post, so that the sequence numbers follow the SRQ's own order.
    next_post_seq: Mutex<u64>,
    max_completed_seq: AtomicU64,
}

impl Srq {
    /// Cuts `memory`, which must lie in the device's MR, into buffers and posts all of them. For a device
    /// that has no SRQ, `memory` is empty.
    pub(crate) fn new(
        device: Arc<dyn RawDevice>,
        memory: Extent,
        buf_len: usize,
    ) -> io::Result<Arc<Self>> {
        let srq = Self {
            post_seqs: (0..memory.size() / buf_len).map(|_| AtomicU64::new(NOT_POSTED)).collect(),
            device,
            memory,
            buf_len,
            held: AtomicUsize::new(0),
            next_post_seq: Mutex::new(0),
            max_completed_seq: AtomicU64::new(0),
        };
        for index in 0..srq.buffer_count() as u32 {
            // SAFETY: no `RecvBuf` exists yet, and each buffer is posted once.
            unsafe { srq.post(index) }?;
        }
        Ok(Arc::new(srq))
    }

    pub(super) fn device(&self) -> &dyn RawDevice {
        &*self.device
    }

    pub(crate) fn buffer_count(&self) -> usize {
        self.post_seqs.len()
    }

    /// Returns how many buffers have completed and have not been posted again.
    pub(crate) fn held(&self) -> usize {
        self.held.load(Ordering::Relaxed)
    }

    /// Returns how many buffers have not completed although one that was posted later has.
    ///
    /// A device takes buffers in order. So each of these is being filled just now, or is lost.
    pub(crate) fn missing(&self) -> usize {
        self.posted_before(self.max_completed_seq()).count()
    }

    /// Returns the highest sequence number among the posts that have completed.
    pub(crate) fn max_completed_seq(&self) -> u64 {
        self.max_completed_seq.load(Ordering::Relaxed)
    }

    fn posted_before(&self, seq: u64) -> impl Iterator<Item = usize> {
        (0..self.buffer_count())
            .filter(move |index| self.post_seqs[*index].load(Ordering::Relaxed) < seq)
    }

    /// Posts each buffer again that is older than `seq` and has not completed. Returns their number.
    ///
    /// # Safety
    /// Every QP that could have taken such a buffer must have been destroyed, and must have no
    /// completion left in the CQ.
    pub(super) unsafe fn repost_lost(&self, seq: u64) -> usize {
        let repost = |index: &usize| {
            let old_seq = self.post_seqs[*index].load(Ordering::Relaxed);
            // SAFETY: the device has taken the buffer, and the caller guarantees that it is done with it.
            let posted = unsafe { self.post(*index as u32) };
            posted.inspect_err(|_| self.post_seqs[*index].store(old_seq, Ordering::Relaxed)).is_ok()
        };
        self.posted_before(seq.min(self.max_completed_seq())).filter(repost).count()
    }

    /// Takes ownership of the buffer that `wc` completes.
    ///
    /// # Safety
    /// `wc` must be the completion of buffer `index` of this SRQ, and may be passed here only once.
    pub(super) unsafe fn complete(self: &Arc<Self>, index: u32, wc: &WorkCompletion) -> RecvBuf {
        self.held.fetch_add(1, Ordering::Relaxed);
        let seq = self.post_seqs[index as usize].swap(NOT_POSTED, Ordering::Relaxed);
        self.max_completed_seq.fetch_max(seq, Ordering::Relaxed);
        let len = self.buf_len.min(wc.byte_len as usize);
        RecvBuf { srq: self.clone(), index, len, seq, imm_data: wc.imm_data }
    }

    /// # Safety
    /// The buffer must be neither posted nor borrowed.
    unsafe fn post(&self, index: u32) -> io::Result<()> {
        let addr = self.buffer_ptr(index).expose_provenance() as u64;
        let sge = Sge { addr, length: self.buf_len as u32 };
        let mut next_seq = self.next_post_seq.lock();
        self.post_seqs[index as usize].store(*next_seq, Ordering::Relaxed);
        *next_seq += 1;
        // SAFETY: the buffer is next read through the `RecvBuf` that its completion creates.
        unsafe { self.device.post_srq_recv(WrId::SrqRecv(index).pack(), sge) }
    }

    fn buffer_ptr(&self, index: u32) -> *mut u8 {
        self.memory.ptr_at(index as usize * self.buf_len)
    }
}

/// An SRQ buffer that holds a received SEND. Dropping it posts the buffer again.
pub(crate) struct RecvBuf {
    srq: Arc<Srq>,
    index: u32,
    len: usize,
    /// The sequence number of the post that has completed.
    pub(crate) seq: u64,
    pub(crate) imm_data: Option<u32>,
}

impl Deref for RecvBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the receive has completed, so the device leaves the buffer alone until the drop.
        unsafe { std::slice::from_raw_parts(self.srq.buffer_ptr(self.index), self.len) }
    }
}

impl Drop for RecvBuf {
    fn drop(&mut self) {
        // SAFETY: this was the buffer's only owner, and no borrow of it outlives the drop.
        match unsafe { self.srq.post(self.index) } {
            Ok(()) => _ = self.srq.held.fetch_sub(1, Ordering::Relaxed),
            Err(error) => tracing::debug!("cannot post a receive buffer again: {error}"),
        }
    }
}
