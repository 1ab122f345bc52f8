//! Decides when a session gives up a flow that keeps losing packets.
//!
//! A bond or a set of equal-cost routes puts each flow on one member, by a hash of its ports. So if one member is
//! bad, a new source port may get round it. If all paths are as bad, moving gains nothing and costs a replay, and so
//! each further move has to wait longer.

use std::time::{Duration, Instant};

/// A flow is judged by at least this much time.
const WINDOW: Duration = Duration::from_secs(5);

/// After this many moves in a row the window doubles with each, up to [`MAX_WINDOW`]. With one bad member of two,
/// these find the other 15 times of 16.
const QUICK_MOVES: u32 = 4;
const MAX_WINDOW: Duration = Duration::from_secs(600);

/// A flow keeps losing packets if this many looks have found new losses. One burst is no reason to move.
const MIN_LOSSY_LOOKS: u32 = 3;

/// A window ends only once this many messages have been sent, since a move repeats the one that is on its way.
const MIN_MESSAGES: u64 = 16;

/// A socket's totals at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct FlowCounts {
    /// The packets that it has sent.
    pub sent: u64,
    /// Those that it has had to send again, without those that were only late.
    pub lost: u64,
    /// The messages that the session has sent.
    pub messages: u64,
    /// Whether the socket fills a queue on its path, and so causes its own losses.
    pub is_congesting: bool,
}

/// The losses of one session's flows.
#[derive(Default)]
pub struct FlowWatch {
    window: Option<Window>,
    /// The moves since a flow was last found good.
    moves: u32,
}

struct Window {
    began: (Instant, FlowCounts),
    latest_lost: u64,
    lossy_looks: u32,
}

impl FlowWatch {
    /// Forgets the counts, which are those of an earlier socket.
    pub fn handle_new_socket(&mut self) {
        self.window = None;
    }

    /// Takes a look at the socket. Returns whether to move, because it keeps losing at least this share of its packets.
    pub fn should_move(&mut self, counts: FlowCounts, bad_share: f64, now: Instant) -> bool {
        let fresh = Window { began: (now, counts), latest_lost: counts.lost, lossy_looks: 0 };
        // The kernel's counters have 32 bits, and a window in which one has wrapped says nothing.
        let is_usable = |window: &&mut Window| {
            !counts.is_congesting
                && counts.sent >= window.began.1.sent
                && counts.lost >= window.latest_lost
        };
        let Some(window) = self.window.as_mut().filter(is_usable) else {
            self.window = Some(fresh);
            return false;
        };
        window.lossy_looks += u32::from(counts.lost > window.latest_lost);
        window.latest_lost = counts.lost;

        let (began, before) = window.began;
        let doublings = (self.moves + 1).saturating_sub(QUICK_MOVES).min(16);
        if now < began + MAX_WINDOW.min(WINDOW * (1 << doublings))
            || counts.messages < before.messages + MIN_MESSAGES
        {
            return false;
        }
        let (sent, lost) = (counts.sent - before.sent, counts.lost - before.lost);
        let allowed = sent as f64 * bad_share;
        let is_bad = lost as f64 >= allowed;
        // A light load needs longer to show either.
        if if is_bad { window.lossy_looks < MIN_LOSSY_LOOKS } else { allowed < 1.0 } {
            return false;
        }
        (self.window, self.moves) = (Some(fresh), if is_bad { self.moves + 1 } else { 0 });
        is_bad
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the seconds at which a session moves within an hour. `losses` gives those of each second.
    fn moves(
        packets_per_second: u64,
        is_congesting: bool,
        losses: impl Fn(u64) -> u64,
    ) -> Vec<u64> {
        let (start, mut watch) = (Instant::now(), FlowWatch::default());
        let mut counts = FlowCounts { is_congesting, ..FlowCounts::default() };
        let mut look = |second: &u64| {
            counts.sent = (counts.sent + packets_per_second) % (1 << 32);
            counts.messages += packets_per_second;
            counts.lost += losses(*second);
            watch.should_move(counts, 0.005, start + Duration::from_secs(*second))
        };
        (0..3600).filter(&mut look).collect()
    }

    #[test]
    fn steady_loss_moves_a_flow_soon_and_then_ever_more_seldom() {
        let seconds = moves(1000, false, |_| 20);
        assert_eq!(seconds[..7], [5, 10, 15, 20, 30, 50, 90]);
        assert!(seconds.len() < 16, "{seconds:?}");
        assert_eq!(moves(10, false, |second| u64::from(second % 5 == 4))[0], 14);
    }

    #[test]
    fn a_burst_a_small_share_and_congestion_move_nothing() {
        assert_eq!(moves(1000, false, |second| if second % 600 < 2 { 900 } else { 0 }), []);
        assert_eq!(moves(1000, false, |_| 1), []);
        assert_eq!(moves(1000, true, |_| 20), []);
    }

    #[test]
    fn a_counter_that_wraps_moves_nothing() {
        assert_eq!(moves(8_000_000, false, |_| 1), [0; 0]);
    }
}
