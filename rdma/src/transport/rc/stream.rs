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
use osd_net_msgr::proto::Side;
use osd_net_msgr::transport::{
    BufferPool, BusyPoll, RailStatuses, ReadRequest, Transport, TransportKind,
};
use osd_net_msgr::wire::OutBuffer;

use super::credits::Credits;
use super::imm_data::ImmData;
use super::limits::NegotiatedLimits;
use super::rails::{Rails, ReadEvent};
use super::receiver::{Received, Receiver};
use super::sender::Sender;
use crate::device::{QpEvents, Stat};
use crate::transport::qp_handle::QpHandle;
use crate::transport::qp_resources::QpResources;
use crate::transport::stall_check::StallCheck;
use crate::verbs::Completion;

pub(super) struct RcStream {
    /// This comes before `handle`, so that its buffers are freed before their lease ends.
    receiver: Receiver,
    pub(super) handle: QpHandle,
    pub(super) limits: NegotiatedLimits,
    pub(super) sender: Sender,
    credits: Credits,
    rails: Rails,
    stall_check: StallCheck,
    /// Until this is set, the upgrade has its own deadlines and the stall check does not run.
    has_peer_switched: bool,
    /// Whether the latest write has left bytes behind.
    is_blocked: bool,
    /// This is empty between polls, and is kept for its allocation.
    events: QpEvents,
    /// Whether `poll_finish` has been called.
    is_finishing: bool,
    error: Option<Error>,
}

impl RcStream {
    /// Wraps a QP that is in the RTS state, before its peer can send.
    pub(super) fn new(mut handle: QpHandle, limits: NegotiatedLimits) -> Result<Self, Error> {
        let receiver = Receiver::default();
        receiver.refill_recv_queue(&mut handle)?;
        Ok(Self {
            receiver,
            sender: Sender::new(limits, handle.settings().bulk_threshold),
            stall_check: StallCheck::new(handle.settings().stall_timeout),
            handle,
            limits,
            credits: Credits::new(),
            rails: Rails::default(),
            has_peer_switched: false,
            is_blocked: false,
            events: QpEvents::default(),
            is_finishing: false,
            error: None,
        })
    }

    pub(super) fn start_rails(&mut self, side: Side) {
        self.rails = Rails::start(&self.handle, self.limits.rails, side);
    }

    /// Handles the pending events of the QP and the rails, and has the next event wake the task.
    fn poll_events(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        if self.error.is_none() {
            let mut events = std::mem::take(&mut self.events);
            self.handle.event_queue.take(&mut events, cx.waker());
            self.error = self.handle_events(cx, &mut events).err();
            self.events = events;
            self.rails.poll(cx, |event| self.receiver.reads.on_event(event, &self.handle.device));
            self.receiver.report_reads(&mut self.credits);
        }
        self.error.clone().map_or(Ok(()), Err)
    }

    fn handle_events(&mut self, cx: &mut Context<'_>, events: &mut QpEvents) -> Result<(), Error> {
        for completion in events.completions.drain(..) {
            let (imm_data, received) = match completion {
                Completion::SrqRecv(buf) => (buf.imm_data, Received::FromSrq(buf)),
                Completion::Success(wr) if wr.is_recv() => {
                    let completed = self.handle.qp.complete_recv(&wr);
                    let (mut buffer, len) =
                        completed.ok_or_else(|| self.handle.error("a receive is out of order"))?;
                    buffer.truncate(len);
                    (wr.imm_data, Received::FromOwnQueue(buffer))
                }
                Completion::Success(wr) => {
                    let QpResources { qp, device, .. } = &mut *self.handle;
                    for target in qp.complete_sends(&wr) {
                        self.rails.on_read_completed(0, target.len());
                        self.receiver.reads.on_event(ReadEvent::Completed(0, target), device);
                    }
                    continue;
                }
                Completion::Error { error, .. } => return Err(self.handle.completion_error(error)),
            };
            self.handle_recv(cx, received, imm_data)
                .map_err(|violation| Error::Protocol(format!("over RDMA, {violation}")))?;
        }
        if std::mem::take(&mut events.recall_credits) {
            self.credits.recall_if_idle();
        }
        events.error.take().map_or(Ok(()), |reason| Err(self.handle.error(reason)))
    }

