//! A look into a connection that needs nothing of its worker.

use std::sync::atomic::{AtomicU64, Ordering};

use super::mailbox::Phase;
use crate::Connection;
use crate::engine::{Ends, Progress};

/// A session's [`Progress`], as its task last left it.
#[derive(Default)]
pub(crate) struct Gauges([AtomicU64; 5]);

impl Gauges {
    pub fn set(&self, Progress { sent, received, queued, unacked, is_throttled }: Progress) {
        let values = [sent, received, queued, unacked, is_throttled.into()];
        self.0.iter().zip(values).for_each(|(gauge, value)| gauge.store(value, Ordering::Relaxed));
    }

    fn get(&self) -> Progress {
        let [sent, received, queued, unacked, throttled] =
            self.0.each_ref().map(|it| it.load(Ordering::Relaxed));
        Progress { sent, received, queued, unacked, is_throttled: throttled != 0 }
    }
}

/// What [`Connection`] does not tell of itself.
#[derive(Debug)]
pub struct Inspection {
    /// `connecting`, `reconnecting`, `open`, `throttled`, `closing` or `closed`.
    pub state: &'static str,
    /// Its socket's addresses, while it has a link.
    pub ends: Option<Ends>,
    /// Why its latest link, or attempt at one, failed.
    pub latest_fault: Option<String>,
    /// Its messages.
    pub progress: Progress,
    /// The bytes that count against the budgets of `send` and of `reply`.
    pub backlog: [usize; 2],
}

impl Inspection {
    /// It takes the connection's two locks, each for a few loads.
    pub fn of(connection: &Connection) -> Self {
        let mailbox = &connection.0;
        let (progress, backlog, is_closing) =
            (mailbox.gauges.get(), mailbox.backlog(), mailbox.is_closed());
        let (state, ends, fault) = mailbox.status(|status| {
            let state = match status.phase {
                Phase::Ended(_) => "closed",
                _ if is_closing => "closing",
                Phase::Ready if progress.is_throttled => "throttled",
                Phase::Ready => "open",
                Phase::Linking if status.peer.is_some() && status.ends.is_none() => "reconnecting",
                Phase::Linking => "connecting",
            };
            (state, status.ends, status.failures.1.clone())
        });
        Self { state, ends, latest_fault: fault.map(|it| it.to_string()), progress, backlog }
    }
}
