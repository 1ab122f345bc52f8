//! The bounded queue between the threads that log and the `log` thread.
//!
//! Only the `log` thread writes to standard error. If nobody reads from there, that thread blocks,
//! the queue fills, and further lines are dropped and counted.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const MAX_QUEUED_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct LineQueue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Vec<u8>>,
    /// The bytes in `lines`, plus those of the line that is being written.
    bytes: usize,
    dropped: u64,
    is_closed: bool,
}

impl LineQueue {
    /// Writes lines to standard error until the queue is closed and empty.
    pub(super) fn write_until_closed(&self) {
        let mut reported = 0;
        while let Some((line, dropped)) = self.pop() {
            // If standard error is closed, there is nowhere to report that.
            let _ = io::stderr().write_all(&line);
            if let Some(dropped) = dropped.filter(|dropped| *dropped > reported) {
                let count = dropped - std::mem::replace(&mut reported, dropped);
                tracing::warn!("{count} log lines were dropped: standard error was not being read");
            }
            self.state.lock().bytes -= line.len();
            self.changed.notify_all();
        }
    }

    /// Closes the queue, and returns whether all its lines were written within `timeout`.
    pub(super) fn close(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        state.is_closed = true;
        self.changed.notify_all();
        self.changed.wait_while_for(&mut state, |it| it.bytes > 0, timeout);
        state.bytes == 0
    }

    /// Returns how many lines are queued now, and how many have ever been dropped.
    pub(super) fn queued_and_dropped(&self) -> (usize, u64) {
        let state = self.state.lock();
        (state.lines.len(), state.dropped)
    }

    /// Waits for the next line. The line that empties the queue comes with the total of dropped
    /// lines, because there is then room to report them.
    fn pop(&self) -> Option<(Vec<u8>, Option<u64>)> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| it.lines.is_empty() && !it.is_closed);
        Some((state.lines.pop_front()?, state.lines.is_empty().then_some(state.dropped)))
    }
}

/// Each call queues or drops one whole line, because the formatter writes a line in one call.
impl Write for &LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.bytes + line.len() > MAX_QUEUED_BYTES {
            state.dropped += 1;
        } else {
            state.bytes += line.len();
            state.lines.push_back(line.to_vec());
            self.changed.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_find_the_queue_full_are_dropped_and_counted() {
        let queue = LineQueue::default();
        (0..1030).for_each(|_| (&queue).write_all(&[b'x'; 1024]).unwrap());
        queue.state.lock().is_closed = true;
        let counts: Vec<_> = std::iter::from_fn(|| queue.pop()).map(|(_, count)| count).collect();
        assert_eq!((counts.len(), counts.last()), (1024, Some(&Some(6))));
    }
}
