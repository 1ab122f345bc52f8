//! Drops a socket whose bytes do not get through, if the session can connect again.
//!
//! TCP doubles its pause with each retransmission. So when a cut in the network ends, a socket can
//! stay silent for as long as the cut lasted. A new socket gets through at once.

use std::time::Instant;

use super::link_io::LinkIo;
use crate::Error;
use crate::proto::{Session, Settings};
use crate::transport::SendProgress;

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
}

impl TcpCheck {
    /// Runs the check if it is due, and schedules the next. Returns whether it dropped the link.
    pub(super) fn run(
        &mut self,
        session: &mut Session,
        io: &mut LinkIo,
        settings: &Settings,
        now: Instant,
    ) -> bool {
        let timeout = settings.tcp_reconnect_timeout;
        if self.due.take_if(|due| now >= *due).is_some() {
            match io.transport().map_or(SendProgress::Done, |it| it.tcp_send_progress(timeout)) {
                SendProgress::Done => self.acked_bytes = io.bytes_written,
                SendProgress::InFlight => {}
                SendProgress::Stuck => {
                    io.fault(UNREACHABLE, session, now);
                    return true;
                }
            }
        }
        if self.due.is_none() && io.bytes_written != self.acked_bytes && session.would_reconnect() {
            self.due = Some(now + timeout / 2);
        }
        false
    }
}
