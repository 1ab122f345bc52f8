//! Charges the memory budget for what a session has read, and pauses its reads while there is no
//! room.

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Instant;

use super::stream::Stream;
use super::voice::Voice;
use crate::Counter;
use crate::driver::BoxFuture;
use crate::driver::budget::{Charge, GRAIN, Limits, Overdraft};
use crate::engine::{Intake, Pressure, Session};

pub(super) struct IntakeCharge {
    charge: Charge,
    /// The usage at the end of the latest turn.
    intake: Intake,
    /// The permit, and the number of the frame that it is for.
    overdraft: Option<(Overdraft, u64)>,
    /// The wait for room in the quota, and when it began.
    waiting: Option<(Instant, BoxFuture<Option<Overdraft>>)>,
}

impl IntakeCharge {
    pub fn new(limits: &Limits) -> Self {
        let charge = Charge::new(&limits.budget, Some(&limits.intake));
        Self { charge, intake: Intake::default(), overdraft: None, waiting: None }
    }

    pub fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    /// Returns the bytes that the peer's rate of sending is measured against. Only one connection
    /// can be over the quota, so that one answers for its whole frame.
    pub fn stake(&self) -> usize {
        self.bytes() + self.overdraft.as_ref().map_or(0, |_| self.intake.missing)
    }

    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Returns the most bytes that this turn may read, or `None` if it must wait for room.
    pub fn poll_room(
        &mut self,
        cx: &mut Context<'_>,
        session: &mut Session,
        voice: &Voice,
        now: Instant,
    ) -> Option<usize> {
        let (mailbox, intake) = (voice.mailbox(), self.intake);
        let quota = &mailbox.limits.intake;
        let needs_room = self.bytes() > 0 && self.overdraft.is_none() && session.wants_input();
        if !needs_room || quota.fits(intake) {
            self.waiting = None;
        } else {
            let (_, waiting) = self.waiting.get_or_insert_with(|| {
                voice.hub.counters.add(Counter::MemoryWaits);
                (now, Box::pin(quota.clone().wait_for_frame(intake)))
            });
            if let Poll::Ready(overdraft) = waiting.as_mut().poll(cx) {
                self.overdraft = overdraft.map(|overdraft| (overdraft, intake.frames));
                self.waiting = None;
            }
        }
        let paused_since = self.waiting.as_ref().map(|(since, _)| quota.served_at().max(*since));
        session.set_pressure(Pressure { paused_since, queue_is_full: mailbox.is_full() });
        // Only the current frame has been checked against the quota, so little more is read.
        let most = if quota.is_half_full() { intake.missing + GRAIN } else { usize::MAX };
        self.waiting.is_none().then_some(most)
    }

    /// Measures and charges what is held now. Call this at the end of each turn.
    pub fn update(&mut self, session: &mut Session, stream: &mut Stream, voice: &Voice) {
        let mailbox = voice.mailbox();
        let measure = |session: &Session, stream: &mut Stream| {
            let intake = session.intake();
            Intake { held: intake.held + stream.footprint(), ..intake }
        };
        self.intake = measure(session, stream);
        if self.intake.held >= GRAIN && mailbox.limits.intake.is_half_full() {
            session.unshare_intake();
            stream.unshare();
            self.intake = measure(session, stream);
        }
        let has_grown = self.charge.set(self.intake.held);
        let bytes = self.bytes();
        mailbox.intake.store(bytes, Relaxed);
        // The permit covers its message until that is delivered.
        self.overdraft.take_if(|(_, frame)| {
            bytes == 0 || *frame != self.intake.frames && !session.awaits_admission()
        });
        self.overdraft.iter().for_each(|(overdraft, _)| overdraft.set(bytes));
        if has_grown {
            mailbox.limits.budget.enforce();
        }
    }
}
