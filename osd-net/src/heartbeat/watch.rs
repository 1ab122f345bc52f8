//! Judges one peer by its heartbeats on both networks. It owns no socket, clock or lock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::{Cause, Networks, PeerEvent};

/// While a ping is unanswered, the time is looked at this often within one grace.
const STEPS: u32 = 5;

/// One of the two networks, under Ceph's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The public network.
    Front,
    /// The cluster network.
    Back,
}

impl Side {
    /// Both, in the order of their numbers.
    pub const BOTH: [Self; 2] = [Self::Front, Self::Back];
}

/// What carries a ping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// The heartbeat messenger's connection.
    Session,
    /// An RDMA datagram.
    Datagram,
}

/// What the driver of a [`Watch`] must do.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a ping, if there is a way to.
    Ping(Side, Via),
    /// Tell the embedder.
    Tell(PeerEvent),
}

/// Report replies and faults as they come. After each, and at the [`deadline`](Self::deadline),
/// call [`poll`](Self::poll) until it gives `None`.
pub struct Watch {
    interval: Duration,
    grace: Duration,
    paths: [Path; 2],
    /// The last word on up or down, and when it last fitted the facts.
    verdict: Option<(PeerEvent, Instant)>,
    degraded: Option<Networks>,
    polled_at: Instant,
    next_round: Instant,
    rng: fastrand::Rng,
    actions: VecDeque<Action>,
}

#[derive(Clone, Copy, Default)]
struct Path {
    /// How long we have seen the oldest unanswered ping wait.
    silence: Option<Duration>,
    /// The same for datagrams alone.
    datagram_silence: Option<Duration>,
    uses_datagrams: bool,
    /// Whether the session has had a ping in this round.
    session_asked: bool,
    heard: bool,
    failed: Option<Cause>,
    degraded: bool,
}

impl Watch {
    /// A watch on a peer of which nothing is known yet.
    pub fn new(interval: Duration, grace: Duration, seed: u64, now: Instant) -> Self {
        Self {
            interval,
            grace,
            paths: Default::default(),
            verdict: None,
            degraded: None,
            polled_at: now,
            next_round: now,
            rng: fastrand::Rng::with_seed(seed),
            actions: VecDeque::new(),
        }
    }

    /// Whether the last word was that the peer is up.
    pub fn is_up(&self) -> bool {
        matches!(self.verdict, Some((PeerEvent::Up, _)))
    }

    /// The last word, unless there has been none.
    pub fn verdict(&self) -> Option<PeerEvent> {
        self.verdict.map(|(event, _)| event)
    }

    /// Where datagrams fail though the session works.
    pub fn degraded(&self) -> Option<Networks> {
        self.degraded
    }

    /// Why a network fails now, and for how long it has been silent.
    pub fn failure(&self, side: Side) -> Option<(Cause, Duration)> {
        let path = &self.paths[side as usize];
        Some((path.failed?, path.silence.unwrap_or_default()))
    }

    /// A ping was answered.
    pub fn replied(&mut self, side: Side, via: Via) {
        let path = &mut self.paths[side as usize];
        // Datagrams that a silent peer did not answer say nothing of the fabric.
        if via == Via::Datagram || path.failed.is_some() {
            path.datagram_silence = None;
        }
        let datagrams_fail = path.datagram_silence.is_some_and(|it| it >= self.grace);
        path.degraded = via == Via::Session && (path.degraded || datagrams_fail);
        (path.silence, path.failed, path.heard) = (None, None, true);
    }

    /// A network is known to fail, without any wait.
    pub fn fail(&mut self, side: Side, cause: Cause) {
        self.paths[side as usize].failed = Some(cause);
    }

    /// The peer has agreed to datagrams on this network.
    pub fn use_datagrams(&mut self, side: Side) {
        self.paths[side as usize].uses_datagrams = true;
    }

    /// The peer is now another process, which is down until it answers.
    pub fn begin_again(&mut self, now: Instant) {
        if self.is_up() {
            self.declare(
                PeerEvent::Down { networks: Networks::Both, cause: Cause::Withdrawn },
                now,
            );
        }
        self.paths = Default::default();
    }

