//! TCP doubles its pause with each retransmission, so after a cut it can stay silent for as long
//! again. A session that can dial does not wait for that.

use std::time::Instant;

use super::SessionTask;
use crate::Error;
use crate::driver::tcp_info::Sending;

const UNREACHABLE: Error = Error::TimedOut {
    during: "waiting for TCP to get through",
    option: "ms_tcp_reconnect_timeout",
};

#[derive(Default)]
pub(super) struct Redial {
    pub due: Option<Instant>,
    /// The bytes that had been written when TCP last had nothing left to send.
    settled: u64,
}

impl SessionTask {
    /// Call it at the end of each turn. Says whether it dropped the link.
    pub(super) fn redial_if_stuck(&mut self, now: Instant) -> bool {
        let (written, timeout) =
            (self.voice.written.get(), self.voice.hub.local.settings.redial_timeout);
        let mut is_stuck = false;
        if self.redial.due.take_if(|due| now >= *due).is_some() {
            match self.stream.sending(timeout) {
                Sending::Done => self.redial.settled = written,
                Sending::UnderWay => {}
                Sending::Stuck => is_stuck = true,
            }
        }
        if is_stuck {
            self.stream.fail(UNREACHABLE, &mut self.session, now);
        } else if self.redial.due.is_none()
            && written != self.redial.settled
            && self.session.can_redial()
        {
            self.redial.due = Some(now + timeout / 2);
        }
        is_stuck
    }
}
