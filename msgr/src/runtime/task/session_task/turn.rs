//! One turn of a session, which is the path of every message.

use std::ops::ControlFlow::{Break, Continue};
use std::task::{Context, Poll};
use std::time::Instant;

use super::{Flow, SessionTask};
use crate::fairness::CHECK_INTERVAL;
use crate::perf::{self, Direction, Histogram, activity};
use crate::proto::{Action, LinkDecision, UpgradeAction};
use crate::runtime::batch::Batch;
use crate::runtime::budget::Claim;
use crate::runtime::pending_link::PendingLink;
use crate::runtime::task::peer_check::PeerCheck;
use crate::runtime::{clock, spin};
use crate::{Error, Event, Hold};

/// A turn reads again only while it has fewer bytes than this, which is a little less than one read can take.
const MAX_BYTES_PER_TURN: u64 = 224 << 10;

/// A turn that busy-polls tries its socket this many times. The worker's other sockets and its mail
/// wait meanwhile, for a few microseconds.
const BUSY_READS: usize = 16;

/// Whether another turn may find more to do.
#[derive(Clone, Copy)]
pub(super) enum Turn {
    Busy,
    Idle,
}

/// What a turn's reads have found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    Nothing,
    /// There were bytes, and the transport will wake the task at the next.
    Drained,
    MayHaveMore,
}

impl SessionTask {
    /// Takes one turn: it reads and dispatches first, and then frames and writes.
    pub(super) fn turn(&mut self, cx: &mut Context<'_>, now: Instant) -> Flow<Turn> {
        let _span = self.span.enter(&self.mailbox);
        activity::begin_turn(self.mailbox.id, now);
        self.clock_read_at = now;
        self.handle_mail(now)?;
        if !self.session.is_at_rest() {
            self.handle_actions(cx, now)?;
        }
        self.io.poll_connect(cx, &mut self.session, &self.messenger, now);
        let input = self.receive(cx, now)?;
        // The mail is taken again, so that the handler's replies to this read go in one write.
        let has_new_link = self.handle_mail(now)?;
        if has_new_link {
            // The embedder must hear of a link before any message is written to it, because it may
            // refuse that peer.
            return Continue(Turn::Busy);
        }
        let mut busy = self.poll_upgrade(cx, now)?;
        let has_written = self.send(cx, now);
        busy |= self.session.handle_timeout(now) | self.release_sent();
        self.recv_room.update(&mut self.session, &mut self.io);
        self.mailbox.claims.both().into_iter().for_each(Claim::settle_if_more_is_held);
        self.socket_share.update(&mut self.io, &self.mailbox.limits.budget);
        busy |= self.run_checks(now);
        self.mailbox.gauges.set(self.session.queue_status());
        self.arrivals.end_turn(self.hold(), &self.mailbox, self.clock_read_at);
        busy |= !self.io.is_as_wanted(&self.session) || input == Input::MayHaveMore;
        // A turn that has moved bytes is followed by another, unless it has plainly left nothing to do.
        busy |= (has_written || input == Input::Drained) && !self.session.is_at_rest();
        Continue(if busy { Turn::Busy } else { Turn::Idle })
    }

    /// Reads up to about a chunk, and dispatches the messages that are complete. Each long payload takes reads of its
    /// own, but the replies to several can so share a write, and their wake-ups one.
    fn receive(&mut self, cx: &mut Context<'_>, now: Instant) -> Flow<Input> {
        let Self { session, messenger, mailbox, .. } = self;
        let wanted_input = session.wants_input();
        let room = self.recv_room.poll(cx, session, (messenger, mailbox), now);
        let is_polling = std::mem::take(&mut self.polls_socket) && spin::spins_for(mailbox.id);
        let mut batch = Batch::open(mailbox.id);
        let (bytes_before, mut input) = (self.io.bytes_read, Input::Nothing);
        while let Some(max) = room {
            let busy_reads = if is_polling && input == Input::Nothing { BUSY_READS } else { 0 };
            let is_first = !self.session.has_undispatched_input();
            if !self.io.read(cx, (max, busy_reads), &mut self.session, &self.messenger, now) {
                break;
            }
            if std::mem::replace(&mut input, Input::Drained) == Input::Nothing {
                self.clock_read_at = if is_polling { clock::now() } else { self.clock_read_at };
                self.end_wait(false, self.clock_read_at);
            }
            self.arrivals.handle_read(is_first, self.clock_read_at);
            self.handle_actions_in(&mut batch, cx, now)?;
            // While memory is scarce, each read has to be booked before the next.
            if self.io.bytes_read - bytes_before >= MAX_BYTES_PER_TURN || max < usize::MAX {
                return Continue(Input::MayHaveMore);
            }
        }
        if input == Input::Nothing {
            self.handle_actions_in(&mut batch, cx, now)?;
        }
        let has_resumed = !wanted_input && self.session.wants_input();
        Continue(if has_resumed { Input::MayHaveMore } else { input })
    }

