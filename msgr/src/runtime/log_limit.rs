//! Rate limits for log lines that peers can cause.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::perf::{self, Stat};

const BURST: u32 = 100;
const INTERVAL: Duration = Duration::from_millis(100);

/// Limits a log line that peers can cause at will: 100 at once, and then 10 a second.
///
/// Keep one in a `static` beside the line, and call [`admit`](Self::admit) before logging.
#[derive(Debug, Default)]
pub struct LogLimit(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// The time at which the lines so far would have ended, at one line in each interval.
    paced_until: Option<Instant>,
    suppressed: u64,
}

impl LogLimit {
    /// Creates a limit that has its whole burst left.
    pub const fn new() -> Self {
        Self(Mutex::new(State { paced_until: None, suppressed: 0 }))
    }

    /// Returns `None` if the line must be left out. Otherwise it returns a suffix for the line,
    /// which says how many were left out before it, and is empty if none were.
    pub fn admit(&self) -> Option<String> {
        self.admit_at(Instant::now())
    }

    fn admit_at(&self, now: Instant) -> Option<String> {
        let mut state = self.0.lock();
        let paced_until = state.paced_until.map_or(now, |it| it.max(now)) + INTERVAL;
        if paced_until > now + BURST * INTERVAL {
            state.suppressed += 1;
            perf::add(Stat::SuppressedLogLines, 1);
            return None;
        }
        state.paced_until = Some(paced_until);
        Some(match std::mem::take(&mut state.suppressed) {
            0 => String::new(),
            count => format!(" ({count} more lines like this were left out)"),
        })
    }
}

/// Logs a line at the given level, under a [`LogLimit`] that belongs to this call site.
#[macro_export]
macro_rules! log_limited {
    ($level:ident, $($text:tt)+) => {{
        static LIMIT: $crate::LogLimit = $crate::LogLimit::new();
        if tracing::enabled!(tracing::Level::$level)
            && let Some(left_out) = LIMIT.admit()
        {
            tracing::event!(tracing::Level::$level, "{}{left_out}", format_args!($($text)+));
        }
    }};
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_the_next_line_counts_those_left_out() {
        let (limit, start) = (LogLimit::new(), Instant::now());
        assert_eq!((0..250).filter_map(|_| limit.admit_at(start)).count(), 100);
        let later: Vec<_> = (0..50).filter_map(|_| limit.admit_at(start + 2 * INTERVAL)).collect();
        assert_eq!(later, [" (150 more lines like this were left out)", ""]);
    }
}
