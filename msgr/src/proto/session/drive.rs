//! The calls that run a session, and its timers. [`Session`] gives their order.

use std::time::Instant;

use super::state::{Session, State};
use crate::proto::{Action, HANDSHAKE_TIMEOUT, QueueLimit, QueueStatus, UpgradeOutcome};
use crate::{Error, Event, Message, Permit};

const CLOSE_TIMEOUT: Error =
    Error::TimedOut { during: "sending the last messages", option: "ms_close_timeout" };
const STANDBY_TIMEOUT: Error = Error::TimedOut {
    during: "waiting for the peer to return",
    option: "ms_connection_idle_timeout",
};

/// The transport that a session needs now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WantedLink {
    /// The session needs none. Drop any that it had.
    None,
    /// The session needs a new socket to its peer. The number differs for each attempt.
    Connect(u64),
    /// The session needs the transport that it has.
    Current,
}

/// What happens when the current state has lasted too long.
enum OnTimeout {
    Connect,
    Fault(&'static Error),
    Close(&'static Error),
}

impl Session {
    /// Queues a message. The queue has no limit of its own: the caller must bound it.
    pub fn send(&mut self, message: Message, limit: QueueLimit) {
        self.out_queue.push(message, limit);
    }

    /// Ends the session once all that is queued has been written or, if the session is lossless,
    /// acknowledged. It ends after `ms_close_timeout` in any case.
    pub fn close(&mut self, now: Instant) {
        self.close_deadline.get_or_insert(now + self.local.settings.close_timeout);
    }

    /// Ends the session at once, with no event. The caller reports the end by itself.
    pub(crate) fn abort(&mut self) {
        self.set_state(State::Closed);
    }

    /// Returns the transport that the session needs.
    pub fn wanted_link(&self) -> WantedLink {
        match self.state {
            State::StartConnect { .. } => WantedLink::Connect(self.connect_attempts),
            _ if self.link.is_some() => WantedLink::Current,
            _ => WantedLink::None,
        }
    }

    /// Returns whether dropping a stuck link would lead to a new one from this side.
    pub(crate) fn would_reconnect(&self) -> bool {
        self.can_connect && (!self.is_lossy() || self.local.settings.reconnects_lossy)
    }

    /// Returns whether the link should be fed. It should not while reading waits for the throttle.
    pub fn wants_input(&self) -> bool {
        match &self.state {
            State::Ready(ready) => ready.wants_input(),
            _ => self.link.is_some(),
        }
    }

    /// Returns whether the message of the latest [`Action::Throttle`] still waits. A link that
    /// fails takes its waiting messages with it, and the peer sends them again.
    pub fn is_throttled(&self) -> bool {
        matches!(&self.state, State::Ready(ready) if ready.in_queue.is_throttled())
    }

    /// Returns whether a message, or part of a frame, has been read and not yet dispatched.
    #[inline]
    pub(crate) fn has_undispatched_input(&self) -> bool {
        let (State::Ready(ready), Some(link)) = (&self.state, &self.link) else { return false };
        !ready.in_queue.is_empty() || link.reader.is_mid_frame()
    }

    /// Returns the message that waits.
    pub(crate) fn throttled_message(&self) -> Option<&Message> {
        if let State::Ready(ready) = &self.state {
            ready.in_queue.throttled_message()
        } else {
            None
        }
    }

    /// Sends a keepalive now, to which the host of a peer that has gone answers with a reset.
    pub(crate) fn probe_peer(&mut self, now: Instant) {
        if let State::Ready(ready) = &mut self.state {
            ready.keepalive_due = now;
        }
    }

    /// Lets the throttled message be dispatched. It will hold `permit`.
    pub fn admit(&mut self, permit: Permit) {
        if let State::Ready(ready) = &mut self.state {
            ready.in_queue.admit(permit);
        }
    }

    pub(crate) fn queue_status(&self) -> QueueStatus {
        self.out_queue.status(self.is_throttled())
    }

    /// Reports the outcome of an [`UpgradeAction`](crate::proto::UpgradeAction). Call
    /// [`poll_action`](Self::poll_action) before the link's output is written again.
    pub fn handle_upgrade_outcome(&mut self, outcome: UpgradeOutcome, now: Instant) {
        if let (State::Ready(ready), Some(link)) = (&mut self.state, &mut self.link)
            && let Some(upgrade) = &mut ready.upgrade
        {
            upgrade.handle_upgrade_outcome(outcome, link, now);
        }
    }

    /// Parses the link's input as far as needed, and returns the next thing that the caller must do.
    pub fn poll_action(&mut self, now: Instant) -> Option<Action> {
        if self.events.is_empty() {
            let read = match (&mut self.state, &mut self.link) {
                (State::Ready(ready), Some(link)) => {
                    ready.parse_input(link, &mut self.out_queue, &self.local.settings, now)
                }
                _ => self.advance_handshake(now).map(|()| None),
            };
            match read {
                Ok(None) => {}
                Ok(action) => return action,
                Err(error) => self.handle_fault(error, now),
            }
        }
        self.events.pop_front().map(Action::Event)
    }

    /// Frames queued messages, acks and keepalives into the link's output.
    pub fn frame_output(&mut self, now: Instant) {
        if let (State::Ready(ready), Some(link)) = (&mut self.state, &mut self.link) {
            ready.frame_output(link, &mut self.out_queue, &self.local.settings, now);
        }
    }

    /// Returns whether the session is ready, and has no action, no part of a frame and nothing to write. It then needs
    /// no call until bytes or messages come, or its [`deadline`](Self::deadline) does.
    #[inline]
    pub(crate) fn is_at_rest(&self) -> bool {
        let (State::Ready(ready), Some(link)) = (&self.state, &self.link) else { return false };
        let has_output = !link.writer.out.is_empty() || link.writer.is_mid_frame();
        ready.is_at_rest(&self.out_queue)
            && self.events.is_empty()
            && self.close_deadline.is_none()
            && !(has_output || link.reader.is_mid_frame() || self.out_queue.has_unframed())
    }

    /// Acts on the deadlines that have passed, and completes a close. Returns whether that has
    /// changed [`wanted_link`](Self::wanted_link) or given [`poll_action`](Self::poll_action)
    /// something to return.
    pub fn handle_timeout(&mut self, now: Instant) -> bool {
        let wanted_before = self.wanted_link();
        let mut has_upgrade_actions = false;
        if let (State::Ready(ready), Some(link)) = (&mut self.state, &mut self.link)
            && let Some(upgrade) = &mut ready.upgrade
        {
            match upgrade.handle_timeout(link, now) {
                Ok(()) => has_upgrade_actions = upgrade.has_actions(),
                Err(error) => self.handle_fault(error, now),
            }
        }
        if let Some(deadline) = self.close_deadline {
            self.continue_closing(deadline, now);
        }
        match self.timeout().filter(|(at, _)| now >= *at) {
            Some((_, OnTimeout::Connect)) => self.enter_start_connect(now),
            Some((_, OnTimeout::Fault(error))) => self.handle_fault(error.clone(), now),
            Some((_, OnTimeout::Close(error))) => self.enter_closed(Event::Closed(error.clone())),
            None => {}
        }
        has_upgrade_actions || wanted_before != self.wanted_link() || !self.events.is_empty()
    }

    fn continue_closing(&mut self, deadline: Instant, now: Instant) {
        let has_output = self.is_ready() && self.link().is_some_and(|it| !it.output().is_empty());
        if !has_output && self.out_queue.is_empty() {
            self.enter_closed(Event::Closed(Error::Shutdown));
        } else if now >= deadline {
            self.enter_closed(Event::Closed(CLOSE_TIMEOUT));
        }
    }

    /// Returns when the caller must take a turn even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        let timer = match &self.state {
            State::Closed => return None,
            State::Ready(ready) => Some(ready.next_timer()),
            _ => None,
        };
        [self.timeout().map(|(at, _)| at), timer, self.close_deadline].into_iter().flatten().min()
    }

