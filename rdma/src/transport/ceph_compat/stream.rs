//! The byte stream to a stock Ceph peer, as the messenger's `Transport` trait.
//!
//! The bytes travel as SENDs without immediate data, and are copied once on each side. An empty
//! SEND ends the stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use osd_net_msgr::Error;
use osd_net_msgr::perf;
use osd_net_msgr::transport::{BusyPoll, ReadRequest, Transport, TransportKind, read_into_chunk};
use osd_net_msgr::wire::OutBuffer;

use super::cm_events::CmEvents;
use crate::device::{QpEvents, SRQ_BUF_LEN, Stat};
use crate::memory::Buffer;
use crate::transport::qp_handle::QpHandle;
use crate::transport::qp_resources::QpResources;
use crate::transport::stall_check::StallCheck;
use crate::verbs::Completion;

pub(super) struct CephStream {
    handle: QpHandle,
    unread: UnreadRecvs,
    /// This is empty between polls, and is kept for its allocation.
    events: QpEvents,
    /// With rdma_cm, these take the place of a socket in reporting that the peer has closed.
    cm_events: Option<CmEvents>,
    is_disconnected: bool,
    stall_check: StallCheck,
    end_of_stream_sent: bool,
    /// The first error that the QP's events reported, which every later poll returns.
    error: Option<Error>,
}

impl CephStream {
    /// Wraps a QP that is in the RTS state.
    pub(super) fn new(handle: QpHandle, cm_events: Option<CmEvents>) -> Self {
        Self {
            stall_check: StallCheck::new(handle.settings().stall_timeout),
            handle,
            cm_events,
            is_disconnected: false,
            unread: UnreadRecvs::default(),
            events: QpEvents::default(),
            end_of_stream_sent: false,
            error: None,
        }
    }

    /// Handles the QP's pending events, and has the next event wake the task. Returns whether there
    /// is new input.
    fn poll_events(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        let before = (self.unread.buffers.len(), self.is_disconnected);
        if self.cm_events.take_if(|events| events.poll_next(cx).is_ready()).is_some() {
            // The peer's last SENDs may still be in the CQ.
            self.is_disconnected = true;
            self.handle.device.empty_cq();
        }
        if self.error.is_none() {
            self.error = self.handle_completions(cx).err();
        }
        self.error
            .clone()
            .map_or(Ok((self.unread.buffers.len(), self.is_disconnected) != before), Err)
    }

    fn handle_completions(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        self.handle.event_queue.take(&mut self.events, cx.waker());
        for completion in self.events.completions.drain(..) {
            match completion {
                Completion::Success(wr) if wr.is_recv() => {
                    self.unread.buffers.extend(self.handle.qp.complete_recv(&wr));
                }
                Completion::Success(wr) => self.handle.qp.complete_sends(&wr).for_each(drop),
                // On iWARP a disconnect flushes the QP.
                Completion::Error { .. } if self.is_disconnected => {}
                Completion::Error { error, .. } => return Err(self.handle.completion_error(error)),
                // This QP does not use the SRQ.
                Completion::SrqRecv(_) => {}
            }
        }
        self.stall_check.run(cx, &self.handle, false)?;
        self.events.error.take().map_or(Ok(()), |reason| Err(self.handle.error(reason)))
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
        mut request: ReadRequest<'_>,
    ) -> Poll<Result<Bytes, Error>> {
        self.poll_events(cx)?;
        let copy = |chunk: &mut _| self.unread.copy_to((&mut request, chunk), &mut self.handle);
        let (bytes, outcome) = read_into_chunk(copy);
        match outcome.map_ok(|()| bytes) {
            Poll::Pending if self.is_disconnected && !self.has_input() => {
                Poll::Ready(Err(Error::PeerClosed))
            }
            read => read,
        }
    }

    fn has_input(&self) -> bool {
        !self.unread.buffers.is_empty()
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Poll<Result<(), Error>> {
        // If this call takes input, nothing else would wake the task to read it.
        if self.poll_events(cx)? {
            cx.waker().wake_by_ref();
        }
        let max_send_len = SRQ_BUF_LEN.min(self.handle.settings().ceph_buffer_len);
        let QpResources { qp, device, .. } = &mut *self.handle;
        let send_pool = &device.pools.send;
        // RNR retries never end, so a peer that stops receiving holds our buffers until the stall timeout.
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
        self.stall_check.schedule(cx, &self.handle, false);
        if out.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_events(cx)?;
        if !self.end_of_stream_sent && self.handle.qp.send_queue_space() > 0 {
            self.end_of_stream_sent = true;
            self.handle.qp.push_send(None, None);
            self.handle.qp.signal_last();
            self.handle.post_send()?;
        }
        // With rdma_cm, dropping the stream disconnects at once, and flushes what has not been sent.
        let is_sending = self.cm_events.is_some() && !self.handle.qp.is_send_queue_empty();
        if self.end_of_stream_sent && !is_sending || self.is_disconnected {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    fn busy_poll(&self) -> Option<Arc<dyn BusyPoll>> {
        Some(self.handle.device.clone())
    }
}

/// The completed receives whose bytes the session has not read in full.
#[derive(Default)]
struct UnreadRecvs {
    /// Each buffer comes with the number of bytes that have arrived in it.
    buffers: VecDeque<(Buffer, usize)>,
    /// How many bytes of the first receive have been read.
    offset: usize,
}

impl UnreadRecvs {
    /// Copies bytes into the request's data segment and then into `chunk`, and reposts each buffer that it empties.
    fn copy_to(
        &mut self,
        (request, chunk): (&mut ReadRequest<'_>, &mut BytesMut),
        handle: &mut QpHandle,
    ) -> Poll<Result<(), Error>> {
        let (limit, mut copied) = (request.before_data.min(chunk.capacity()), 0);
        while let Some((buffer, len)) = self.buffers.front().filter(|_| copied < request.max.max(1))
        {
            let bytes = &buffer[..*len];
            // The empty SEND stays in the queue, and is reported after the bytes before it.
            let is_end_of_stream = bytes.is_empty();
            if is_end_of_stream && copied == 0 {
                return Poll::Ready(Err(Error::PeerClosed));
            }
            let rest = request.place(&bytes[self.offset..]);
            let (taken, left) = rest.split_at(rest.len().min(limit - chunk.len()));
            chunk.extend_from_slice(taken);
            copied += bytes.len() - left.len() - self.offset;
            self.offset = bytes.len() - left.len();
            if is_end_of_stream || self.offset < bytes.len() {
                break;
            }
            self.offset = 0;
            self.buffers.pop_front().map_or(Ok(()), |(buffer, _)| handle.post_recv(buffer))?;
        }
        perf::add_copy(chunk.len());
        handle.device.stats.add(Stat::SendBytesCopied, copied);
        if copied > 0 { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}
