//! The log on standard error. Only the `log` thread writes there, so a reader that stops holds
//! up no worker: lines are dropped instead, and counted.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use osd_net::{AdminSocket, Config, Thread};
use parking_lot::{Condvar, Mutex};
use serde_json::json;
use tracing::Level;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

/// The most bytes that wait for the reader.
const QUEUE_BYTES: usize = 1 << 20;

/// How long an exit waits for the reader to take the last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it writes the lines that still wait.
pub struct Log {
    queue: Arc<Queue>,
    level: reload::Handle<LevelFilter, Registry>,
    usual: Level,
    thread: Option<Thread>,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Vec<u8>>,
    /// Those of `lines`, and of the line that is being written.
    bytes: usize,
    dropped: u64,
    is_closed: bool,
}

impl Log {
    /// Logs up to `usual`, unless `debug_ms` asks for more.
    pub fn start(config: &Config, usual: Level) -> io::Result<Self> {
        let debug_ms = config.get("debug_ms").and_then(|it| it.parse().ok()).unwrap_or(0);
        let (filter, level) = reload::Layer::new(filter(usual, debug_ms));
        let queue = Arc::new(Queue::default());
        let format = tracing_subscriber::fmt::layer().with_target(false).with_thread_names(true);
        tracing_subscriber::registry().with(filter).with(format.with_writer(queue.clone())).init();
        // The default hook writes to standard error itself, which would block a worker whose handler
        // has panicked. Any other panic ends the program, and must be written before that.
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| match std::thread::current().name() {
            Some(name) if name.starts_with("msgr-worker") => tracing::error!("{panic}"),
            _ => default_hook(panic),
        }));
        let drained = queue.clone();
        let thread = Some(osd_net::spawn_thread("log", move || drained.drain())?);
        Ok(Self { queue, level, usual, thread })
    }

    /// Adds `config set debug_ms` and `log stats`.
    pub fn register_commands(&self, admin: &AdminSocket) {
        let (level, usual, queue) = (self.level.clone(), self.usual, self.queue.clone());
        admin.on_log_level(move |debug_ms| _ = level.reload(filter(usual, debug_ms)));
        admin.register("log stats", "count the log lines that found no reader", move |_| {
            let state = queue.state.lock();
            Ok(json!({ "queued_lines": state.lines.len(), "dropped_lines": state.dropped }))
        });
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.is_closed = true;
        self.queue.changed.notify_all();
        self.queue.changed.wait_while_for(&mut state, |it| it.bytes > 0, FLUSH_TIMEOUT);
        if state.bytes > 0 {
            // The thread is stuck in a write, and cannot be joined.
            std::mem::forget(self.thread.take());
        }
    }
}

fn filter(usual: Level, debug_ms: u8) -> LevelFilter {
    match debug_ms {
        0 => usual.into(),
        1..5 => LevelFilter::INFO,
        5.. => LevelFilter::DEBUG,
    }
}

impl Queue {
    fn drain(&self) {
        let mut reported = 0;
        while let Some((line, dropped)) = self.next() {
            // A closed standard error has nobody to complain to.
            let _ = io::stderr().write_all(&line);
            if let Some(dropped) = dropped.filter(|dropped| *dropped > reported) {
                let count = dropped - std::mem::replace(&mut reported, dropped);
                tracing::warn!("{count} log lines were dropped: standard error was not being read");
            }
            self.state.lock().bytes -= line.len();
            self.changed.notify_all();
        }
    }

    /// The next line, and with the last that waits the count of all that were dropped.
    fn next(&self) -> Option<(Vec<u8>, Option<u64>)> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| it.lines.is_empty() && !it.is_closed);
        Some((state.lines.pop_front()?, state.lines.is_empty().then_some(state.dropped)))
    }
}

/// The formatter writes each line in one call.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.bytes + line.len() > QUEUE_BYTES {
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
        let queue = Queue::default();
        (0..1030).for_each(|_| (&queue).write_all(&[b'x'; 1024]).unwrap());
        queue.state.lock().is_closed = true;
        let counts: Vec<_> = std::iter::from_fn(|| queue.next()).map(|(_, count)| count).collect();
        assert_eq!((counts.len(), counts.last()), (1024, Some(&Some(6))));
    }
}
