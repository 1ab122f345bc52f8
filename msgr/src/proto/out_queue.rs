//! A session's sequence numbers, and the messages that it has yet to get to its peer. These outlive
//! any one link.
//!
//! ```text
//!                       lossless: unacked --the peer's ack--> released
//! push --> pending --<
//!                       lossy: unwritten --the transport takes it--> released
//! ```
//! A message gets its number when it leaves `pending`. A new link replays all of `unacked` first.

use std::collections::VecDeque;

use crate::perf::{self, Stat};
use crate::types::FairQueue;
use crate::wire::FrameWriter;
use crate::wire::control::ControlFrame;
use crate::wire::message::{self, SeqAck};
use crate::{Message, Receipt};

/// The limit that a message in the one queue counts against. Replies have their own limit, or two peers that
/// flood each other could not answer.
#[derive(Clone, Copy, Debug)]
pub enum QueueLimit {
    /// The message came from `send`, which waits while this limit is reached.
    Send,
    /// The message came from `reply`. The session dispatches nothing while this limit is reached.
    Reply,
}

/// The memory that queued messages keep alive, by [`QueueLimit`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueuedBytes {
    /// The bytes of messages from `send`.
    pub send: usize,
    /// The bytes of messages from `reply`.
    pub reply: usize,
    /// The bytes of `send`, by the band of their priority.
    send_by_band: [usize; Self::BANDS],
}

impl QueuedBytes {
    pub(crate) const BANDS: usize = 8;

    #[inline]
    pub(crate) fn add(&mut self, limit: QueueLimit, band: u8, bytes: usize) {
        match limit {
            QueueLimit::Send => {
                self.send += bytes;
                self.send_by_band[usize::from(band)] += bytes;
            }
            QueueLimit::Reply => self.reply += bytes,
        }
    }

    pub(crate) fn subtract(&mut self, other: &Self) {
        debug_assert!(
            other.send <= self.send && other.reply <= self.reply,
            "a message is released once"
        );
        (self.send, self.reply) = (self.send - other.send, self.reply - other.reply);
        self.send_by_band.iter_mut().zip(other.send_by_band).for_each(|(own, other)| *own -= other);
    }

    /// Returns the bytes of messages from `send` in this band, and in the more urgent ones.
    pub(crate) fn send_from(&self, band: u8) -> usize {
        self.send_by_band[usize::from(band)..].iter().sum()
    }
}

/// A session's sequence numbers and queue lengths, for `messenger dump`.
#[derive(Clone, Copy, Debug)]
pub struct QueueStatus {
    /// The number of the latest message that was framed.
    pub out_seq: u64,
    /// The number of the latest message that was dispatched.
    pub in_seq: u64,
    /// The number of messages that wait to be framed.
    pub queued: u64,
    /// The number of messages that are kept for replay.
    pub unacked: u64,
    /// The most messages that have been queued or sent without the peer's acknowledgement, at any one
    /// time. It counts on a lossy session too, whose peer acknowledges in each message of its own.
    pub max_in_flight: u64,
    /// Whether a received message waits for the throttle.
    pub is_throttled: bool,
}

#[derive(Default)]
pub(super) struct OutQueue {
    /// These messages have no numbers yet, so their priorities still decide their order.
    pending: FairQueue<(Message, QueueLimit)>,
    /// These are kept until the peer acknowledges them. The last has the number `out_seq`.
    unacked: VecDeque<(Message, QueueLimit)>,
    unacked_bytes: usize,
    /// This many messages at the front of `unacked` have been framed on the current link.
    framed_on_link: usize,
    out_seq: u64,
    /// The highest number that the peer has acknowledged.
    acked_seq: u64,
    /// This is [`QueueStatus::max_in_flight`].
    max_in_flight: u64,
    /// The number of the latest message that was dispatched. It is kept here because it outlives
    /// the link, and every message that we write carries it as the ack.
    in_seq: u64,
    /// The latest `in_seq` that was sent to the peer.
    last_ack_sent: u64,
    /// A lossy session's messages, from their framing until the transport has taken them.
    unwritten: VecDeque<Unwritten>,
    unwritten_len: usize,
    /// The messages that were released since the caller last asked.
    pub released: QueuedBytes,
}

