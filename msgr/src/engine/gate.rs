//! Where a message that has arrived waits for the driver to admit it.

use std::collections::VecDeque;

use super::ledger::Ledger;
use super::{Action, Permit};
use crate::Message;

/// A message is announced only when it is whole, so a peer that stalls holds no throttle.
#[derive(Default)]
pub(super) struct Gate {
    /// With their sequence numbers. They are not received yet. Those after the first were read
    /// ahead, to reach the acks behind them.
    waiting: VecDeque<(u64, Message)>,
    cost: usize,
    first: Stage,
    /// How many at the front keep no more alive than they must.
    unshared: usize,
}

#[derive(Default)]
enum Stage {
    #[default]
    Arrived,
    Announced,
    Admitted(Permit),
}

impl Gate {
    pub fn push(&mut self, seq: u64, message: Message) {
        self.cost += message.cost();
        self.waiting.push_back((seq, message));
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn awaits_admission(&self) -> bool {
        matches!(self.first, Stage::Announced)
    }

    pub fn admit(&mut self, permit: Permit) {
        if self.awaits_admission() {
            self.first = Stage::Admitted(permit);
        }
    }

    /// Announces the first message, or delivers it unless it is a duplicate.
    pub fn poll(&mut self, ledger: &mut Ledger) -> Option<Action> {
        loop {
            let size = self.waiting.front()?.1.size();
            let permit = match std::mem::replace(&mut self.first, Stage::Announced) {
                Stage::Arrived => return Some(Action::Announce(size)),
                Stage::Announced => return None,
                Stage::Admitted(permit) => permit,
            };
            let (seq, mut message) = self.waiting.pop_front()?;
            (self.first, self.unshared) = (Stage::Arrived, self.unshared.saturating_sub(1));
            self.cost -= message.cost();
            if ledger.receive(seq) {
                message.permit = permit;
                return Some(Action::Deliver(message));
            }
        }
    }

    /// The memory that its messages keep alive.
    pub fn cost(&self) -> usize {
        self.cost
    }

    /// The part of that which was read ahead.
    pub fn read_ahead(&self) -> usize {
        self.cost - self.waiting.front().map_or(0, |(_, first)| first.cost())
    }

    pub fn unshare(&mut self) {
        for (_, message) in self.waiting.range_mut(self.unshared..) {
            self.cost -= message.cost();
            message.data.unshare_if_wasteful();
            self.cost += message.cost();
        }
        self.unshared = self.waiting.len();
    }

    pub fn shrink(&mut self) {
        self.waiting.shrink_to(2 * self.waiting.len());
    }
}
