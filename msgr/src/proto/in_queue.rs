//! The messages that have arrived whole, and wait for the throttle.
//!
//! The first message goes through three states, and then the next one begins:
//! ```text
//! Arrived --Action::Throttle--> Throttled --admit()--> Admitted --Action::Dispatch-->
//! ```
//! Ceph takes the throttle before it reads a message. Here that happens afterwards, so that a peer
//! which stalls in the middle of a message holds none of it.

use std::collections::VecDeque;

use super::Action;
use super::out_queue::OutQueue;
use crate::types::PLACED_FROM;
use crate::{Message, Permit};

#[derive(Default)]
pub(super) struct InQueue {
    /// The messages and their sequence numbers, which have not been acknowledged. There is more
    /// than one only if the session has read ahead, to reach the acks behind them.
    messages: VecDeque<(u64, Message)>,
    cost: usize,
    first: State,
    /// This many messages at the front have been through [`copy_all`](Self::copy_all).
    copied: usize,
}

#[derive(Default)]
enum State {
    #[default]
    Arrived,
    Throttled,
    Admitted(Permit),
}

impl InQueue {
    pub(super) fn push(&mut self, seq: u64, message: Message) {
        self.cost += message.cost();
        self.messages.push_back((seq, message));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(super) fn is_throttled(&self) -> bool {
        matches!(self.first, State::Throttled)
    }

    pub(super) fn throttled_message(&self) -> Option<&Message> {
        self.messages.front().filter(|_| self.is_throttled()).map(|(_, message)| message)
    }

    pub(super) fn admit(&mut self, permit: Permit) {
        if self.is_throttled() {
            self.first = State::Admitted(permit);
        }
    }

    /// Returns the next action for the first message. A duplicate is dropped once it is admitted.
    pub(super) fn poll_action(&mut self, out_queue: &mut OutQueue) -> Option<Action> {
        loop {
            self.messages.front()?;
            let permit = match std::mem::replace(&mut self.first, State::Throttled) {
                State::Arrived => return Some(Action::Throttle),
                State::Throttled => return None,
                State::Admitted(permit) => permit,
            };
            let (seq, mut message) = self.messages.pop_front()?;
            (self.first, self.copied) = (State::Arrived, self.copied.saturating_sub(1));
            self.cost -= message.cost();
            if out_queue.advance_in_seq(seq) {
                message.permit = permit;
                return Some(Action::Dispatch(message));
            }
        }
    }

    /// Returns the memory that the messages keep alive.
    pub(super) fn cost(&self) -> usize {
        self.cost
    }

    /// Returns the memory that all messages but the first keep alive.
    pub(super) fn read_ahead_cost(&self) -> usize {
        self.cost - self.messages.front().map_or(0, |(_, first)| first.cost())
    }

    /// Copies each message's long data, once.
    pub(super) fn copy_all(&mut self) {
        for (_, message) in self.messages.range_mut(self.copied..) {
            if message.data.len() >= PLACED_FROM {
                self.cost -= message.cost();
                message.data = message.data.aligned_copy(message.data_offset.into());
                self.cost += message.cost();
            }
        }
        self.copied = self.messages.len();
    }

    /// Frees the spare capacity that a burst has left, beyond that for `kept` messages.
    pub(super) fn shrink(&mut self, kept: usize) {
        self.messages.shrink_to(kept.max(2 * self.messages.len()));
    }
}