    /// Returns when the current state times out, and what happens then.
    fn timeout(&self) -> Option<(Instant, OnTimeout)> {
        let settings = &self.local.settings;
        Some(match &self.state {
            State::Standby { since, .. } if !self.can_connect => {
                (*since + settings.idle_timeout, OnTimeout::Close(const { &STANDBY_TIMEOUT }))
            }
            // Ceph would stay on standby for good, and so would not notice the peer's restart.
            State::Standby { idle_retry_at, .. } if self.may_stay_on_standby() => {
                (*idle_retry_at, OnTimeout::Connect)
            }
            State::Standby { retry_at, .. } => (*retry_at, OnTimeout::Connect),
            State::StartConnect { deadline }
            | State::Handshake { deadline, .. }
            | State::SessionConnecting { deadline } => {
                (*deadline, OnTimeout::Fault(const { &HANDSHAKE_TIMEOUT }))
            }
            State::Ready(ready) => {
                let (at, error) = ready.timeout(self.link.as_ref()?, &self.out_queue, settings);
                (at, OnTimeout::Fault(error))
            }
            State::Closed => return None,
        })
    }

    /// A session that has begun, and has nothing to send, is in no hurry to reconnect.
    fn may_stay_on_standby(&self) -> bool {
        self.policy.standby && self.cookies.server.is_some() && self.out_queue.is_empty()
    }
}