    /// Handles one received SEND. An error is a protocol violation.
    fn handle_recv(
        &mut self,
        cx: &mut Context<'_>,
        buf: Received,
        imm_data: Option<u32>,
    ) -> Result<(), &'static str> {
        let imm = ImmData::unpack(imm_data.ok_or("a SEND has no immediate data")?);
        self.stall_check.on_recv();
        if imm.data_released > 0 {
            // The buffers of those credits would stay posted, and be promised to another peer as well.
            if !self.handle.device.has_srq() {
                return Err("the peer releases credits that were not recalled");
            }
            self.handle.device.stats.add(Stat::CreditsRecalled, imm.data_released.into());
        }
        self.credits
            .on_recv(imm, &mut self.handle.lease)
            .map_err(|_| "the peer used a credit that it did not have")?;
        self.sender.on_reads_reported(imm.reads_completed, &self.handle)?;
        // The buffer of a control SEND is dropped, and so given back, when this function returns.
        if !imm.control {
            self.receiver.on_data_send(buf, imm, &self.credits, &self.limits)?;
        } else if imm.for_rails {
            self.rails.on_message(cx, &buf);
        }
        if imm.end_of_stream {
            self.receiver.on_end_of_stream();
        }
        Ok(())
    }

    /// Posts every WR that can be posted now, with one doorbell for each QP.
    fn post_wrs(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Result<(), Error> {
        let is_late = self.stall_check.run(cx, &self.handle, self.awaits_peer())?;
        let Self { handle, credits, sender, receiver, rails, .. } = self;
        receiver.refill_recv_queue(handle)?;
        // The invalidations come first, because they free windows for the data that follows.
        sender.push_invalidations(handle, rails);
        receiver.push_reads(handle, rails, cx.waker());
        sender.push_data(out, credits, handle, rails, cx.waker());
        rails.post_sends(cx);
        // The control SEND comes last, because any data SEND makes it unnecessary.
        self.push_control(cx, is_late);
        self.handle.post_send()?;
        self.is_blocked = !out.is_empty();
        if self.has_peer_switched {
            self.stall_check.schedule(cx, &self.handle, self.awaits_peer());
        }
        Ok(())
    }

    /// Pushes a control SEND for each message about a rail, or one if the credits or a late peer call for it.
    fn push_control(&mut self, cx: &Context<'_>, mut is_late: bool) {
        let Self { handle, credits, rails, .. } = self;
        while handle.qp.send_queue_space() > 0 {
            let alloc =
                || handle.device.pools.send.alloc(self.limits.max_send_len, Some(cx.waker()));
            let mut buffer = rails.has_message().then(alloc).flatten();
            let is_wanted = std::mem::take(&mut is_late) || buffer.is_some();
            let Some(imm) = credits.next_control_imm(&handle.lease, is_wanted) else { break };
            if let Some((buffer, message)) =
                buffer.as_mut().and_then(|it| Some((it, rails.take_message()?)))
            {
                buffer.truncate(message.len());
                buffer.copy_from_slice(&message);
            }
            let imm = ImmData { for_rails: buffer.is_some(), ..imm };
            handle.qp.push_send(buffer, Some(imm.pack()));
            handle.device.stats.add(Stat::ControlSends, 1);
            // Only a completion shows that the card is alive. Without one for a SEND that returns
            // credits, two idle sides would also go on checking each other for ever.
            if is_wanted || imm.control_returned >= 2 {
                handle.qp.signal_last();
            }
        }
    }

    fn awaits_peer(&self) -> bool {
        self.is_blocked
            || self.handle.qp.bound_mw_count() > 0
            || self.credits.awaits_control_credits()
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
        request: ReadRequest<'_>,
    ) -> Poll<Result<Bytes, Error>> {
        self.poll_events(cx)?;
        self.receiver.poll_read(request, &mut self.credits, &mut self.handle)
    }

    fn has_input(&self) -> bool {
        self.receiver.has_input()
    }

    fn footprint(&self) -> usize {
        self.receiver.footprint()
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Poll<Result<(), Error>> {
        self.poll_events(cx)?;
        self.post_wrs(cx, out).inspect_err(|error| self.error = Some(error.clone()))?;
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

    fn on_peer_switched(&mut self) {
        self.has_peer_switched = true;
    }

    fn release_buffers(&mut self) {
        self.receiver.reads.release_buffers(&self.handle.device);
    }

    fn rails(&self) -> Option<RailStatuses> {
        self.rails.statuses()
    }

    fn busy_poll(&self) -> Option<Arc<dyn BusyPoll>> {
        Some(self.handle.device.clone())
    }

    fn buffer_pool(&self) -> Option<Arc<dyn BufferPool>> {
        Some(self.handle.device.pools.bulk.clone())
    }
}
