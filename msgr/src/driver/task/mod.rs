//! The task that runs one session.

mod intake;
mod redial;
mod review;
mod stream;
mod voice;

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::sync::watch;
use tokio::time::Sleep;

use self::intake::IntakeCharge;
use self::redial::Redial;
use self::review::Review;
use self::stream::Stream;
use self::voice::Voice;
use super::accept::{self, Offer};
use super::admission::Admission;
use super::hub::Hub;
use super::mailbox::Mail;
use super::pipe::Detached;
use super::spin;
use crate::batch::Batch;
use crate::engine::{Action, Session, Verdict};
use crate::perf::activity::{self, Doing};
use crate::perf::{self, Spread, Way};
use crate::{Connection, Error, Event, Handler};

/// The turns, each of one read and one write, that a session takes before its neighbours do.
const TURNS_IN_A_ROW: usize = 8;
/// Or fewer, once it has moved this much. Only then does the runtime see what has arrived for it.
const BYTES_IN_A_ROW: usize = 1 << 20;

const LINGER_TIMEOUT: Error =
    Error::TimedOut { during: "waiting for the peer to close", option: "ms_close_timeout" };

pub(super) struct SessionTask {
    session: Session,
    stream: Stream,
    admission: Admission,
    review: Review,
    redial: Redial,
    mail: Mail,
    /// Links that belong to the peer's next session, which begins once this one has ended.
    successors: Vec<Offer>,
    /// The last event, once it is known.
    ending: Option<Event>,
    intake: IntakeCharge,
    voice: Voice,
    _running: watch::Receiver<bool>,
}

/// How a session came to be.
pub(super) enum Origin {
    Accepted(Detached),
    Dialled { after: Option<Connection> },
}

/// Breaks with the session's last event.
type Flow<T = ()> = ControlFlow<Event, T>;

impl SessionTask {
    pub fn new(
        hub: Arc<Hub>,
        connection: Connection,
        session: Session,
        handler: Arc<dyn Handler>,
    ) -> Box<Self> {
        Box::new(Self {
            session,
            stream: Stream::None,
            admission: Admission::default(),
            review: Review::default(),
            redial: Redial::default(),
            intake: IntakeCharge::new(&connection.0.limits),
            mail: Mail::default(),
            successors: Vec::new(),
            ending: None,
            _running: hub.stopping.subscribe(),
            voice: Voice::new(hub, connection, handler),
        })
    }

    pub async fn run(mut self: Box<Self>, origin: Origin) {
        match origin {
            Origin::Accepted(pipe) => self.stream.adopt(pipe, &mut self.session, Instant::now()),
            // The peer would take a new session for a restart, and cut the old one's close short.
            Origin::Dialled { after: Some(closing) } => _ = closing.closed().await,
            Origin::Dialled { after: None } => {}
        }
        let mut timer = pin!(tokio::time::sleep_until(tokio::time::Instant::now()));
        let ending = loop {
            match poll_fn(|cx| self.poll_turns(cx, timer.as_mut())).await {
                Continue(()) => tokio::task::yield_now().await,
                Break(ending) => break ending,
            }
        };
        self.release_memory();
        self.ending = Some(match (ending, self.stream.used_pipe()) {
            (Event::Closed(Error::Shutdown), Some(pipe)) if self.session.link().is_some() => {
                let limit = self.voice.hub.local.settings.close_timeout;
                let finished = tokio::time::timeout(limit, Box::pin(pipe.finish())).await;
                Event::Closed(
                    finished.unwrap_or(Err(LINGER_TIMEOUT)).err().unwrap_or(Error::Shutdown),
                )
            }
            (ending, _) => ending,
        });
    }

    /// An ended session delivers nothing more, so nobody should wait for it while it lingers.
    fn release_memory(&mut self) {
        self.admission.withdraw();
        self.intake.update(&mut self.session, &mut Stream::None, &self.voice);
        self.intake = IntakeCharge::new(&self.voice.mailbox().limits);
    }

