//! Drops a socket whose bytes do not get through, or that keeps losing packets, if the session can connect again.
//!
//! TCP doubles its pause with each retransmission. So when a cut in the network ends, a socket can
//! stay silent for as long as the cut lasted. A new socket gets through at once.

use std::time::Instant;

use super::link_io::LinkIo;
use crate::fairness::FlowWatch;
use crate::proto::Session;
use crate::runtime::messenger_state::MessengerState;
use crate::transport::SendProgress;
use crate::{Counter, Error};

const UNREACHABLE: Error = Error::TimedOut {
    during: "waiting for TCP to get through",
    option: "ms_tcp_reconnect_timeout",
};

#[derive(Default)]
pub(super) struct TcpCheck {
    /// This is set while bytes may be in flight.
    pub due: Option<Instant>,
    /// The bytes that had been written when TCP last had nothing left to send.
    acked_bytes: u64,
    /// Only a lossless session has this, since any other would lose messages by moving.
    flow: Option<Box<FlowWatch>>,
}

impl TcpCheck {
    pub(super) fn handle_new_link(&mut self) {
        self.flow.iter_mut().for_each(|flow| flow.handle_new_socket());
    }

    /// Runs the check if it is due, and schedules the next. Returns whether it dropped the link.
    pub(super) fn run(
        &mut self,
        session: &mut Session,
        io: &mut LinkIo,
        messenger: &MessengerState,
        now: Instant,
    ) -> bool {
        let timeout = messenger.local.settings.tcp_reconnect_timeout;
        if self.due.take_if(|due| now >= *due).is_some() {
            match io.transport().map_or(SendProgress::Done, |it| it.tcp_send_progress(timeout)) {
                SendProgress::Done => self.acked_bytes = io.bytes_written,
                SendProgress::InFlight => {}
                SendProgress::Stuck => {
                    io.fault(UNREACHABLE, session, now);
                    return true;
                }
            }
            if self.keeps_losing(session, io, messenger.local.settings.tcp_reconnect_loss, now) {
                messenger.counters.add(Counter::LossyFlows);
                io.fault(Error::LossyFlow, session, now);
                return true;
            }
        }
        if self.due.is_none() && io.bytes_written != self.acked_bytes && session.would_reconnect() {
            self.due = Some(now + timeout / 2);
        }
        false
    }

    fn keeps_losing(
        &mut self,
        session: &Session,
        io: &mut LinkIo,
        bad_share: f64,
        now: Instant,
    ) -> bool {
        let transport = io.ready_transport().filter(|_| bad_share > 0.0 && !session.is_lossy());
        let counts = transport.and_then(|it| it.flow_counts(session.queue_status().out_seq));
        counts.is_some_and(|it| self.flow.get_or_insert_default().should_move(it, bad_share, now))
    }
}
