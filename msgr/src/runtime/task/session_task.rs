//! The task that runs a session: how it starts, waits, moves and ends. `turn` has the path of every message.

mod turn;

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::Sleep;

use self::turn::Turn;
use super::admission::Admission;
use super::arrivals::Arrivals;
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
use crate::perf::{self, Stat};
use crate::proto::Session;
use crate::runtime::batch;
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
/// A task dispatches no further message after this long, since a few bytes can ask for much work.
const MAX_TIME_PER_POLL: Duration = Duration::from_millis(1);

const LINGER_TIMEOUT: Error =
    Error::TimedOut { during: "waiting for the peer to close", option: "ms_close_timeout" };

pub(in crate::runtime) struct SessionTask {
    messenger: Arc<MessengerState>,
    mailbox: Arc<Mailbox>,
    session: Session,
    io: LinkIo,
    admission: Admission,
    arrivals: Arrivals,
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
            arrivals: Arrivals::new(clock::now()),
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
        self.io.ready_transport().and_then(|it| it.busy_poll()).into_iter().for_each(spin::attend);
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

    /// Lets the worker spin before it sleeps. Returns whether the task should busy-poll its socket
    /// meanwhile, which it does only if nothing else is likely to come first.
    fn begin_wait(&mut self, now: Instant) -> bool {
        if !self.messenger.local.settings.spins {
            return false;
        }
        spin::begin_wait(self.mailbox.id, self.awaits_peer, now);
        self.io.ready_transport().is_some_and(|it| it.socket_to_busy_poll().is_some())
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
