//! Decides when to ping one peer, and whether that peer is up. It owns no socket, clock or lock, so
//! the simulator runs it unchanged.
//!
//! # States
//!
//! | State | Left for | When |
//! | --- | --- | --- |
//! | Unknown, at first | Up | Both interfaces have answered, and neither has failed. |
//! | Unknown or Up | Down | An interface fails: a ping has waited for the grace, or `handle_failure` was called. |
//! | Up | Down | `handle_new_addrs` was called. |
//! | Down | Down | The failing networks change, or a more definite cause is known. |
//! | Down | Up | Both interfaces have answered, each since its latest failure. |
//!
//! Each change yields a [`PeerEvent`]. A peer that is up is also *degraded* on an interface where
//! datagrams have gone unanswered for the grace, although the session's pings are answered.
//!
//! # Order of calls
//!
//! Call the `handle_*` methods as replies and failures occur. After each of them, and at the
//! [`deadline`](FailureDetector::deadline), call [`poll`](FailureDetector::poll) until it returns
//! `None`, and carry out each action.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::event::{Cause, Networks, PeerEvent};

/// Returns how often a detector asks to be polled while a ping is unanswered. A delay of more than
/// this counts as a sign of trouble, in a datagram's reply or in a worker of our own.
pub(crate) fn check_interval(grace: Duration) -> Duration {
    grace / 5
}

/// The network on which a heartbeat travels. `as usize` gives its index in arrays of both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    /// The public network.
    Front,
    /// The cluster network.
    Back,
}

impl Interface {
    pub(crate) const BOTH: [Self; 2] = [Self::Front, Self::Back];
}

/// The way in which a ping travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PingTransport {
    /// The ping is a message on the heartbeat messenger's connection.
    Session,
    /// The ping is an RDMA datagram.
    Datagram,
}

/// Something that the owner of a [`FailureDetector`] must do.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a ping. If that is impossible, do nothing, and the ping counts as unanswered.
    Ping(Interface, PingTransport),
    /// Pass this event to the embedder.
    Notify(PeerEvent),
}

/// The heartbeat state of one peer, like Ceph's `HeartbeatInfo`. The module's documentation gives
/// the states and the order of calls.
pub struct FailureDetector {
    interval: Duration,
    grace: Duration,
    interfaces: [InterfaceState; 2],
    /// The latest `Up` or `Down` event. A `Down` comes with the last time at which it still named
    /// exactly the failing networks.
    status: Option<(PeerEvent, Instant)>,
    /// The networks of the latest `Degraded` event, until `Restored`.
    degraded: Option<Networks>,
    polled_at: Instant,
    /// When the next round of pings is due.
    next_round: Instant,
    rng: fastrand::Rng,
    actions: VecDeque<Action>,
}

#[derive(Clone, Copy, Default)]
struct InterfaceState {
    /// How long the oldest unanswered ping has waited, not counting stalls of our own.
    unanswered_for: Option<Duration>,
    /// How long the oldest unanswered datagram has waited. A reply on the session does not end
    /// this.
    datagram_unanswered_for: Option<Duration>,
    uses_datagrams: bool,
    /// Whether a ping has gone out on the session in this round.
    session_pinged: bool,
    /// Whether the peer's present process has ever answered.
    has_replied: bool,
    failure: Option<Cause>,
    is_degraded: bool,
}

impl FailureDetector {
    /// Makes a detector for a peer whose state is unknown. `seed` sets the jitter of its pings.
    pub fn new(interval: Duration, grace: Duration, seed: u64, now: Instant) -> Self {
        Self {
            interval,
            grace,
            interfaces: Default::default(),
            status: None,
            degraded: None,
            polled_at: now,
            next_round: now,
            rng: fastrand::Rng::with_seed(seed),
            actions: VecDeque::new(),
        }
    }

    /// Returns whether the peer is in the state Up.
    pub fn is_up(&self) -> bool {
        self.status() == Some(PeerEvent::Up)
    }

    /// Returns the latest `Up` or `Down` event, or `None` while the state is unknown.
    pub(crate) fn status(&self) -> Option<PeerEvent> {
        self.status.map(|(event, _)| event)
    }

