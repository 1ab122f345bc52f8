//! What a driver needs of a session to keep it within a memory budget.

use std::time::Instant;

use super::Session;
use super::session::State;

/// What a session has read and not yet delivered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Intake {
    /// The memory that it keeps alive.
    pub held: usize,
    /// About how many bytes the unfinished frame still needs.
    pub missing: usize,
    /// How many frames the link has brought.
    pub frames: u64,
}

/// How the budget holds a session back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pressure {
    /// Set while the driver does not read for lack of memory: since when nobody has got any.
    pub paused_since: Option<Instant>,
    /// Whether the send queue takes no more, though it may hold less than `ms_send_queue_bytes`.
    pub queue_is_full: bool,
}

impl Session {
    /// What it has read and not yet delivered.
    pub fn intake(&self) -> Intake {
        let (State::Open(traffic), Some(link)) = (&self.state, &self.link) else {
            return Intake::default();
        };
        let held = link.reader.footprint() + traffic.gate.cost();
        Intake { held, missing: link.reader.missing(), frames: traffic.frames }
    }

    /// Says how the budget holds it back, so that its peer is not blamed for that.
    pub fn set_pressure(&mut self, pressure: Pressure) {
        if let State::Open(traffic) = &mut self.state {
            traffic.set_pressure(pressure);
        }
    }

    /// Copies its intake out of the worker's chunks, where it uses little of them.
    pub fn unshare_intake(&mut self) {
        if let (State::Open(traffic), Some(link)) = (&mut self.state, &mut self.link) {
            link.reader.unshare();
            traffic.gate.unshare();
        }
    }

    /// The same for its output, which lies in chunks if it is sealed.
    pub fn unshare_output(&mut self) {
        if let Some(link) = self.link.as_mut().filter(|link| link.writer.cipher.is_some()) {
            link.writer.out.unshare();
        }
    }

    /// Frees the room that a burst has left in its queues.
    pub fn shrink(&mut self) {
        self.ledger.shrink();
        if let (State::Open(traffic), Some(link)) = (&mut self.state, &mut self.link) {
            traffic.gate.shrink();
            link.writer.out.shrink();
        }
    }
}