    /// Returns what the next message waits for, if any of it has arrived.
    #[inline]
    fn hold(&self) -> Option<Hold> {
        self.session.has_undispatched_input().then(|| match self.session.is_throttled() {
            true => self.admission.hold(&self.mailbox),
            false if self.recv_room.is_waiting() => Hold::Memory,
            false => Hold::Bytes,
        })
    }

    /// Frames the queued messages, and writes once. Returns whether that has moved bytes or brought a fault.
    fn send(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let _for_receipts = clock::Coarse::begin(self.clock_read_at);
        self.session.frame_output(now);
        let has_written = self.io.write(cx, &mut self.session, &self.messenger, now);
        if has_written {
            self.end_wait(true, now);
            self.session.release_written();
        }
        has_written
    }

    /// Lets the senders go on whose room has been freed. Returns whether dispatch may go on too.
    fn release_sent(&mut self) -> bool {
        // A message may have waited for these very bytes to leave.
        let released = self.session.take_released();
        released.is_some_and(|it| self.mailbox.release(&it) | self.session.is_throttled())
    }

    /// Tells the session if a slow step of the upgrade to RDMA has ended. Returns whether one has.
    fn poll_upgrade(&mut self, cx: &mut Context<'_>, now: Instant) -> Flow<bool> {
        let Some(Poll::Ready(outcome)) = self.io.transport().map(|it| it.poll_upgrade(cx)) else {
            return Continue(false);
        };
        self.session.handle_upgrade_outcome(outcome, now);
        // This may switch the writes, so it must come before the next one.
        self.handle_actions(cx, now)?;
        Continue(true)
    }

    /// Runs the periodic checks that are due. Returns whether another turn must follow.
    fn run_checks(&mut self, now: Instant) -> bool {
        let Self { session, io, recv_room, spare_memory, messenger, mailbox, .. } = self;
        let is_due = self.check_due.take_if(|due| now >= *due).is_some();
        if is_due {
            self.pacing.check(io, &mailbox.limits.budget, now);
            self.peer_check.run(
                (session, io),
                (recv_room, &self.pacing),
                (messenger, mailbox),
                now,
            );
            spare_memory.free(session, io, mailbox, now);
            io.ready_transport().into_iter().for_each(|it| self.reporter.follow_buffer_pool(it));
            self.socket_share.check(session, io);
            self.mail.messages.shrink_to(spare_memory.kept_capacity());
            mailbox.recheck_limits();
            self.seat.check(&messenger.spawner, now).inspect(|it| mailbox.move_unless_pinned(it));
        }
        if self.check_due.is_none()
            && (spare_memory.needs_check(io)
                || self.seat.needs_check()
                || self.socket_share.needs_check()
                || self.pacing.needs_check(io)
                || mailbox.is_blocked_on_peer()
                || PeerCheck::is_needed(session, recv_room, mailbox))
        {
            self.check_due = Some(now + CHECK_INTERVAL);
        }
        is_due | self.tcp_check.run(session, io, messenger, now)
    }

    /// Passes on to the session all that the connection's handles and the router have left for it.
    /// Returns whether there was an accepted link.
    fn handle_mail(&mut self, now: Instant) -> Flow<bool> {
        let mailbox = &self.mailbox;
        mailbox.take_mail(&mut self.mail);
        if let Some(reason) = self.mail.abort.take() {
            self.io.close();
            return Break(Event::Closed(reason));
        }
        if let Some(worker) = self.mail.move_to.take() {
            (self.destination, self.yield_at) = (Some(worker), None);
        }
        if let Some(woken_at) = self.mail.woken_at.take() {
            perf::record_time(Histogram::WakeTime, now.saturating_duration_since(woken_at));
        }
        if !self.mail.messages.is_empty() {
            perf::record(Histogram::SendBatch, self.mail.messages.len() as u64);
        }
        for (message, limit) in self.mail.messages.drain(..) {
            perf::add_message(Direction::Out, (message.kind, message.size()));
            self.session.send(message, limit);
        }
        if std::mem::take(&mut self.mail.close) {
            self.session.close(now);
        }
        let has_links = !self.mail.links.is_empty();
        for link in std::mem::take(&mut self.mail.links) {
            self.handle_accepted_link(link, now);
        }
        Continue(has_links)
    }

