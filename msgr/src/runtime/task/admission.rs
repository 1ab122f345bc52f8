//! Decides when a session may dispatch its next message.
//!
//! A message waits for these in order: the end of a pause and its own connection's queued replies, an injected
//! delay and its class of traffic, the policy's throttle, and room for its reply.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::proto::Settings;
use crate::runtime::budget::{ALLOWANCE, Claim};
use crate::runtime::dispatch::Dispatch;
use crate::runtime::mailbox::Mailbox;
use crate::runtime::messenger_state::MessengerState;
use crate::types::{BoxFuture, Shares};
use crate::{Counter, Hold, Message, Permit};

#[derive(Default)]
pub(super) struct Admission {
    waiting: Option<Waiting>,
    /// The room that is reserved for the reply to the message which is being dispatched, if its size was a guess. The
    /// permit does not keep it, since such a message may never be answered.
    guessed: usize,
}

/// What a message still needs, and what it has.
struct Waiting {
    delay: Option<BoxFuture<()>>,
    throttle: Need,
    /// Only replies to a lossy client need room.
    reply: Option<Need>,
    is_guess: bool,
}

struct Need {
    bytes: usize,
    is_met: bool,
    has_waited: bool,
}

impl Need {
    fn new(bytes: usize) -> Self {
        Self { bytes, is_met: false, has_waited: false }
    }

    #[inline]
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        claim: &Claim,
        (messenger, waits): (&MessengerState, Counter),
    ) -> Poll<()> {
        self.is_met = self.is_met || claim.poll_take(cx, self.bytes).is_ready();
        if !self.is_met && !std::mem::replace(&mut self.has_waited, true) {
            messenger.counters.add(waits);
        }
        if self.is_met { Poll::Ready(()) } else { Poll::Pending }
    }

    fn give_up(&mut self, claim: &Claim) {
        claim.withdraw();
        claim.cancel(if std::mem::take(&mut self.is_met) { self.bytes } else { 0 });
    }
}

impl Admission {
    /// Gives back what the latest message has here, because it has been dispatched or never will be.
    #[inline]
    pub(super) fn cancel(&mut self, mailbox: &Mailbox) {
        if let Some(mut waiting) = self.waiting.take() {
            waiting.give_up(mailbox);
        }
        mailbox.claims.replies.cancel(std::mem::take(&mut self.guessed));
    }

    /// Returns what the message waits for.
    pub(super) fn hold(&self, mailbox: &Mailbox) -> Hold {
        match &self.waiting {
            _ if mailbox.is_reply_full() => Hold::Memory,
            Some(Waiting { delay: None, throttle, .. }) if !mailbox.is_dispatch_paused() => {
                if throttle.has_waited && !throttle.is_met {
                    Hold::Throttle
                } else {
                    Hold::Memory
                }
            }
            _ => Hold::Dispatch,
        }
    }

    /// Returns the message's permit, once it may be dispatched.
    #[inline]
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        message: &Message,
        (messenger, mailbox, dispatch): (&MessengerState, &Mailbox, &Dispatch),
    ) -> Poll<Permit> {
        // The mailbox wakes the task at the end of a pause. Others must not wait for the message meanwhile.
        if mailbox.is_dispatch_paused() {
            self.waiting.iter_mut().for_each(|waiting| waiting.give_up(mailbox));
            // A wait that is not polled would keep its place at the head of its class, so it begins again later.
            self.waiting.take_if(|waiting| waiting.delay.is_some());
            return Poll::Pending;
        }
        let begin = || Waiting::new(message, &messenger.local.settings, mailbox, dispatch);
        let waiting = self.waiting.get_or_insert_with(begin);
        ready!(waiting.poll(cx, messenger, mailbox));
        let (throttle, mut reply) =
            (waiting.throttle.bytes, waiting.reply.as_ref().map_or(0, |it| it.bytes));
        if waiting.is_guess && reply > 0 {
            mailbox.limits.age_guess(reply);
            self.guessed += std::mem::take(&mut reply);
        }
        self.waiting = None;
        Poll::Ready(Permit::new(mailbox.claims.clone(), Shares { throttle, reply }))
    }
}

impl Waiting {
    #[inline]
    fn new(message: &Message, settings: &Settings, mailbox: &Mailbox, dispatch: &Dispatch) -> Self {
        let (limits, size) = (&mailbox.limits, message.size());
        let announced = mailbox.is_lossy_client().then(|| dispatch.reply_size(mailbox, message));
        let reply = announced.map(|it| it.unwrap_or_else(|| limits.guess_reply_size()));
        let (delay, class) = (injected_delay(settings, mailbox), mailbox.class());
        let delay = (delay.is_some() || class.is_some()).then(|| -> BoxFuture<()> {
            Box::pin(async move {
                if let Some(delay) = delay {
                    tokio::time::sleep(delay).await;
                }
                if let Some(class) = class {
                    class.admit(size).await;
                }
            })
        });
        Self {
            delay,
            throttle: Need::new(limits.throttle_cost(size + message.data.excess())),
            reply: reply.map(|bytes| Need::new(bytes.min(settings.max_message_bytes as usize))),
            is_guess: announced == Some(None),
        }
    }

    #[inline]
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        messenger: &MessengerState,
        mailbox: &Mailbox,
    ) -> Poll<()> {
        if let Some(delay) = &mut self.delay {
            ready!(delay.as_mut().poll(cx));
            self.delay = None;
        }
        let (claims, memory_waits) = (&mailbox.claims, (messenger, Counter::MemoryWaits));
        // A message with a small reply waits only for its own peer to read. It may be a large write, so it holds none
        // of the throttle meanwhile. It never waits for reserved room, since it may be what the embedder needs in order
        // to answer.
        if let Some(reply) = self.reply.as_mut().filter(|it| it.bytes == 0) {
            if claims.replies.used() <= ALLOWANCE || mailbox.queued_replies() <= ALLOWANCE {
                claims.replies.withdraw();
                reply.is_met = true;
            }
            ready!(reply.poll(cx, &claims.replies, memory_waits));
        }
        ready!(self.throttle.poll(cx, &claims.throttle, (messenger, Counter::ThrottleWaits)));
        self.reply.as_mut().map_or(Poll::Ready(()), |it| it.poll(cx, &claims.replies, memory_waits))
    }

    fn give_up(&mut self, mailbox: &Mailbox) {
        self.throttle.give_up(&mailbox.claims.throttle);
        self.reply.iter_mut().for_each(|reply| reply.give_up(&mailbox.claims.replies));
    }
}

#[inline]
fn injected_delay(settings: &Settings, mailbox: &Mailbox) -> Option<Duration> {
    let hit = settings.inject_delay_types.contains(&mailbox.peer_type)
        && fastrand::f64() < settings.inject_delay_probability;
    hit.then(|| settings.inject_delay_max.mul_f64(fastrand::f64()))
}
