//! The loop that runs a session. [`SessionTask::turn`] is the path of every message.

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::Sleep;

use super::admission::Admission;
use super::link_io::LinkIo;
use super::pacing::Pacing;
use super::peer_check::PeerCheck;
use super::recv_room::RecvRoom;
use super::reporter::Reporter;
use super::seat::Seat;
use super::socket_share::SocketShare;
use super::span::ConnectionSpan;
use super::spare_memory::SpareMemory;
use super::tcp_check::TcpCheck;
use crate::fairness::CHECK_INTERVAL;
use crate::perf::{self, Direction, Histogram, Stat, activity};
use crate::proto::{Action, LinkDecision, Session, UpgradeAction};
use crate::runtime::batch::{self, Batch};
use crate::runtime::budget::Claim;
use crate::runtime::clock;
use crate::runtime::dispatch::Dispatch;
use crate::runtime::mailbox::{Mail, Mailbox};
use crate::runtime::messenger_state::MessengerState;
use crate::runtime::pending_link::{LinkRouter, PendingLink};
use crate::runtime::spin;
use crate::runtime::status::Phase;
use crate::runtime::turn_queue::Ticket;
use crate::runtime::worker::Worker;
use crate::transport::{DetachedTransport, Transport};
use crate::{Error, Event};

/// A task yields to the worker's other tasks after this many turns.
const MAX_TURNS_PER_POLL: usize = 8;
/// It yields sooner once it has moved this many bytes, because tokio polls the sockets only then.
const MAX_BYTES_PER_POLL: u64 = 1 << 20;
/// A turn reads again only while it has fewer bytes than this, which is a little less than one read can take.
const MAX_BYTES_PER_TURN: u64 = 224 << 10;
/// A task dispatches no further message after this long, since a few bytes can ask for much work.
const MAX_TIME_PER_POLL: Duration = Duration::from_millis(1);

/// A turn that busy-polls tries its socket this many times. The worker's other sockets and its mail
/// wait meanwhile, for a few microseconds.
const BUSY_READS: usize = 16;

const LINGER_TIMEOUT: Error =
    Error::TimedOut { during: "waiting for the peer to close", option: "ms_close_timeout" };

pub(in crate::runtime) struct SessionTask {
    messenger: Arc<MessengerState>,
    mailbox: Arc<Mailbox>,
    session: Session,
    io: LinkIo,
    admission: Admission,
    recv_room: RecvRoom,
    peer_check: PeerCheck,
    spare_memory: SpareMemory,
    socket_share: SocketShare,
    pacing: Pacing,
    seat: Seat,
    /// When the checks of the five fields above run next.
    check_due: Option<Instant>,
    tcp_check: TcpCheck,
    ticket: Ticket,
    /// The worker that the session moves to when the current poll ends.
    destination: Option<Worker>,
    /// When the current poll must end. It is `None` once that time has come.
    yield_at: Option<Instant>,
    /// The time that the current poll has spent in dispatch.
    in_handlers: Duration,
    /// The latest time that was read. A handler's time counts from there, which saves a read of the clock.
    clock_read_at: Instant,
    /// This is kept between turns, so that its buffers are used again.
    mail: Mail,
    /// Whether the latest bytes that moved were written, so that the peer is likely to be next.
    awaits_peer: bool,
    /// Whether the next turn may busy-poll the socket.
    polls_socket: bool,
    /// These links belong to the peer's next session, which starts once this one has ended.
    next_session_links: Vec<PendingLink>,
    final_event: Option<Event>,
    span: ConnectionSpan,
    router: Arc<dyn LinkRouter>,
    reporter: Reporter,
    dispatch: Dispatch,
    /// A shutdown waits until every task has dropped its receiver.
    _running: watch::Receiver<()>,
}

/// The way in which a session has come to its worker.
pub(in crate::runtime) enum Origin {
    /// The peer asked for it, on this transport.
    Accepted(DetachedTransport),
    /// The embedder asked for it. The `previous` session with that peer may still be closing.
    Connect { previous: Option<Arc<Mailbox>> },
    /// It has run on another worker.
    Moved,
}

