//! Carries out the slow steps of the upgrade to RDMA: it creates a queue pair, connects it and
//! probes it. The protocol in [`proto`](crate::proto) orders the steps and times them.
//!
//! ```text
//! None --create--> Creating -> Created --connect--> Connecting -> Connected --probe--> Probing -> Probed
//! ```
//! After each step, call [`QpSetup::poll`] until it gives the outcome. A failure, or
//! [`QpSetup::destroy`], returns to `None`.

use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::{ConnectedQp, RcEndpoint, RdmaProvider, Transport};
use crate::Error;
use crate::proto::{Side, UpgradeOutcome};
use crate::types::BoxFuture;

type Step<T> = BoxFuture<Result<T, Error>>;

pub(super) struct QpSetup {
    provider: Arc<dyn RdmaProvider>,
    local_ip: IpAddr,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    None,
    Creating(Step<Box<dyn RcEndpoint>>),
    Created(Box<dyn RcEndpoint>),
    Connecting(Step<Box<dyn ConnectedQp>>),
    Connected(Box<dyn ConnectedQp>),
    Probing(Step<Box<dyn Transport>>),
    Probed(Box<dyn Transport>),
}

impl QpSetup {
    pub(super) fn new(provider: Arc<dyn RdmaProvider>, local_ip: IpAddr) -> Self {
        Self { provider, local_ip, state: State::None }
    }

    pub(super) fn create(&mut self) {
        let (provider, local_ip) = (self.provider.clone(), self.local_ip);
        self.state = State::Creating(Box::pin(async move { provider.create_qp(local_ip).await }));
    }

    pub(super) fn connect(&mut self, peer_endpoint: Bytes) {
        if let State::Created(endpoint) = std::mem::take(&mut self.state) {
            self.state = State::Connecting(endpoint.connect(peer_endpoint));
        }
    }

    pub(super) fn probe(&mut self, side: Side) {
        if let State::Connected(qp) = std::mem::take(&mut self.state) {
            self.state = State::Probing(qp.probe(side));
        }
    }

    pub(super) fn destroy(&mut self) {
        self.state = State::None;
    }

    /// Takes the queue pair, if it has passed its probe.
    pub(super) fn take_probed(&mut self) -> Option<Box<dyn Transport>> {
        if let State::Probed(qp) = std::mem::take(&mut self.state) { Some(qp) } else { None }
    }

    /// Returns the outcome of the step that is in progress. It stays pending if there is none.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<UpgradeOutcome> {
        let result = match &mut self.state {
            State::Creating(step) => ready!(step.as_mut().poll(cx)).map(|endpoint| {
                (UpgradeOutcome::Created(endpoint.describe()), State::Created(endpoint))
            }),
            State::Connecting(step) => ready!(step.as_mut().poll(cx))
                .map(|qp| (UpgradeOutcome::Connected, State::Connected(qp))),
            State::Probing(step) => {
                ready!(step.as_mut().poll(cx)).map(|qp| (UpgradeOutcome::Probed, State::Probed(qp)))
            }
            State::None | State::Created(_) | State::Connected(_) | State::Probed(_) => {
                return Poll::Pending;
            }
        };
        let (outcome, state) =
            result.unwrap_or_else(|error| (UpgradeOutcome::Failed(error), State::None));
        self.state = state;
        Poll::Ready(outcome)
    }
}