/// A lossy message that has been framed. Its bytes in the link's output still keep memory alive.
struct Unwritten {
    len: usize,
    cost: usize,
    limit: QueueLimit,
    band: u8,
    _receipt: Receipt,
}

impl OutQueue {
    pub(super) fn push(&mut self, message: Message, limit: QueueLimit) {
        self.pending.push(message.priority, message.weight(), (message, limit));
        let in_flight = self.out_seq.saturating_sub(self.acked_seq) + self.pending.len() as u64;
        self.max_in_flight = self.max_in_flight.max(in_flight);
    }

    /// Returns whether no message waits to be framed or acknowledged.
    pub(super) fn is_empty(&self) -> bool {
        self.unacked.is_empty() && self.pending.is_empty()
    }

    /// Returns whether a message or a replay waits to be framed.
    pub(super) fn has_unframed(&self) -> bool {
        !self.pending.is_empty() || self.framed_on_link < self.unacked.len()
    }

    pub(super) fn unacked_bytes(&self) -> usize {
        self.unacked_bytes
    }

    /// Returns a number that changes whenever a message is received or acknowledged.
    pub(super) fn progress(&self) -> u64 {
        self.in_seq.wrapping_add(self.out_seq - self.unacked.len() as u64)
    }

    pub(super) fn status(&self, is_throttled: bool) -> QueueStatus {
        let (queued, unacked) = (self.pending.len() as u64, self.unacked.len() as u64);
        let Self { out_seq, in_seq, max_in_flight, .. } = *self;
        QueueStatus { out_seq, in_seq, queued, unacked, max_in_flight, is_throttled }
    }

    pub(super) fn in_seq(&self) -> u64 {
        self.in_seq
    }

    /// Records that message `seq` was received. Returns `false` if it is a duplicate.
    ///
    /// A gap is not a fault. Ceph keeps its numbering across its peer's restart, and Linux's client
    /// revokes messages that have a number already.
    pub(super) fn advance_in_seq(&mut self, seq: u64) -> bool {
        let is_new = seq > self.in_seq;
        self.in_seq = self.in_seq.max(seq);
        is_new
    }

    /// Releases the messages up to `seq`, which the peer has received.
    pub(super) fn handle_ack(&mut self, seq: u64) {
        self.acked_seq = self.acked_seq.max(seq.min(self.out_seq));
        let outstanding = self.out_seq.saturating_sub(seq).min(self.unacked.len() as u64) as usize;
        let count = self.unacked.len() - outstanding;
        for (message, limit) in self.unacked.drain(..count) {
            self.unacked_bytes -= message.cost();
            self.released.add(limit, message.priority.band(), message.cost());
        }
        self.framed_on_link = self.framed_on_link.saturating_sub(count);
        self.check_invariants();
    }

    /// Prepares the replay on a new link. Its handshake has told each side the other's `in_seq`.
    pub(super) fn requeue_sent(&mut self, peer_in_seq: u64) {
        self.handle_ack(peer_in_seq);
        self.framed_on_link = 0;
        self.last_ack_sent = self.in_seq;
    }

    /// Frames the next message, with replays first. Returns `false` if there is none.
    pub(super) fn write_message(&mut self, writer: &mut FrameWriter, lossy: bool) -> bool {
        let ack_seq = self.in_seq;
        if let Some((message, _)) = self.unacked.get(self.framed_on_link) {
            self.framed_on_link += 1;
            perf::add(Stat::Replays, 1);
            let seq = self.out_seq - (self.unacked.len() - self.framed_on_link) as u64;
            message::write(writer, message, SeqAck { seq, ack_seq });
        } else if let Some((message, limit)) = self.pending.pop() {
            self.out_seq += 1;
            let before = writer.out.len();
            message::write(writer, &message, SeqAck { seq: self.out_seq, ack_seq });
            if lossy {
                let len = writer.out.len() - before;
                let (cost, band) = (message.cost(), message.priority.band());
                self.unwritten.push_back(Unwritten {
                    len,
                    cost,
                    limit,
                    band,
                    _receipt: message.receipt,
                });
                self.unwritten_len += len;
            } else {
                self.unacked_bytes += message.cost();
                self.unacked.push_back((message, limit));
                self.framed_on_link += 1;
            }
        } else {
            return false;
        }
        self.last_ack_sent = ack_seq;
        self.check_invariants();
        true
    }

