//! The bounded queue between the threads that log and the `log` thread.
//!
//! Only the `log` thread writes to standard error. If nobody reads from there, that thread blocks,
//! the queue fills, and further lines are dropped and counted. `tracing-appender` does the same, but cannot
//! say how many lines are queued, which `log stats` shows.

use std::io::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};

/// This many lines of the usual length take about 1 MiB.
const MAX_QUEUED_LINES: usize = 4096;

enum Item {
    Line(Vec<u8>),
    /// The `log` thread answers this, and ends.
    Close(Sender<()>),
}

pub(super) struct LineQueue {
    sender: Sender<Item>,
    receiver: Receiver<Item>,
    dropped: AtomicU64,
}

impl LineQueue {
    pub(super) fn new() -> Self {
        let (sender, receiver) = bounded(MAX_QUEUED_LINES);
        Self { sender, receiver, dropped: 0.into() }
    }

    /// Writes lines to standard error until the queue is closed.
    pub(super) fn write_until_closed(&self) {
        let mut reported = 0;
        for item in &self.receiver {
            match item {
                // If standard error is closed, there is nowhere to report that.
                Item::Line(line) => _ = io::stderr().write_all(&line),
                Item::Close(done) => return done.send(()).unwrap_or_default(),
            }
            if let (0, dropped) = self.queued_and_dropped()
                && let count @ 1.. = dropped - std::mem::replace(&mut reported, dropped)
            {
                tracing::warn!("{count} log lines were dropped: standard error was not being read");
            }
        }
    }

    /// Closes the queue, and returns whether all its lines were written. It waits for `timeout` at most twice.
    pub(super) fn close(&self, timeout: Duration) -> bool {
        let (done, is_done) = bounded(1);
        self.sender.send_timeout(Item::Close(done), timeout).is_ok()
            && is_done.recv_timeout(timeout).is_ok()
    }

    /// Returns how many lines are queued now, and how many have ever been dropped.
    pub(super) fn queued_and_dropped(&self) -> (usize, u64) {
        (self.sender.len(), self.dropped.load(Relaxed))
    }
}

/// Each call queues or drops one whole line, because the formatter writes a line in one call.
impl Write for &LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.sender.try_send(Item::Line(line.into())).is_err() {
            self.dropped.fetch_add(1, Relaxed);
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
        let queue = LineQueue::new();
        (0..MAX_QUEUED_LINES + 6).for_each(|_| (&queue).write_all(b"line\n").unwrap());
        assert_eq!(queue.queued_and_dropped(), (MAX_QUEUED_LINES, 6));
    }
}