    /// The time up to `now` is not held against the peer.
    pub fn excuse(&mut self, now: Instant) {
        self.polled_at = now;
    }

    /// When [`poll`](Self::poll) must be called even if nothing happens.
    pub fn deadline(&self) -> Instant {
        let waiting = self.paths.iter().filter(|path| path.failed.is_none());
        let left = waiting.filter_map(|path| Some(self.grace.saturating_sub(path.silence?))).min();
        let look =
            left.map(|left| self.polled_at + left.clamp(self.grace / 50, self.grace / STEPS));
        look.map_or(self.next_round, |look| look.min(self.next_round))
    }

    /// The next thing to do.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.actions.is_empty() {
            self.pass_time(now);
            self.ping(now);
            self.judge(now);
        }
        self.actions.pop_front()
    }

    /// Only time that we were there to see counts, so a stall of our own accuses nobody.
    fn pass_time(&mut self, now: Instant) {
        let passed = now.saturating_duration_since(self.polled_at).min(self.grace / STEPS * 2);
        self.polled_at = now;
        for path in &mut self.paths {
            path.silence.iter_mut().chain(&mut path.datagram_silence).for_each(|it| *it += passed);
            if path.silence.is_some_and(|silence| silence >= self.grace) {
                path.failed.get_or_insert(Cause::Silent);
            }
        }
    }

    fn ping(&mut self, now: Instant) {
        let is_new_round = now >= self.next_round;
        if is_new_round {
            // So that the pings to many peers spread out.
            self.next_round = now + self.interval.mul_f64(1.0 - self.rng.f64() / 10.0);
        }
        for (path, side) in self.paths.iter_mut().zip(Side::BOTH) {
            if is_new_round {
                path.session_asked = false;
                path.silence.get_or_insert_default();
            }
            if is_new_round && path.uses_datagrams {
                path.datagram_silence.get_or_insert_default();
                self.actions.push_back(Action::Ping(side, Via::Datagram));
            }
            let datagrams_are_late =
                path.datagram_silence.is_some_and(|it| it >= self.grace / STEPS);
            let needs_session = !path.uses_datagrams || datagrams_are_late;
            if needs_session && !std::mem::replace(&mut path.session_asked, true) {
                self.actions.push_back(Action::Ping(side, Via::Session));
            }
        }
    }

    fn judge(&mut self, now: Instant) {
        // A peer that stops between its two replies fails on one network a round before the other.
        let half = self.grace / 2;
        let doubtful =
            |path: Path| path.failed.is_some() || path.silence.is_some_and(|it| it >= half);
        let cause = self.paths.iter().filter_map(|path| path.failed).max();
        match (cause.zip(Networks::of(self.paths.map(doubtful))), self.verdict) {
            (
                Some((cause, networks)),
                Some((PeerEvent::Down { networks: told, cause: told_cause }, at)),
            ) => {
                // Both networks seldom return in the same instant, which is no news.
                let is_news = networks == Networks::Both || self.has_been_steady(at, now);
                if networks != told && is_news || cause > told_cause {
                    self.declare(PeerEvent::Down { networks, cause }, now);
                } else if networks == told {
                    self.verdict.iter_mut().for_each(|(_, at)| *at = now);
                }
            }
            (Some((cause, networks)), _) => self.declare(PeerEvent::Down { networks, cause }, now),
            (None, _) if !self.is_up() && self.paths.iter().all(|path| path.heard) => {
                self.declare(PeerEvent::Up, now);
            }
            (None, _) => {}
        }

        let degraded = Networks::of(self.paths.map(|path| path.degraded));
        if self.is_up() && std::mem::replace(&mut self.degraded, degraded) != degraded {
            let event =
                degraded.map_or(PeerEvent::Restored, |networks| PeerEvent::Degraded { networks });
            self.actions.push_back(Action::Tell(event));
        }
    }

    fn has_been_steady(&self, since: Instant, now: Instant) -> bool {
        now >= since + self.grace + self.interval
    }

    fn declare(&mut self, event: PeerEvent, now: Instant) {
        self.verdict = Some((event, now));
        self.actions.push_back(Action::Tell(event));
    }
}

#[cfg(test)]
mod tests;
