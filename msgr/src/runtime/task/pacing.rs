//! Paces a connection's socket while it belongs to the [`Crowd`](crate::fairness::Crowd) of a full link.

use std::sync::Arc;
use std::time::Instant;

use super::link_io::LinkIo;
use crate::fairness::{Candidate, Sent};
use crate::runtime::budget::Budget;

/// A socket is checked while it may have this many bytes to send, since fewer are no load for any link.
const MIN_UNSENT: u64 = 8 << 10;

#[derive(Default)]
pub(super) struct Pacing {
    candidate: Candidate,
    /// This is set while the socket counts among the crowd.
    membership: Option<Arc<()>>,
    is_paced: bool,
    /// What the socket had sent at the latest check.
    sent: Sent,
}

impl Pacing {
    pub(super) fn needs_check(&self, io: &LinkIo) -> bool {
        self.membership.is_some() || io.bytes_written - self.sent.bytes >= MIN_UNSENT
    }

    /// Runs the periodic check.
    pub(super) fn check(&mut self, io: &mut LinkIo, budget: &Budget, now: Instant) {
        if !self.needs_check(io) {
            return;
        }
        let written = io.bytes_written;
        let Some(transport) = io.ready_transport() else {
            return *self = Self { sent: Sent { bytes: written, losses: 0 }, ..Self::default() };
        };
        let health = transport.socket_health();
        let sent =
            Sent { bytes: written.saturating_sub(health.unsent), losses: health.send_losses };
        let is_backlogged = health.unsent > 0 && !health.is_window_shut;
        let is_member = self.candidate.is_member(sent, is_backlogged, now);
        self.membership = is_member.then(|| budget.crowded_sockets.clone());
        let lately = sent.since(std::mem::replace(&mut self.sent, sent));
        let members = self.membership.as_ref().map(|it| Arc::strong_count(it) - 1);
        let rate = members.and_then(|members| budget.crowd.lock().share(members, lately, now));
        if std::mem::replace(&mut self.is_paced, rate.is_some()) || rate.is_some() {
            // Sockets at one rate would send their bursts in step.
            transport.pace_socket(rate.map(|rate| fastrand::u64(rate * 2 / 3..=rate * 4 / 3)));
        }
    }

    /// Returns whether the socket's silence may be our own doing.
    pub(super) fn is_paced(&self) -> bool {
        self.is_paced
    }
}
