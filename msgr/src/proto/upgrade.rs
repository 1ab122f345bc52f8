//! Upgrades a link from TCP to an RC queue pair while messages flow, or falls back to TCP.
//!
//! ```text
//! connecting side                                     accepting side
//!                                                     Idle
//! Creating        CreateQp
//! AwaitingAnswer  | -- offer, over TCP -----------> | Creating        CreateQp
//!                 |                                 | Connecting      ConnectQp
//! Connecting      | <--------------------- answer - | Probing         Probe
//! Probing         | == probe, over RDMA ==========> |
//!                 | <====================== probe = | AwaitingSwitch
//! AwaitingSwitch  | -- switch, last on TCP -------> |
//! Done            | <-------- switch, last on TCP - | Done
//! ```
//! Until the connecting side has sent its switch, a failure or a timeout makes either side send a
//! decline, and the link goes on over TCP. The accepting side returns to `Idle`. The connecting side
//! enters `Backoff`, and then tries again.
//!
//! The slow verbs calls are the caller's. After each `handle_*` call, [`Upgrade::poll_action`] gives
//! the next [`UpgradeAction`], and its outcome comes back as an [`UpgradeOutcome`].

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Action, Link, Settings, Side, UpgradeAction, UpgradeOutcome};
use crate::wire::control::ControlFrame;
use crate::wire::upgrade::{UpgradeFrame, UpgradeStep};
use crate::{Error, RdmaFault, RdmaFaultKind};

const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// Each frame from the peer may cost us a queue pair. So the peer may send this many, and one more
/// in each [`FRAME_INTERVAL`], which is far more than the backoff lets a well-behaved peer send.
const FRAME_BURST: u64 = 32;
const FRAME_INTERVAL: Duration = Duration::from_secs(10);

const CREATE_TIMEOUT: Error =
    Error::TimedOut { during: "creating a queue pair", option: "ms_async_rdma_connect_timeout" };
const ANSWER_TIMEOUT: Error = Error::TimedOut {
    during: "waiting for the peer's queue pair",
    option: "ms_async_rdma_connect_timeout",
};
const PROBE_TIMEOUT: Error = Error::TimedOut {
    during: "probing the RDMA path, though TCP works",
    option: "ms_async_rdma_connect_timeout",
};
const PEER_TIMEOUT: Error = Error::TimedOut {
    during: "waiting for the peer to upgrade to RDMA",
    option: "ms_connection_idle_timeout",
};

const FLAPPING: &str = "its latest RDMA links did not last, so the next upgrade is delayed";

/// A session's delay before the first attempt on a new link. Without it, a path that passes the probe
/// and then fails would never leave the session time to use TCP.
#[derive(Default)]
pub(super) struct UpgradeDelay(Option<Duration>);

impl UpgradeDelay {
    /// Records the end of a link. The first that did not last is forgiven.
    pub(super) fn on_link_lost(&mut self, upgrade: &Upgrade, settings: &Settings, now: Instant) {
        let Some(age) = upgrade.done_at.map(|at| now.saturating_duration_since(at)) else { return };
        let longer = |delay: Duration| {
            (2 * delay).max(settings.initial_backoff).min(4 * settings.max_backoff)
        };
        self.0 = (age < MAX_BACKOFF).then(|| self.0.map_or(Duration::ZERO, longer));
    }

    pub(super) fn get(&self) -> Duration {
        self.0.unwrap_or_default()
    }
}

pub(super) struct Upgrade {
    state: State,
    /// The time at which the current state times out.
    deadline: Option<Instant>,
    /// The number of the latest attempt, which the connecting side chooses.
    attempt: u32,
    backoff: Duration,
    actions: VecDeque<Action>,
    connect_timeout: Duration,
    /// The time allowed for a frame that the peer owes us. It is long, because a peer that waits
    /// for its throttle does not read ours.
    peer_timeout: Duration,
    began: Instant,
    done_at: Option<Instant>,
    frames_read: u64,
}

enum State {
    /// No attempt is in progress, and this side will not begin one.
    Idle,
    /// The connecting side waits before its next attempt.
    Backoff,
    /// The queue pair is being created. The accepting side has the peer's endpoint already.
    Creating {
        offer: Option<Bytes>,
    },
    /// The connecting side has sent its offer.
    AwaitingAnswer,
    /// The queue pair is being connected. The accepting side has its own endpoint yet to send.
    Connecting {
        answer: Option<Bytes>,
    },
    Probing,
    /// The probes have crossed. The connecting side has also sent its switch.
    AwaitingSwitch,
    Done,
}