    /// Returns the networks on which datagrams are lost although the session works.
    pub(crate) fn degraded(&self) -> Option<Networks> {
        self.degraded
    }

    /// If the interface has failed, returns the cause and how long its pings have been unanswered.
    pub(crate) fn failure(&self, interface: Interface) -> Option<(Cause, Duration)> {
        let state = &self.interfaces[interface as usize];
        Some((state.failure?, state.unanswered_for.unwrap_or_default()))
    }

    /// Returns whether the peer's present process has ever answered on this interface.
    pub(crate) fn has_replied(&self, interface: Interface) -> bool {
        self.interfaces[interface as usize].has_replied
    }

    /// Changes the interval and the grace. A round that is due later than one interval comes forward.
    pub(crate) fn set_timing(&mut self, interval: Duration, grace: Duration) {
        (self.interval, self.grace) = (interval, grace);
        self.next_round = self.next_round.min(self.polled_at + interval);
    }

    /// Makes the next round of pings due at once.
    pub(crate) fn ping_now(&mut self) {
        self.next_round = self.polled_at;
    }

    /// Records that a ping was answered, which ends any failure of that interface.
    pub fn handle_reply(&mut self, interface: Interface, transport: PingTransport) {
        let state = &mut self.interfaces[interface as usize];
        // If the whole interface had failed, its unanswered datagrams are no evidence against RDMA.
        if transport == PingTransport::Datagram || state.failure.is_some() {
            state.datagram_unanswered_for = None;
        }
        let datagrams_fail = state.datagram_unanswered_for.is_some_and(|wait| wait >= self.grace);
        state.is_degraded =
            transport == PingTransport::Session && (state.is_degraded || datagrams_fail);
        state.unanswered_for = None;
        state.failure = None;
        state.has_replied = true;
    }

    /// Fails an interface at once, without waiting for the grace.
    pub fn handle_failure(&mut self, interface: Interface, cause: Cause) {
        self.interfaces[interface as usize].failure = Some(cause);
    }

    /// Fails both interfaces at once.
    pub(crate) fn handle_failure_of_both(&mut self, cause: Cause) {
        Interface::BOTH.into_iter().for_each(|interface| self.handle_failure(interface, cause));
    }

    /// Records that the peer has agreed to datagrams on this interface, so later pings use them.
    pub(crate) fn handle_datagrams_ready(&mut self, interface: Interface) {
        self.interfaces[interface as usize].uses_datagrams = true;
    }

    /// Records that the peer's process has gone or been replaced. The peer is down until a new
    /// process answers.
    pub(crate) fn handle_new_addrs(&mut self, now: Instant) {
        if self.is_up() {
            let down = PeerEvent::Down { networks: Networks::Both, cause: Cause::Withdrawn };
            self.set_status(down, now);
        }
        self.interfaces = Default::default();
    }

    /// Records that this process could not receive replies, so the time from the last poll until
    /// `now` does not count against the peer.
    pub(crate) fn handle_local_stall(&mut self, now: Instant) {
        self.polled_at = now;
    }

    /// Returns when [`poll`](Self::poll) must be called even if nothing else happens.
    pub fn deadline(&self) -> Instant {
        let not_failed = self.interfaces.iter().filter(|state| state.failure.is_none());
        let grace_left = not_failed
            .filter_map(|state| Some(self.grace.saturating_sub(state.unanswered_for?)))
            .min();
        let Some(grace_left) = grace_left else { return self.next_round };
        // The lower bound keeps the task from spinning while a local stall stops the time from
        // counting.
        let delay = grace_left.clamp(self.grace / 50, check_interval(self.grace));
        self.next_round.min(self.polled_at + delay)
    }