/// The result of a step. `Break` carries the session's final event.
type Flow<T = ()> = ControlFlow<Event, T>;

/// Whether another turn may find more to do.
#[derive(Clone, Copy)]
enum Turn {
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
    pub(crate) fn new(
        messenger: Arc<MessengerState>,
        router: Arc<dyn LinkRouter>,
        mailbox: Arc<Mailbox>,
        session: Session,
    ) -> Box<Self> {
        Box::new(Self {
            session,
            io: LinkIo::default(),
            admission: Admission::default(),
            recv_room: RecvRoom::new(&mailbox),
            peer_check: PeerCheck::default(),
            spare_memory: SpareMemory::default(),
            socket_share: SocketShare::default(),
            pacing: Pacing::default(),
            seat: Seat::new(mailbox.worker()),
            check_due: None,
            tcp_check: TcpCheck::default(),
            ticket: Ticket::default(),
            destination: None,
            yield_at: None,
            in_handlers: Duration::ZERO,
            clock_read_at: clock::now(),
            mail: Mail::default(),
            awaits_peer: false,
            polls_socket: false,
            next_session_links: Vec::new(),
            final_event: None,
            span: ConnectionSpan::default(),
            router,
            _running: messenger.running_tasks.subscribe(),
            reporter: Reporter::new(messenger.clone(), mailbox.clone()),
            dispatch: messenger.dispatch_for(&mailbox),
            messenger,
            mailbox,
        })
    }

    /// Runs the session on its worker.
    pub(crate) fn spawn(self: Box<Self>, origin: Origin) {
        self.seat.worker.clone().spawn(self.run(origin));
    }

    /// Runs the session until it ends or moves. The final event is reported when the task is dropped.
    async fn run(mut self: Box<Self>, origin: Origin) {
        let has_moved = matches!(origin, Origin::Moved);
        perf::add(if has_moved { Stat::MovedConnections } else { Stat::CreatedConnections }, 1);
        match origin {
            Origin::Moved => self.io.register_here(&mut self.session, clock::now()),
            Origin::Accepted(transport) => {
                let _span = self.span.enter(&self.mailbox);
                self.session.log_accepted();
                self.io.attach(transport, &mut self.session, clock::now());
            }
            // The peer would take a new session for a restart, and cut the old one's close short.
            Origin::Connect { previous: Some(closing) } => _ = closing.ended().await,
            Origin::Connect { previous: None } => {}
        }
        let mut timer = pin!(tokio::time::sleep_until(tokio::time::Instant::now()));
        let event = loop {
            match poll_fn(|cx| self.poll_in_order(cx, timer.as_mut())).await {
                Continue(()) => match self.destination.take() {
                    Some(worker) => return self.move_to(worker),
                    None => tokio::task::yield_now().await,
                },
                Break(event) => break event,
            }
        };
        // Otherwise the worker would count its next sleep as work.
        self.begin_wait(clock::now());
        // An ended session dispatches nothing more, so it holds no memory while it lingers.
        self.admission.cancel(&self.mailbox);
        self.recv_room.release();
        self.final_event = Some(match (event, self.io.ready_transport()) {
            (Event::Closed(Error::Shutdown), Some(transport)) if self.session.link().is_some() => {
                let limit = self.messenger.local.settings.close_timeout;
                let outcome = tokio::time::timeout(limit, Box::pin(transport.shutdown())).await;
                Event::Closed(
                    outcome.unwrap_or(Err(LINGER_TIMEOUT)).err().unwrap_or(Error::Shutdown),
                )
            }
            (event, _) => event,
        });
    }

    /// Leaves this worker, and what the session has counted or kept on it.
    fn move_to(mut self: Box<Self>, worker: Worker) {
        self.begin_wait(clock::now());
        (self.ticket, self.polls_socket) = Default::default();
        self.spare_memory.leave_worker();
        self.seat.move_to(worker);
        self.spawn(Origin::Moved);
    }