    pub(super) fn owes_ack(&self) -> bool {
        self.last_ack_sent != self.in_seq
    }

    /// Frames an `ACK`, unless a message's header has carried the same number.
    pub(super) fn write_ack(&mut self, writer: &mut FrameWriter) {
        if self.owes_ack() {
            self.last_ack_sent = self.in_seq;
            writer.control(&ControlFrame::Ack { seq: self.in_seq });
        }
    }

    /// Releases the lossy messages that the transport has taken from `writer`.
    pub(super) fn release_written(&mut self, writer: &FrameWriter) {
        // The last message may be only partly encrypted, and is then still needed.
        let unfinished = usize::from(writer.is_mid_frame());
        while self.unwritten.len() > unfinished
            && let Some(first) = self.unwritten.front()
            && self.unwritten_len - first.len >= writer.out.len()
        {
            self.unwritten_len -= first.len;
            self.released.add(first.limit, first.band, first.cost);
            self.unwritten.pop_front();
        }
        self.check_invariants();
    }

    fn check_invariants(&self) {
        debug_assert!(
            self.acked_seq <= self.out_seq,
            "only a message that was sent is acknowledged"
        );
        debug_assert!(
            self.last_ack_sent <= self.in_seq,
            "we acknowledge only what we have received"
        );
        debug_assert!(self.unacked.len() as u64 <= self.out_seq, "each kept message has a number");
        debug_assert!(self.framed_on_link <= self.unacked.len());
        debug_assert_eq!(
            self.unacked.is_empty(),
            self.unacked_bytes == 0,
            "each charge is released"
        );
        debug_assert!(!self.unwritten.is_empty() || self.unwritten_len == 0);
    }

    /// Frees the spare capacity that a burst has left, beyond that for `kept` messages.
    pub(super) fn shrink(&mut self, kept: usize) {
        self.pending.shrink(kept);
        self.unacked.shrink_to(kept.max(2 * self.unacked.len()));
        self.unwritten.shrink_to(kept.max(2 * self.unwritten.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::secure::Cipher;

    #[test]
    fn a_lossy_session_knows_the_most_that_its_peer_has_not_acknowledged() {
        let (mut queue, mut writer) = (OutQueue::default(), FrameWriter::default());
        for (count, ack, most) in [(3, 3, 3), (2, 3, 3), (4, 9, 6), (1, 10, 6)] {
            (0..count).for_each(|_| queue.push(Message::new(1), QueueLimit::Reply));
            while queue.write_message(&mut writer, true) {}
            queue.handle_ack(ack);
            assert_eq!(queue.status(false).max_in_flight, most);
        }
    }

    #[test]
    fn a_written_message_is_released_while_the_next_is_being_encrypted() {
        let (mut queue, mut writer) = (OutQueue::default(), FrameWriter::default());
        let [_, cipher] = Cipher::pair(&[1; 64], true).unwrap();
        writer.cipher = Some(Box::new(cipher));
        let message = Message::new(1).with_data(vec![0; 1 << 20]);
        (0..2).for_each(|_| queue.push(message.clone(), QueueLimit::Send));

        queue.write_message(&mut writer, true);
        while writer.is_mid_frame() {
            writer.out.advance(usize::MAX);
            queue.release_written(&writer);
            assert_eq!(queue.released.send, 0);
            writer.continue_frame();
        }
        queue.write_message(&mut writer, true);
        writer.out.advance(usize::MAX);
        queue.release_written(&writer);
        assert!(writer.is_mid_frame());
        assert_eq!(queue.released.send, message.cost());
    }
}