    fn poll_turns(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<Flow> {
        let (began, moved) = (Instant::now(), self.voice.moved.get());
        for turn in 0..TURNS_IN_A_ROW {
            match self.turn(cx, if turn == 0 { began } else { Instant::now() }) {
                Break(ending) => return Poll::Ready(Break(ending)),
                Continue(true) if self.voice.moved.get() - moved > BYTES_IN_A_ROW => break,
                Continue(true) => {}
                Continue(false) if self.is_due(cx, timer.as_mut()) => {}
                Continue(false) if self.voice.mailbox().sleep(cx.waker()) => {
                    self.offer_spin(began);
                    return Poll::Pending;
                }
                Continue(false) => {}
            }
        }
        Poll::Ready(Continue(()))
    }

    fn offer_spin(&mut self, began: Instant) {
        let moved = self.voice.moved.take();
        if moved > 0 && self.voice.hub.local.settings.spins {
            spin::after_work(
                began,
                moved,
                self.stream.used_pipe().and_then(|pipe| pipe.watchpost()),
            );
        }
    }

    /// Says whether another turn may find more to do.
    fn turn(&mut self, cx: &mut Context<'_>, now: Instant) -> Flow<bool> {
        activity::begin(Doing::Connection, now);
        activity::serve(Doing::Connection, self.voice.mailbox().id);
        self.open_mail(now)?;
        self.act(cx, now)?;
        self.stream.follow(cx, &mut self.session, &self.voice, now);
        let wanted_input = self.session.wants_input();
        let room = self.intake.poll_room(cx, &mut self.session, &self.voice, now);
        let mut busy = room
            .is_some_and(|most| self.stream.read(cx, most, &mut self.session, &self.voice, now));
        self.act(cx, now)?;
        busy |= !wanted_input && self.session.wants_input();
        // The handler's replies to this read leave in one write.
        self.open_mail(now)?;
        busy |= self.stream.poll_upgrade(cx, &mut self.session, &self.voice, now);
        busy |= self.session.flush(now);
        busy |= self.stream.write(cx, &mut self.session, &self.voice, now);
        let released = self.session.take_released();
        busy |= released != [0, 0] && self.voice.mailbox().release(released);
        self.intake.update(&mut self.session, &mut self.stream, &self.voice);
        busy |= self.review_if_due(now);
        busy |= self.redial_if_stuck(now);
        self.voice.mailbox().gauges.set(self.session.progress());
        Continue(busy || !self.stream.fits(&self.session))
    }

    fn open_mail(&mut self, now: Instant) -> Flow {
        self.voice.mailbox().collect(&mut self.mail);
        if let Some(reason) = self.mail.abort.take() {
            self.stream = Stream::None;
            return Break(Event::Closed(reason));
        }
        if let Some(fault) = self.mail.link_fault.take() {
            self.stream.fail(fault, &mut self.session, now);
            self.intake.update(&mut self.session, &mut self.stream, &self.voice);
            self.voice.mailbox().link_dropped();
        }
        if let Some(woken_at) = self.mail.woken_at.take() {
            perf::record_time(Spread::WakeTime, now.saturating_duration_since(woken_at));
        }
        if !self.mail.messages.is_empty() {
            perf::record(Spread::SendBatch, self.mail.messages.len() as u64);
        }
        for (message, account) in self.mail.messages.drain(..) {
            perf::add_message(Way::Out, &message);
            self.session.send(message, account);
        }
        if std::mem::take(&mut self.mail.close) {
            self.session.close(now);
        }
        for offer in std::mem::take(&mut self.mail.offers) {
            self.consider(offer, now);
        }
        Continue(())
    }

    fn consider(&mut self, Offer { applicant, pipe, slot }: Offer, now: Instant) {
        match self.session.offer(applicant, now) {
            Verdict::Taken => self.stream.adopt(pipe, &mut self.session, now),
            Verdict::Answered(incoming) => accept::go_on(&self.voice.hub, incoming, pipe, slot),
            Verdict::Superseded(applicant) => self.successors.push(Offer { applicant, pipe, slot }),
            Verdict::Stale => {}
        }
    }

    /// Does all that the session calls for.
    fn act(&mut self, cx: &mut Context<'_>, now: Instant) -> Flow {
        let (mut delivered, _batch) = (0, Batch::open());
        loop {
            if !self.session.awaits_admission() {
                self.admission.withdraw();
            } else if let Poll::Ready(permit) =
                self.admission.poll(cx, &self.voice.hub, self.voice.mailbox())
            {
                self.session.admit(permit);
            }
            match self.session.poll(now) {
                Some(Action::Announce(size)) => self.admission.announce(size),
                Some(Action::Deliver(message)) => {
                    delivered += 1;
                    self.voice.deliver(message);
                }
                Some(Action::Event(event)) if event.is_final() => return Break(event),
                Some(Action::Event(event)) => {
                    if !matches!(event, Event::Interrupted(_)) {
                        self.stream.opened(&mut self.session, &self.voice);
                    }
                    self.voice.tell(event);
                }
                Some(Action::Upgrade(step)) => {
                    self.stream.hear(step, &mut self.session, &self.voice, now);
                }
                None => break,
            }
        }
        if delivered > 0 {
            perf::record(Spread::RecvBatch, delivered);
        }
        Continue(())
    }

    /// Whether a deadline has passed. The timer is only ever moved forward when it
    /// fires, since deadlines recede with every message and moving one takes a lock.
    fn is_due(&self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> bool {
        let deadlines = [self.session.deadline(), self.review.due, self.redial.due];
        let Some(deadline) = deadlines.into_iter().flatten().min().map(Into::into) else {
            return false;
        };
        if timer.is_elapsed() || deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
        }
        timer.poll(cx).is_ready()
    }
}

impl Drop for SessionTask {
    /// Here, so that the embedder also hears of a session whose worker is stopped under it.
    fn drop(&mut self) {
        self.stream = Stream::None;
        let left = self.voice.end(self.ending.take().unwrap_or(Event::Closed(Error::MarkedDown)));
        let offers = self.successors.drain(..).chain(self.mail.offers.drain(..)).chain(left);
        offers.for_each(|offer| self.voice.hub.route(offer));
    }
}