    /// Waits until the worker's time is this session's, and pays for what it then takes.
    fn poll_in_order(&mut self, cx: &mut Context<'_>, timer: Pin<&mut Sleep>) -> Poll<Flow> {
        ready!(self.ticket.poll_begin(cx, self.mailbox.id));
        let (began, bytes_before) = (clock::now(), self.io.bytes_moved());
        (self.yield_at, self.in_handlers) = (Some(began + MAX_TIME_PER_POLL), Duration::ZERO);
        let outcome = self.poll_turns(cx, timer, began);
        let bytes = self.io.bytes_moved() - bytes_before;
        let ended = clock::now();
        let outcome = outcome.map(Poll::Ready).unwrap_or_else(|| {
            self.polls_socket = self.begin_wait(ended);
            if self.polls_socket { Poll::Ready(Continue(())) } else { Poll::Pending }
        });
        let length = ended - began;
        self.ticket.end(self.mailbox.id, length, self.in_handlers, bytes);
        // A poll that has moved nothing may only have spun.
        if bytes > 0 || !self.in_handlers.is_zero() {
            self.seat.record(began, length);
        }
        outcome
    }

    /// Takes turns until there is nothing to do. Returns `None` then, and `Continue` if work is left
    /// but the worker's other tasks should run first.
    fn poll_turns(
        &mut self,
        cx: &mut Context<'_>,
        mut timer: Pin<&mut Sleep>,
        began: Instant,
    ) -> Option<Flow> {
        let bytes_before = self.io.bytes_moved();
        for turn in 0..MAX_TURNS_PER_POLL {
            match self.turn(cx, if turn == 0 { began } else { clock::now() }) {
                Break(event) => return Some(Break(event)),
                Continue(_) if self.yield_at.is_none() => break,
                Continue(Turn::Busy)
                    if self.io.bytes_moved() - bytes_before > MAX_BYTES_PER_POLL =>
                {
                    break;
                }
                // The threads that have been given work must not wait for all of a long transfer.
                Continue(Turn::Busy) => batch::flush(),
                Continue(Turn::Idle) if self.poll_deadline(cx, timer.as_mut()).is_ready() => {}
                Continue(Turn::Idle) if self.mailbox.register_waker(cx.waker()) => return None,
                Continue(Turn::Idle) => {}
            }
        }
        Some(Continue(()))
    }

    /// Takes one turn: it reads and dispatches first, and then frames and writes.
    fn turn(&mut self, cx: &mut Context<'_>, now: Instant) -> Flow<Turn> {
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
        busy |= !self.io.is_as_wanted(&self.session) || input == Input::MayHaveMore;
        // A turn that has moved bytes is followed by another, unless it has plainly left nothing to do.
        busy |= (has_written || input == Input::Drained) && !self.session.is_at_rest();
        Continue(if busy { Turn::Busy } else { Turn::Idle })
    }

    /// Reads up to about a chunk, and dispatches the messages that are complete. Each long payload takes reads of its
    /// own, but the replies to several can so share a write.
    fn receive(&mut self, cx: &mut Context<'_>, now: Instant) -> Flow<Input> {
        let Self { session, messenger, mailbox, .. } = self;
        let wanted_input = session.wants_input();
        let room = self.recv_room.poll(cx, session, (messenger, mailbox), now);
        let is_polling = std::mem::take(&mut self.polls_socket) && spin::spins_for(mailbox.id);
        let (bytes_before, mut input) = (self.io.bytes_read, Input::Nothing);
        while let Some(max) = room {
            let busy_reads = if is_polling && input == Input::Nothing { BUSY_READS } else { 0 };
            if !self.io.read(cx, (max, busy_reads), &mut self.session, &self.messenger, now) {
                break;
            }
            if std::mem::replace(&mut input, Input::Drained) == Input::Nothing {
                self.clock_read_at = if is_polling { clock::now() } else { self.clock_read_at };
                self.end_wait(false, self.clock_read_at);
            }
            self.handle_actions(cx, now)?;
            // While memory is scarce, each read has to be booked before the next.
            if self.io.bytes_read - bytes_before >= MAX_BYTES_PER_TURN || max < usize::MAX {
                return Continue(Input::MayHaveMore);
            }
        }
        if input == Input::Nothing {
            self.handle_actions(cx, now)?;
        }
        let has_resumed = !wanted_input && self.session.wants_input();
        Continue(if has_resumed { Input::MayHaveMore } else { input })
    }