    /// Returns the next action, or `None` if there is nothing to do until the deadline.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.actions.is_empty() {
            self.advance_time(now);
            self.queue_pings(now);
            self.update_status(now);
            self.update_degraded();
        }
        self.actions.pop_front()
    }

    /// Adds the time since the last poll to each wait, and fails an interface after the grace.
    fn advance_time(&mut self, now: Instant) {
        // A poll that comes very late means that this process was stopped, as by SIGSTOP. The cap
        // keeps that from failing every peer when it continues.
        let max_step = check_interval(self.grace) * 2;
        let elapsed = now.saturating_duration_since(self.polled_at).min(max_step);
        self.polled_at = now;
        for state in &mut self.interfaces {
            for wait in state.unanswered_for.iter_mut().chain(&mut state.datagram_unanswered_for) {
                *wait += elapsed;
            }
            if state.unanswered_for.is_some_and(|wait| wait >= self.grace) {
                state.failure.get_or_insert(Cause::Silent);
            }
        }
    }

    /// Pings each interface once a round. Where datagrams are in use, the session is pinged too
    /// while their replies are late, which tells a fault of RDMA from a dead peer.
    fn queue_pings(&mut self, now: Instant) {
        let is_new_round = now >= self.next_round;
        if is_new_round {
            // Up to 10% of jitter spreads out the pings to different peers.
            self.next_round = now + self.interval.mul_f64(1.0 - self.rng.f64() / 10.0);
        }
        for (state, interface) in self.interfaces.iter_mut().zip(Interface::BOTH) {
            if is_new_round {
                state.session_pinged = false;
                state.unanswered_for.get_or_insert_default();
                if state.uses_datagrams {
                    state.datagram_unanswered_for.get_or_insert_default();
                    self.actions.push_back(Action::Ping(interface, PingTransport::Datagram));
                }
            }
            let datagrams_are_late = state
                .datagram_unanswered_for
                .is_some_and(|wait| wait >= check_interval(self.grace));
            if (!state.uses_datagrams || datagrams_are_late) && !state.session_pinged {
                state.session_pinged = true;
                self.actions.push_back(Action::Ping(interface, PingTransport::Session));
            }
        }
    }

    fn update_status(&mut self, now: Instant) {
        let Some((cause, networks)) = self.current_failure() else {
            if !self.is_up() && self.interfaces.iter().all(|state| state.has_replied) {
                self.set_status(PeerEvent::Up, now);
            }
            return;
        };
        let down = PeerEvent::Down { networks, cause };
        let Some((PeerEvent::Down { networks: old_networks, cause: old_cause }, accurate_at)) =
            &mut self.status
        else {
            return self.set_status(down, now);
        };
        // A peer that recovers seldom answers on both networks in the same instant. A change to one
        // failing network is therefore reported only once it has lasted.
        let has_lasted = now >= *accurate_at + self.grace + self.interval;
        let networks_changed =
            networks != *old_networks && (networks == Networks::Both || has_lasted);
        if networks_changed || cause > *old_cause {
            self.set_status(down, now);
        } else if networks == *old_networks {
            *accurate_at = now;
        }
    }

    /// If an interface has failed, returns the most definite cause and the networks to name.
    fn current_failure(&self) -> Option<(Cause, Networks)> {
        let cause = self.interfaces.iter().filter_map(|state| state.failure).max()?;
        // A peer that stops between its two replies fails on one interface a round earlier than on
        // the other. Naming an interface that is halfway to failing gives one event instead of two.
        let is_failing = |state: InterfaceState| {
            state.failure.is_some()
                || state.unanswered_for.is_some_and(|wait| wait >= self.grace / 2)
        };
        Some((cause, Networks::from_flags(self.interfaces.map(is_failing))?))
    }

    fn update_degraded(&mut self) {
        let degraded = Networks::from_flags(self.interfaces.map(|state| state.is_degraded));
        if self.is_up() && degraded != self.degraded {
            self.degraded = degraded;
            let event =
                degraded.map_or(PeerEvent::Restored, |networks| PeerEvent::Degraded { networks });
            self.actions.push_back(Action::Notify(event));
        }
    }

    fn set_status(&mut self, event: PeerEvent, now: Instant) {
        self.status = Some((event, now));
        self.actions.push_back(Action::Notify(event));
    }
}

#[cfg(test)]
mod tests;
