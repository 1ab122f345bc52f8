//! Measures how soon a connection gives memory back.

use std::time::{Duration, Instant};

/// A connection is prompt if it gives back what it holds within this time. That is long enough for a disk's
/// queue, and short enough that nobody minds waiting for it.
const PROMPT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Speed {
    /// The connection has not held enough to tell.
    #[default]
    Unknown,
    /// It has passed a trial, but with too few bytes to be trusted with more.
    Prompt,
    Fast,
    Slow,
}

/// The end of a lap, which is the time that a connection takes over the bytes that it held at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lap {
    Prompt,
    Late,
}

#[derive(Default)]
pub(super) struct Pace {
    pub(super) speed: Speed,
    /// The bytes that the connection has finished with, in all.
    finished: usize,
    lap: Option<LapStart>,
}

struct LapStart {
    at: Instant,
    held: usize,
    finished: usize,
}

impl Pace {
    /// Begins a new lap, and forgets the current one.
    pub(super) fn restart(&mut self, held: usize, now: Instant) {
        self.lap = (held > 0).then_some(LapStart { at: now, held, finished: self.finished });
    }

    /// Records what the connection holds, and has finished with. Socket buffers take the first bytes at once
    /// whatever the link's speed, so only a lap of more than `proof` bytes shows that it is fast.
    pub(super) fn update(
        &mut self,
        (held, finished): (usize, usize),
        proof: usize,
        now: Instant,
    ) -> Option<Lap> {
        self.finished = finished;
        let Some(start) = &self.lap else {
            self.restart(held, now);
            return None;
        };
        let returned = finished.wrapping_sub(start.finished);
        let is_late = now.saturating_duration_since(start.at) > PROMPT;
        // A late lap goes on to its end, or its last bytes would make a prompt one.
        let has_ended = held == 0 || returned >= start.held;
        if has_ended {
            self.restart(held, now);
        }
        if is_late {
            self.speed = Speed::Slow;
            return Some(Lap::Late);
        }
        if has_ended && returned > proof {
            self.speed = Speed::Fast;
        }
        has_ended.then_some(Lap::Prompt)
    }
}
