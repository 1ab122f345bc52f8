//! The RC transport as the session's task sees it: the messenger's `Transport` trait.
//!
//! Every poll begins by handling the QP's completions. Only `poll_write` and `poll_progress` post to
//! the send queue. The task calls one of them after reading, and that call posts the READs and sends
//! the credits that the reads have freed.
//!
//! A failed completion or a protocol violation is final: every later poll returns the same error.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use osd_net_msgr::Error;
use osd_net_msgr::transport::{BufferPool, BusyPoll, Transport, TransportKind};
use osd_net_msgr::wire::OutBuffer;

use super::credits::Credits;
use super::imm_data::ImmData;
use super::limits::{MAX_REMOTE_BUFS, NegotiatedLimits};
use super::receiver::Receiver;
use super::sender::Sender;
use crate::device::{QpEvents, Stat};
use crate::transport::qp_handle::QpHandle;
use crate::transport::qp_resources::QpResources;
use crate::verbs::{Completion, RecvBuf};

pub(super) struct RcStream {
    handle: QpHandle,
    credits: Credits,
    sender: Sender,
    receiver: Receiver,
    /// This is empty between polls, and is kept for its allocation.
    events: QpEvents,
    /// Whether `poll_finish` has been called.
    is_finishing: bool,
    error: Option<Error>,
}

impl RcStream {
    /// Wraps a QP that is in the RTS state.
    pub(super) fn new(handle: QpHandle, limits: NegotiatedLimits) -> Self {
        Self {
            handle,
            credits: Credits::new(),
            sender: Sender::new(limits),
            receiver: Receiver::default(),
            events: QpEvents::default(),
            is_finishing: false,
            error: None,
        }
    }

    /// Handles the QP's pending events, and has the next event wake the task.
    fn poll_events(&mut self, cx: &Context<'_>) -> Result<(), Error> {
        if self.error.is_none() {
            let mut events = std::mem::take(&mut self.events);
            self.handle.event_queue.take(&mut events, cx.waker());
            self.error = self.handle_events(&mut events).err();
            self.events = events;
        }
        self.error.clone().map_or(Ok(()), Err)
    }

    fn handle_events(&mut self, events: &mut QpEvents) -> Result<(), Error> {
        for completion in events.completions.drain(..) {
            match completion {
                Completion::SrqRecv(buf) => self
                    .handle_recv(buf)
                    .map_err(|violation| Error::Protocol(format!("over RDMA, {violation}")))?,
                Completion::Success(wr) => {
                    let QpResources { qp, device, .. } = &mut *self.handle;
                    for read_target in qp.complete_sends(&wr) {
                        self.receiver.on_read_completed(read_target, device);
                        self.credits.on_read_completed();
                    }
                }
                Completion::Error { error, .. } => return Err(self.handle.error(error)),
            }
        }
        if std::mem::take(&mut events.recall_credits) {
            self.credits.recall_if_idle();
        }
        events.error.take().map_or(Ok(()), |reason| Err(self.handle.error(reason)))
    }

    /// Handles one received SEND. An error is a protocol violation.
    fn handle_recv(&mut self, buf: RecvBuf) -> Result<(), &'static str> {
        let imm = ImmData::unpack(buf.imm_data.ok_or("a SEND has no immediate data")?);
        self.credits
            .on_recv(imm, &mut self.handle.lease)
            .map_err(|_| "the peer used a credit that it did not have")?;
        if imm.data_released > 0 {
            self.handle.device.stats.add(Stat::CreditsRecalled, imm.data_released.into());
        }
        self.sender.on_reads_reported(imm.reads_completed, &self.handle)?;
        // The buffer of a control SEND is dropped, and so reposted, when this function returns.
        if !imm.control {
            // The peer cannot reuse a window until it has been told that the READ has completed.
            let max_unread = MAX_REMOTE_BUFS.saturating_sub(self.credits.unreported_reads());
            self.receiver.on_data_send(buf, imm, max_unread, self.handle.device.max_read_len)?;
        }
        if imm.end_of_stream {
            self.receiver.on_end_of_stream();
        }
        Ok(())
    }

    /// Posts every WR that can be posted now, with one doorbell.
    fn post_wrs(&mut self, cx: &Context<'_>, out: &mut OutBuffer) -> Result<(), Error> {
        let Self { handle, credits, sender, receiver, .. } = self;
        // The invalidations come first, because they free windows for the data that follows.
        sender.push_invalidations(handle);
        receiver.push_reads(handle, cx.waker());
        sender.push_data(out, credits, handle, cx.waker());
        // The control SEND comes last, because any data SEND makes it unnecessary.
        if handle.qp.send_queue_space() > 0
            && let Some(imm) = credits.next_control_imm(&handle.lease)
        {
            handle.qp.push_send(None, Some(imm.pack()));
            handle.device.stats.add(Stat::ControlSends, 1);
        }
        handle.post_send()
    }
}

impl Transport for RcStream {
    fn kind(&self) -> TransportKind {
        TransportKind::Rdma
    }

    fn poll_progress(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_write(cx, &mut OutBuffer::default())
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        max: usize,
    ) -> Poll<Result<Bytes, Error>> {
        self.poll_events(cx)?;
        self.receiver.poll_read(wanted, max, &mut self.credits, &mut self.handle)
    }

    fn has_input(&self) -> bool {
        self.receiver.has_input()
    }

    fn footprint(&self) -> usize {
        self.receiver.footprint()
    }

    fn unshare(&mut self) {
        self.receiver.unshare();
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Poll<Result<(), Error>> {
        self.poll_events(cx)?;
        self.post_wrs(cx, out)?;
        // `poll_events` may have taken input, and nothing else would wake the task to read it.
        if self.receiver.take_new_input() {
            cx.waker().wake_by_ref();
        }
        if out.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if !std::mem::replace(&mut self.is_finishing, true) {
            self.credits.queue_end_of_stream();
        }
        let _ = self.poll_progress(cx)?;
        if self.credits.is_end_of_stream_pending() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    fn busy_poll(&self) -> Option<Arc<dyn BusyPoll>> {
        Some(self.handle.device.clone())
    }

    fn buffer_pool(&self) -> Option<Arc<dyn BufferPool>> {
        Some(self.handle.device.pools.bulk.clone())
    }
}