    /// Carries out the session's decision on a link from its peer, as in a connection race.
    fn handle_accepted_link(
        &mut self,
        PendingLink { request, transport }: PendingLink,
        now: Instant,
    ) {
        match self.session.handle_accepted_link(request, now) {
            LinkDecision::Taken => self.io.attach(transport.detached, &mut self.session, now),
            LinkDecision::Rejected(it) => self.router.clone().resume_handshake(it, transport),
            LinkDecision::Dropped => {}
            LinkDecision::SessionEnded(request) => {
                self.next_session_links.push(PendingLink { request, transport });
            }
        }
    }

    /// Carries out the session's actions until it has no more.
    fn handle_actions(&mut self, cx: &mut Context<'_>, now: Instant) -> Flow {
        self.handle_actions_in(&mut Batch::open(self.mailbox.id), cx, now)
    }

    fn handle_actions_in(&mut self, batch: &mut Batch, cx: &mut Context<'_>, now: Instant) -> Flow {
        loop {
            self.admit_next_message(cx);
            match self.session.poll_action(now) {
                Some(Action::Throttle) => self.admission.cancel(&self.mailbox),
                Some(Action::Dispatch(message)) => {
                    let arrival = self.arrivals.dispatch(&self.mailbox, self.clock_read_at);
                    self.dispatch.message(&self.mailbox, message, arrival);
                    let ended = clock::now();
                    self.in_handlers += ended - std::mem::replace(&mut self.clock_read_at, ended);
                    batch.count_message(ended);
                    self.yield_at.take_if(|at| ended > *at);
                }
                Some(Action::Event(event)) if event.is_final() => return Break(event),
                Some(Action::Event(event)) => self.handle_event(event),
                Some(Action::Upgrade(action)) => self.handle_upgrade(action),
                Some(Action::FellBack(reason)) => self.reporter.report_fallback(reason),
                Some(Action::Fault(error)) => self.fault_after_writing(error, now),
                None => return Continue(()),
            }
        }
    }

    #[inline]
    fn admit_next_message(&mut self, cx: &mut Context<'_>) {
        let Self { session, admission, messenger, mailbox, dispatch, .. } = self;
        let Some(message) = session.throttled_message() else { return admission.cancel(mailbox) };
        if self.yield_at.is_some()
            && let Poll::Ready(permit) = admission.poll(cx, message, (messenger, mailbox, dispatch))
        {
            session.admit(permit);
        }
    }

    pub(super) fn handle_event(&mut self, event: Event) {
        if matches!(event, Event::Connected | Event::Accepted | Event::Resumed) {
            // Their state is that of the previous socket.
            (self.socket_share, self.pacing) = Default::default();
            self.tcp_check.handle_new_link();
            self.arrivals.handle_read(true, self.clock_read_at);
            self.io.handle_ready(&mut self.session, &self.messenger);
            self.reporter.report_ready(&mut self.session, self.io.transport());
        }
        if self.reporter.report_event(&event) {
            self.dispatch.event(&self.mailbox, event);
        }
    }

    fn handle_upgrade(&mut self, action: UpgradeAction) {
        let Some(transport) = self.io.transport() else { return };
        let is_last_step = matches!(action, UpgradeAction::SwitchReads);
        transport.handle_upgrade(action);
        if is_last_step {
            self.reporter.report_upgrade(transport);
        }
    }

    fn fault_after_writing(&mut self, error: Error, now: Instant) {
        if let (Some(transport), Some(link)) = (self.io.transport(), self.session.link()) {
            transport.try_write(link.output());
        }
        self.io.fault(error, &mut self.session, now);
    }

    /// Tells the worker that this task has found work.
    fn end_wait(&mut self, awaits_peer: bool, now: Instant) {
        self.awaits_peer = awaits_peer;
        if self.messenger.local.settings.spins {
            spin::end_wait(self.mailbox.id, now);
        }
    }
}