impl Upgrade {
    /// Creates the state for a link that has become ready. The connecting side begins after `delay`.
    pub(super) fn new(link: &Link, settings: &Settings, delay: Duration, now: Instant) -> Self {
        let mut upgrade = Self {
            state: State::Idle,
            deadline: None,
            attempt: 0,
            backoff: INITIAL_BACKOFF,
            actions: VecDeque::new(),
            connect_timeout: settings.upgrade_timeout,
            peer_timeout: settings.idle_timeout,
            began: now,
            done_at: None,
            frames_read: 0,
        };
        match link.side() {
            Side::Connecting if delay.is_zero() || link.must_upgrade => upgrade.begin_attempt(now),
            Side::Connecting => {
                (upgrade.state, upgrade.deadline) = (State::Backoff, Some(now + delay));
                upgrade.actions.push_back(Action::FellBack(RdmaFaultKind::Other.because(FLAPPING)));
            }
            Side::Accepting => upgrade.await_offer(link, now),
        }
        upgrade
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(super) fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    /// Returns when [`handle_timeout`](Self::handle_timeout) must be called.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Acts on the deadline, if that has passed. An error fails the link.
    pub(super) fn handle_timeout(&mut self, link: &mut Link, now: Instant) -> Result<(), Error> {
        if self.deadline.take_if(|deadline| now >= *deadline).is_some() {
            match self.state {
                State::Backoff => self.begin_attempt(now),
                State::Idle | State::AwaitingSwitch => return Err(PEER_TIMEOUT),
                State::Creating { .. } => self.decline(CREATE_TIMEOUT.into(), link, now),
                State::AwaitingAnswer => self.decline(ANSWER_TIMEOUT.into(), link, now),
                // On RoCE, connecting a queue pair resolves the peer's MAC address over the path.
                _ => self.decline(RdmaFaultKind::Blocked.because(PROBE_TIMEOUT), link, now),
            }
        }
        Ok(())
    }

    /// Takes the outcome of the latest [`UpgradeAction`].
    pub(super) fn handle_upgrade_outcome(
        &mut self,
        outcome: UpgradeOutcome,
        link: &mut Link,
        now: Instant,
    ) {
        match (&mut self.state, outcome) {
            (State::Creating { offer }, UpgradeOutcome::Created(endpoint)) => match offer.take() {
                Some(offer) => self.connect_qp(offer, Some(endpoint)),
                None => {
                    self.send(UpgradeStep::Offer(endpoint), link);
                    self.state = State::AwaitingAnswer;
                    self.deadline = Some(now + self.connect_timeout);
                }
            },
            (State::Connecting { answer }, UpgradeOutcome::Connected) => {
                if let Some(endpoint) = answer.take() {
                    self.send(UpgradeStep::Answer(endpoint), link);
                }
                self.state = State::Probing;
                self.request(UpgradeAction::Probe(link.side()));
            }
            (State::Probing, UpgradeOutcome::Probed) => {
                if link.side() == Side::Connecting {
                    self.switch_writes(link);
                }
                self.state = State::AwaitingSwitch;
                self.deadline = Some(now + self.peer_timeout);
            }
            (
                State::Creating { .. } | State::Connecting { .. } | State::Probing,
                UpgradeOutcome::Failed(error),
            ) => self.decline(error.into(), link, now),
            // The attempt has ended meanwhile.
            _ => {}
        }
    }

    /// Takes a frame from the peer. An error fails the link.
    pub(super) fn handle_frame(
        &mut self,
        UpgradeFrame { attempt, step }: UpgradeFrame,
        link: &mut Link,
        now: Instant,
    ) -> Result<(), Error> {
        tracing::debug!("upgrade to RDMA, attempt {attempt}: received {}", step.name());
        self.check_frame_rate(now)?;
        let (is_accepting, is_current) = (link.side() == Side::Accepting, attempt == self.attempt);
        let has_sent_switch = match self.state {
            State::AwaitingSwitch => !is_accepting,
            State::Done => true,
            _ => false,
        };
        match step {
            UpgradeStep::Offer(endpoint) if is_accepting && !has_sent_switch => {
                self.attempt = attempt;
                self.state = State::Creating { offer: Some(endpoint) };
                // This is twice the connecting side's time, so that that side gives up first.
                self.deadline = Some(now + 2 * self.connect_timeout);
                self.request(UpgradeAction::CreateQp);
            }
            UpgradeStep::Unknown if is_accepting && !has_sent_switch => {
                self.attempt = attempt;
                let reason = "it knows only version 1 of the RDMA extension";
                self.send(UpgradeStep::Decline(RdmaFaultKind::Other.because(reason)), link);
                self.request(UpgradeAction::DestroyQp);
                self.await_offer(link, now);
            }
            // These frames belong to an attempt that this side has given up.
            UpgradeStep::Answer(_) | UpgradeStep::Decline(_) if !is_current => {}
            UpgradeStep::Decline(_) if matches!(self.state, State::Idle | State::Backoff) => {}
            UpgradeStep::Answer(endpoint) if !is_accepting => {
                if let State::AwaitingAnswer = self.state {
                    self.connect_qp(endpoint, None);
                }
            }
            UpgradeStep::Decline(reason) if !has_sent_switch => {
                self.fall_back(reason.after("the peer declined: "), link, now);
            }
            UpgradeStep::Switch if is_current => self.handle_switch(link, now)?,
            _ => return Err(Error::protocol("a step of the upgrade to RDMA came out of turn")),
        }
        Ok(())
    }

    fn check_frame_rate(&mut self, now: Instant) -> Result<(), Error> {
        self.frames_read += 1;
        let age = now.saturating_duration_since(self.began);
        if self.frames_read > FRAME_BURST + age.as_secs() / FRAME_INTERVAL.as_secs() {
            return Err(Error::protocol("the peer tries to upgrade to RDMA far too often"));
        }
        Ok(())
    }

    fn handle_switch(&mut self, link: &mut Link, now: Instant) -> Result<(), Error> {
        if !matches!(self.state, State::AwaitingSwitch) {
            return Err(Error::protocol("a switch to RDMA came before its probe"));
        }
        if link.side() == Side::Accepting {
            self.switch_writes(link);
        }
        (self.state, self.deadline, link.must_upgrade) = (State::Done, None, false);
        self.done_at = Some(now);
        self.request(UpgradeAction::SwitchReads);
        Ok(())
    }

    fn begin_attempt(&mut self, now: Instant) {
        self.attempt = self.attempt.wrapping_add(1);
        self.state = State::Creating { offer: None };
        // The first queue pair on a device takes long, because the device is opened and its memory
        // is registered.
        self.deadline = Some(now + 10 * self.connect_timeout);
        self.request(UpgradeAction::CreateQp);
    }

    /// A link that may stay on TCP can wait for an offer for ever.
    fn await_offer(&mut self, link: &Link, now: Instant) {
        self.state = State::Idle;
        self.deadline = link.must_upgrade.then(|| now + self.peer_timeout);
    }

    fn connect_qp(&mut self, peer_endpoint: Bytes, answer: Option<Bytes>) {
        self.state = State::Connecting { answer };
        self.request(UpgradeAction::ConnectQp(peer_endpoint));
    }

    /// Sends the switch. All output up to its end goes over TCP, and all later output over RDMA.
    fn switch_writes(&mut self, link: &mut Link) {
        self.send(UpgradeStep::Switch, link);
        let last_on_tcp = std::mem::take(link.output());
        self.request(UpgradeAction::SwitchWrites(last_on_tcp));
    }

    /// Gives up the attempt because of a failure on this side, and tells the peer.
    fn decline(&mut self, reason: RdmaFault, link: &mut Link, now: Instant) {
        self.send(UpgradeStep::Decline(reason.clone()), link);
        self.fall_back(reason, link, now);
    }

    fn fall_back(&mut self, reason: RdmaFault, link: &Link, now: Instant) {
        (self.state, self.deadline) = (State::Idle, None);
        self.request(UpgradeAction::DestroyQp);
        if link.must_upgrade {
            let error = reason.after("RDMA is required, but ").into();
            return self.actions.push_back(Action::Fault(error));
        }
        self.actions.push_back(Action::FellBack(reason));
        // The path may come back, so the connecting side goes on trying, ever more slowly.
        if link.side() == Side::Connecting {
            (self.state, self.deadline) = (State::Backoff, Some(now + self.backoff));
            self.backoff = (2 * self.backoff).min(MAX_BACKOFF);
        }
    }

    fn request(&mut self, action: UpgradeAction) {
        self.actions.push_back(Action::Upgrade(action));
    }

    fn send(&self, step: UpgradeStep, link: &mut Link) {
        tracing::debug!("upgrade to RDMA, attempt {}: sent {}", self.attempt, step.name());
        link.send(ControlFrame::Upgrade { frame: UpgradeFrame { attempt: self.attempt, step } });
    }
}
