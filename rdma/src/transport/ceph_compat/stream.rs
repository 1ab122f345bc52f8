//! The byte stream to a stock Ceph peer, as the messenger's `Transport` trait.
//!
//! The bytes travel as SENDs without immediate data, and are copied once on each side. An empty
//! SEND ends the stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use osd_net_msgr::Error;
use osd_net_msgr::transport::{BusyPoll, ReadBuffer, Transport, TransportKind};
use osd_net_msgr::wire::OutBuffer;

use crate::device::{QpEvents, SRQ_BUF_LEN, Stat};
use crate::transport::qp_handle::QpHandle;
use crate::transport::qp_resources::QpResources;
use crate::verbs::{CompletedWr, Completion};

pub(super) struct CephStream {
    handle: QpHandle,
    unread: UnreadRecvs,
    /// SENDs are copied into this. It reads into a chunk of memory that the worker's links share.
    read_buffer: ReadBuffer,
    /// This is empty between polls, and is kept for its allocation.
    events: QpEvents,
    end_of_stream_sent: bool,
    /// The first error that the QP's events reported, which every later poll returns.
    error: Option<Error>,
}

impl CephStream {
    /// Wraps a QP that is in the RTS state.
    pub(super) fn new(handle: QpHandle) -> Self {
        Self {
            handle,
            unread: UnreadRecvs::default(),
            read_buffer: ReadBuffer::default(),
            events: QpEvents::default(),
            end_of_stream_sent: false,
            error: None,
        }
    }

    /// Handles the QP's pending events, and has the next event wake the task. Returns whether there
    /// is new input.
    fn poll_events(&mut self, cx: &Context<'_>) -> Result<bool, Error> {
        let unread_before = self.unread.wrs.len();
        self.handle.event_queue.take(&mut self.events, cx.waker());
        let mut cause = self.events.error.take();
        for completion in self.events.completions.drain(..) {
            match completion {
                Completion::Success(wr) if wr.is_recv() => self.unread.wrs.push_back(wr),
                Completion::Success(wr) => self.handle.qp.complete_sends(&wr).for_each(drop),
                Completion::Error { error, .. } => _ = cause.get_or_insert(error.to_string()),
                // This QP does not use the SRQ.
                Completion::SrqRecv(_) => {}
            }
        }
        self.error = self.error.take().or(cause.map(|cause| self.handle.error(cause)));
        self.error.clone().map_or(Ok(self.unread.wrs.len() > unread_before), Err)
    }
}

impl Transport for CephStream {
    fn kind(&self) -> TransportKind {
        TransportKind::RdmaCeph
    }

    fn poll_progress(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_write(cx, &mut OutBuffer::default())
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        _max: usize,
    ) -> Poll<Result<Bytes, Error>> {
        self.poll_events(cx)?;
        self.read_buffer.poll_fill(wanted, |chunk| self.unread.copy_to(chunk, &mut self.handle))
    }

    fn has_input(&self) -> bool {
        !self.unread.wrs.is_empty()
    }

    fn footprint(&self) -> usize {
        self.read_buffer.footprint()
    }

    fn unshare(&mut self) {
        self.read_buffer.unshare();
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Poll<Result<(), Error>> {
        // If this call takes input, nothing else would wake the task to read it.
        if self.poll_events(cx)? {
            cx.waker().wake_by_ref();
        }
        let max_send_len = SRQ_BUF_LEN.min(self.handle.settings.ceph_buffer_len);
        let QpResources { qp, device, .. } = &mut *self.handle;
        let send_pool = &device.pools.send;
        // RNR retries never end, so a peer that stops receiving holds our buffers indefinitely.
        // Once half of the pool is in use, each Ceph peer therefore gets one buffer at a time.
        while !out.is_empty()
            && qp.send_queue_space() > 0
            && (qp.is_send_queue_empty() || send_pool.free_bytes() > send_pool.size() / 2)
            && let Some(mut buffer) = send_pool.alloc(max_send_len, Some(cx.waker()))
        {
            let len = out.move_to(&mut buffer);
            buffer.truncate(len);
            qp.push_send(Some(buffer), None);
            device.stats.add(Stat::Sends, 1);
            device.stats.add(Stat::SendBytesCopied, len);
        }
        // The loop may wait for an empty send queue, which only a completion can show.
        qp.signal_last();
        self.handle.post_send()?;
        if out.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_events(cx)?;
        if !self.end_of_stream_sent && self.handle.qp.send_queue_space() > 0 {
            self.end_of_stream_sent = true;
            self.handle.qp.push_send(None, None);
            self.handle.post_send()?;
        }
        if self.end_of_stream_sent { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn busy_poll(&self) -> Option<Arc<dyn BusyPoll>> {
        Some(self.handle.device.clone())
    }
}

/// The completed receives whose bytes the session has not read in full.
#[derive(Default)]
struct UnreadRecvs {
    wrs: VecDeque<CompletedWr>,
    /// How many bytes of the first receive have been read.
    offset: usize,
}

impl UnreadRecvs {
    /// Copies as many bytes as fit into `chunk`, and reposts each buffer that it empties.
    fn copy_to(&mut self, chunk: &mut BytesMut, handle: &mut QpHandle) -> Poll<Result<(), Error>> {
        let start = chunk.len();
        while let Some(wr) = self.wrs.front() {
            let bytes = handle.qp.received(wr).unwrap_or_default();
            // The empty SEND stays in the queue, and is reported after the bytes before it.
            let is_end_of_stream = bytes.is_empty();
            if is_end_of_stream && chunk.len() == start {
                return Poll::Ready(Err(Error::PeerClosed));
            }
            let count = (bytes.len() - self.offset).min(chunk.capacity() - chunk.len());
            chunk.extend_from_slice(&bytes[self.offset..][..count]);
            self.offset += count;
            if is_end_of_stream || self.offset < bytes.len() {
                break;
            }
            self.offset = 0;
            let reposted = self.wrs.pop_front().map_or(Ok(()), |wr| handle.qp.repost_recv(wr));
            reposted
                .map_err(|error| handle.error(format!("cannot post a receive buffer: {error}")))?;
        }
        handle.device.stats.add(Stat::SendBytesCopied, chunk.len() - start);
        if chunk.len() > start { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}
