//! The programs' log, which goes to standard error.
//!
//! An event passes through three steps. `filter` decides whether it is logged. The formatter of
//! `tracing-subscriber` makes a line of it, with the fields of the enclosing spans from
//! `span_fields`. `queue` hands that line to the `log` thread, so that no worker waits for a write.

mod filter;
mod queue;
mod span_fields;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use osd_net::{AdminSocket, Config, Thread};
use serde_json::json;
use tracing::{Level, Subscriber};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use self::filter::Filter;
use self::queue::LineQueue;
use self::span_fields::SpanFieldsLayer;

/// How long a program that exits waits for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

type FilterHandle = reload::Handle<Filter, Registry>;

/// The process's logger. Dropping it writes the lines that are still queued.
pub(crate) struct Log {
    queue: Arc<LineQueue>,
    filter: FilterHandle,
    thread: Option<Thread>,
}

impl Log {
    /// Installs the global subscriber and starts the `log` thread. Call it once in a process.
    ///
    /// `default_level` applies while the option `debug_ms` is 0.
    ///
    /// # Errors
    ///
    /// Fails if the thread cannot be started.
    pub(crate) fn start(config: &Config, default_level: Level) -> io::Result<Self> {
        let debug_ms = config.get("debug_ms").and_then(|it| it.parse().ok()).unwrap_or(0);
        let queue = Arc::new(LineQueue::new());
        let (subscriber, filter) = subscriber(Filter::new(default_level, debug_ms), queue.clone());
        subscriber.init();
        // The default hook writes to standard error itself, which could block a worker whose
        // handler has panicked. Any other panic ends the program, so it cannot wait in the queue.
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| match std::thread::current().name() {
            Some(name) if name.starts_with("msgr-worker") => tracing::error!("{panic}"),
            _ => default_hook(panic),
        }));
        let thread_queue = queue.clone();
        let thread = osd_net::spawn_thread("log", move || thread_queue.write_until_closed())?;
        Ok(Self { queue, filter, thread: Some(thread) })
    }

    /// Makes the log follow `config set debug_ms`, and adds the admin commands `log filter` and `log stats`.
    pub(crate) fn register_commands(&self, admin: &AdminSocket) {
        let handle = self.filter.clone();
        admin.on_log_level(move |debug_ms| _ = handle.modify(|filter| filter.debug_ms = debug_ms));

        let handle = self.filter.clone();
        let help = "log one connection, as in [connection{id=7}]=debug, or stop that with off";
        admin.register("log filter [filter]", help, move |arguments| {
            if let Some(text) = arguments.get("filter") {
                let span = if text == "off" { None } else { Some(arguments.parse("filter")?) };
                handle.modify(|filter| filter.span = span).map_err(|error| error.to_string())?;
            }
            let current = handle.with_current(|it| it.span.as_ref().map(ToString::to_string));
            Ok(json!({ "filter": current.ok().flatten().as_deref().unwrap_or("off") }))
        });

        let queue = self.queue.clone();
        admin.register("log stats", "count the queued and the dropped log lines", move |_| {
            let (queued, dropped) = queue.queued_and_dropped();
            Ok(json!({ "queued_lines": queued, "dropped_lines": dropped }))
        });
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if !self.queue.close(FLUSH_TIMEOUT) {
            // The thread is blocked in a write, so joining it would hang.
            std::mem::forget(self.thread.take());
        }
    }
}

/// Builds a subscriber that writes to `writer`, and the handle that changes its filter.
fn subscriber(
    filter: Filter,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> (impl Subscriber + Send + Sync, FilterHandle) {
    let (filter, handle) = reload::Layer::new(filter);
    let format = tracing_subscriber::fmt::layer().with_target(false).with_thread_names(true);
    // `SpanFieldsLayer` replaces text that the formatter has stored, so it must come after it.
    let layers = Registry::default().with(filter).with(format.with_writer(writer));
    (layers.with(SpanFieldsLayer), handle)
}