    /// Frames the queued messages, and writes once. Returns whether that has moved bytes or brought a fault.
    fn send(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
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
            spare_memory.free(session, io, mailbox);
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
        is_due | self.tcp_check.run(session, io, &messenger.local.settings, now)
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
        let mut batch = Batch::open(self.mailbox.id);
        loop {
            self.admit_next_message(cx);
            match self.session.poll_action(now) {
                Some(Action::Throttle) => self.admission.cancel(&self.mailbox),
                Some(Action::Dispatch(message)) => {
                    self.dispatch.message(&self.mailbox, message);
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
                None => break,
            }
        }
        if batch.messages() > 0 {
            perf::record(Histogram::RecvBatch, batch.messages());
        }
        Continue(())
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

    fn handle_event(&mut self, event: Event) {
        if matches!(event, Event::Connected | Event::Accepted | Event::Resumed) {
            // Their state is that of the previous socket.
            (self.socket_share, self.pacing) = Default::default();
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

    /// Waits for the earliest deadline. Most deadlines recede with every message, and resetting a
    /// timer takes a lock. So the timer is set to a later time only once it has fired.
    fn poll_deadline(&self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<()> {
        let deadlines = [self.session.deadline(), self.check_due, self.tcp_check.due];
        let Some(deadline) = deadlines.into_iter().flatten().min().map(Into::into) else {
            return Poll::Pending;
        };
        if timer.is_elapsed() || deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
        }
        timer.poll(cx)
    }

    /// Tells the worker that this task has found work.
    fn end_wait(&mut self, awaits_peer: bool, now: Instant) {
        self.awaits_peer = awaits_peer;
        if self.messenger.local.settings.spins {
            spin::end_wait(self.mailbox.id, now);
        }
    }

    /// Lets the worker spin before it sleeps. Returns whether the task should busy-poll its socket
    /// meanwhile, which it does only if nothing else is likely to come first.
    fn begin_wait(&mut self, now: Instant) -> bool {
        if !self.messenger.local.settings.spins {
            return false;
        }
        let transport = self.io.ready_transport();
        spin::begin_wait(self.mailbox.id, now, || transport.as_ref()?.busy_poll());
        self.awaits_peer
            && transport.is_some_and(|it| it.socket_to_busy_poll().is_some())
            && self.session.wants_input()
            && !self.recv_room.is_waiting()
            && spin::spins_for(self.mailbox.id)
    }
}

impl Drop for SessionTask {
    /// The session ends here, so that the embedder also hears of it if its worker is stopped.
    fn drop(&mut self) {
        let mailbox = self.mailbox.clone();
        let _span = self.span.enter(&mailbox);
        self.io.close();
        self.admission.cancel(&mailbox);
        let event = self.final_event.take().unwrap_or(Event::Closed(Error::MarkedDown));
        let reason = if let Event::Closed(it) = &event { it.clone() } else { Error::PeerReset };
        mailbox.abort(reason.clone());
        self.session.abort();
        self.handle_event(event);
        self.messenger.remove(&mailbox);
        let last_links = mailbox.take_last_mail().links;
        mailbox.update_status(|status| status.phase = Phase::Closed(reason));
        // The links are routed last, so that their session's events follow our final one.
        let links = self.next_session_links.drain(..).chain(self.mail.links.drain(..));
        links.chain(last_links).for_each(|link| self.router.clone().route(link));
    }
}
