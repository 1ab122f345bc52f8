//! A check that runs four times a second while a connection holds memory, or does not read. It drops a peer that
//! has gone, and one that has stopped while others wait for its memory.

use std::time::Instant;

use super::link_io::LinkIo;
use super::pacing::Pacing;
use super::recv_room::RecvRoom;
use crate::fairness::{Observation, StallWatch};
use crate::proto::Session;
use crate::runtime::budget::STALLED;
use crate::runtime::mailbox::Mailbox;
use crate::runtime::messenger_state::MessengerState;
use crate::transport::{Hangup, SocketHealth};
use crate::{Counter, Error};

/// A connection that does not read sends a keepalive at one check in this many. A peer's FIN may be stuck behind
/// its unread bytes, but its kernel answers the keepalive with a reset.
const PROBE_EVERY: u32 = 4;

#[derive(Default)]
pub(super) struct PeerCheck {
    peer_sends: StallWatch,
    peer_reads: StallWatch,
    /// The bytes that had been moved and the packets that had been lost at the latest check.
    earlier: Option<(u64, u64)>,
    checks_without_reading: u32,
}

impl PeerCheck {
    /// Returns whether there is anything to check.
    pub(super) fn is_needed(session: &mut Session, room: &RecvRoom, mailbox: &Mailbox) -> bool {
        session.is_throttled()
            || room.is_waiting()
            || room.claim.is_booked()
            || mailbox.claims.both().iter().any(|claim| claim.is_booked())
            || session.link().is_some_and(|link| !link.output().is_empty())
    }

    pub(super) fn run(
        &mut self,
        (session, io): (&mut Session, &mut LinkIo),
        (room, pacing): (&RecvRoom, &Pacing),
        (messenger, mailbox): (&MessengerState, &Mailbox),
        now: Instant,
    ) {
        if !Self::is_needed(session, room, mailbox) {
            return *self = Self::default();
        }
        // The pools find a connection slow only when it reports.
        let claims = mailbox.claims.both().into_iter().chain([&room.claim]);
        claims.filter(|claim| claim.is_booked()).for_each(|claim| claim.settle());
        let Some(transport) = io.ready_transport() else { return };
        let health = transport.socket_health();

        let is_reading = session.wants_input() && !room.is_waiting();
        self.checks_without_reading = if is_reading { 0 } else { self.checks_without_reading + 1 };
        match health.hangup {
            _ if is_reading => {}
            Some(Hangup::Gone) => return io.fault(Error::PeerClosed, session, now),
            // The peer may be waiting for us to read its last messages. If it is not, this brings a reset.
            Some(Hangup::HasFinished) => session.probe_peer(now),
            None if self.checks_without_reading.is_multiple_of(PROBE_EVERY) => {
                session.probe_peer(now)
            }
            None => {}
        }

        let (stops_sending, stops_reading) =
            self.observe((session, io), (room, pacing), health, mailbox, now);
        let is_to_blame_for_frames = stops_sending || stops_reading && !is_reading;
        if stops_reading && mailbox.claims.replies.holds_up_others()
            || is_to_blame_for_frames && room.claim.holds_up_others()
        {
            messenger.counters.add(Counter::MemoryDrops);
            io.fault(STALLED, session, now);
        }
    }

    /// Returns whether the peer has stopped sending its frame, and whether it has stopped reading.
    fn observe(
        &mut self,
        (session, io): (&mut Session, &mut LinkIo),
        (room, pacing): (&RecvRoom, &Pacing),
        health: SocketHealth,
        mailbox: &Mailbox,
        now: Instant,
    ) -> (bool, bool) {
        let SocketHealth { unsent, few_unread, is_window_shut, round_trip, .. } = health;
        let losses = health.send_losses + health.recv_losses;
        let (sent, received) = (io.bytes_written.saturating_sub(unsent), io.bytes_read);
        let mut congestion = mailbox.limits.budget.congestion.lock();
        // A peer's full socket loses packets too.
        if let Some((moved, lost)) = self.earlier.replace((sent + received, losses))
            && !is_window_shut
        {
            congestion.record(
                (sent + received).saturating_sub(moved),
                losses.saturating_sub(lost),
                now,
            );
        }
        let is_congested = congestion.is_congested(now);
        // The peer is not to blame while we leave its bytes unread, unless it has both room and reason to send more.
        let could_send = few_unread.is_some_and(|bytes| bytes < room.missing() as u64 / 2);
        let waits_for_us =
            !session.wants_input() || room.is_waiting() && io.has_input() && !could_send;
        let sending = Observation {
            is_due: room.missing() > 0 && !waits_for_us,
            moved: received + few_unread.unwrap_or(0),
            is_excused: is_congested,
            round_trip,
        };
        let reading = Observation {
            is_due: session.link().is_some_and(|link| !link.output().is_empty()),
            moved: sent,
            is_excused: (is_congested || pacing.is_paced()) && !is_window_shut,
            round_trip,
        };
        if self.peer_sends.has_resumed(sending) {
            congestion.record_resumption(now);
        }
        (self.peer_sends.has_stopped(sending), self.peer_reads.has_stopped(reading))
    }
}
