//! A session's sequence numbers, and the messages that it still owes its peer.

use std::collections::VecDeque;

use crate::Message;
use crate::fair_queue::FairQueue;
use crate::perf::{self, Stat};
use crate::wire::FrameWriter;
use crate::wire::control::Control;
use crate::wire::message::{self, Numbers};

/// Which of a connection's two budgets a message counts against. Replies have their own, or two
/// peers that flood each other could not answer.
#[derive(Clone, Copy, Debug)]
pub enum Account {
    /// From `send`, which waits while the budget is spent.
    Sent,
    /// From `reply`. Reading pauses while the budget is spent.
    Replied,
}

/// Where a session's messages are.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The number of the latest that was framed.
    pub sent: u64,
    /// The number of the latest that was delivered.
    pub received: u64,
    /// How many wait to be framed.
    pub queued: u64,
    /// How many are kept for replay.
    pub unacked: u64,
    /// Whether the next one waits to be admitted.
    pub is_throttled: bool,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// Not numbered yet, so priorities still decide their order.
    pending: FairQueue<(Message, Account)>,
    /// Numbered up to `sent`, and kept until the peer acknowledges them.
    unacked: VecDeque<(Message, Account)>,
    unacked_bytes: usize,
    /// How many of `unacked` the current link has been given.
    on_link: usize,
    sent: u64,
    received: u64,
    /// The last `received` that the peer was told.
    told: u64,
    /// A lossy session's messages, from their framing until the transport has taken them.
    unwritten: VecDeque<Framed>,
    unwritten_len: usize,
    /// The cost of the messages that have left since the driver last asked, by account.
    pub released: [usize; 2],
}

/// What is left of a lossy session's message: its bytes in the link's output keep it alive.
struct Framed {
    len: usize,
    cost: usize,
    account: Account,
}

impl Ledger {
    pub fn push(&mut self, message: Message, account: Account) {
        self.pending.push(message.priority, message.weight(), (message, account));
    }

    pub fn owes_messages(&self) -> bool {
        !self.unacked.is_empty() || !self.pending.is_empty()
    }

    pub fn unacked_bytes(&self) -> usize {
        self.unacked_bytes
    }

    /// Grows whenever a message crosses for good, in either direction.
    pub fn crossed(&self) -> u64 {
        self.received.wrapping_add(self.sent - self.unacked.len() as u64)
    }

    pub fn progress(&self, is_throttled: bool) -> Progress {
        let (queued, unacked) = (self.pending.len() as u64, self.unacked.len() as u64);
        Progress { sent: self.sent, received: self.received, queued, unacked, is_throttled }
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Counts a message as received, unless it is a duplicate. A gap is no fault: Ceph keeps its
    /// numbering across its peer's restart, and Linux's client revokes numbered messages.
    pub fn receive(&mut self, seq: u64) -> bool {
        let fresh = seq > self.received;
        self.received = self.received.max(seq);
        fresh
    }

    pub fn acknowledge(&mut self, seq: u64) {
        let outstanding = self.sent.saturating_sub(seq).min(self.unacked.len() as u64) as usize;
        let count = self.unacked.len() - outstanding;
        for (message, account) in self.unacked.drain(..count) {
            self.unacked_bytes -= message.cost();
            self.released[account as usize] += message.cost();
        }
        self.on_link = self.on_link.saturating_sub(count);
    }

    /// Starts on a new link, whose handshake told each side what the other has.
    pub fn relink(&mut self, peer_received: u64) {
        self.acknowledge(peer_received);
        self.on_link = 0;
        self.told = self.received;
    }

    /// Frames the next message, replays first. Says whether there was one.
    pub fn write_next(&mut self, writer: &mut FrameWriter, lossy: bool) -> bool {
        let ack = self.received;
        if let Some((message, _)) = self.unacked.get(self.on_link) {
            self.on_link += 1;
            perf::add(Stat::Replays, 1);
            let seq = self.sent - (self.unacked.len() - self.on_link) as u64;
            message::write(writer, message, Numbers { seq, ack });
        } else if let Some((message, account)) = self.pending.pop() {
            self.sent += 1;
            let before = writer.out.len();
            message::write(writer, &message, Numbers { seq: self.sent, ack });
            if lossy {
                let len = writer.out.len() - before;
                self.unwritten.push_back(Framed { len, cost: message.cost(), account });
                self.unwritten_len += len;
            } else {
                self.unacked_bytes += message.cost();
                self.unacked.push_back((message, account));
                self.on_link += 1;
            }
        } else {
            return false;
        }
        self.told = ack;
        true
    }

    /// Releases the lossy messages that are not among the last `left` bytes that were framed.
    pub fn release_written(&mut self, left: usize) {
        while let Some(first) = self.unwritten.front()
            && self.unwritten_len - first.len >= left
        {
            self.unwritten_len -= first.len;
            self.released[first.account as usize] += first.cost;
            self.unwritten.pop_front();
        }
    }

    /// Frees the room that a burst has left.
    pub fn shrink(&mut self) {
        self.pending.shrink();
        self.unacked.shrink_to(2 * self.unacked.len());
        self.unwritten.shrink_to(2 * self.unwritten.len());
    }

    /// Frames an ack, unless a message has carried it.
    pub fn write_ack(&mut self, writer: &mut FrameWriter) {
        if self.told != self.received {
            self.told = self.received;
            writer.control(&Control::Ack { received: self.received });
        }
    }
}
