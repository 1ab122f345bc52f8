//! [`Watchdog`], which decides when to stop waiting for replies.

use std::time::{Duration, Instant};

use osd_net::client::Wait;
use parking_lot::Mutex;

use crate::bench::stop::StopFlag;
use crate::output::print_note;

/// How often a watchdog is asked.
pub(in crate::bench) const TICK: Duration = Duration::from_millis(100);

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// A cluster takes about 25 s to give up on a frozen OSD, and then has to peer.
const DEFAULT_CLUSTER_TIMEOUT: Duration = Duration::from_secs(60);

/// A silence in a cluster is explained once it has lasted this long.
const NOTE_AFTER: Duration = Duration::from_secs(2);

/// How long a run waits for a reply.
pub(in crate::bench) struct Patience {
    timeout: Duration,
    /// Unless the user has given a timeout or stopped the run, it waits for as long as the cluster is paused.
    waits_out_pause: bool,
    pub(in crate::bench) stop: StopFlag,
    /// The latest explanation, which all generators would otherwise repeat.
    note: Mutex<String>,
}

impl Patience {
    pub(in crate::bench) fn new(
        timeout: Option<Duration>,
        is_in_cluster: bool,
        stop: &StopFlag,
    ) -> Self {
        let default = if is_in_cluster { DEFAULT_CLUSTER_TIMEOUT } else { DEFAULT_TIMEOUT };
        Self {
            timeout: timeout.unwrap_or(default),
            waits_out_pause: timeout.is_none(),
            stop: stop.clone(),
            note: Mutex::default(),
        }
    }

    pub(in crate::bench) fn watchdog(&self) -> Watchdog<'_> {
        Watchdog {
            patience: self,
            replies: None,
            silent_since: Instant::now(),
            counted_since: Instant::now(),
        }
    }

    fn explain(&self, wait: &Wait) {
        let note = wait.to_string();
        if std::mem::replace(&mut *self.note.lock(), note.clone()) != note {
            print_note(format_args!("bench-osd: waiting, since {note}"));
        }
    }
}

pub(in crate::bench) struct Watchdog<'a> {
    patience: &'a Patience,
    replies: Option<u64>,
    silent_since: Instant,
    /// The timeout runs from here, which is later than the silence began if the cluster was paused.
    counted_since: Instant,
}

impl Watchdog<'_> {
    /// Takes the number of replies so far, or `None` if none is awaited. Fails with the reason to give up.
    pub(in crate::bench) fn check(
        &mut self,
        replies: Option<u64>,
        waits_for: impl FnOnce() -> Option<Wait>,
    ) -> Result<(), String> {
        let (now, Patience { timeout, waits_out_pause, stop, .. }) =
            (Instant::now(), self.patience);
        if std::mem::replace(&mut self.replies, replies) != replies || replies.is_none() {
            (self.silent_since, self.counted_since) = (now, now);
            return Ok(());
        }
        let wait = waits_for();
        match &wait {
            // The run's own objects may be what fills the pool, so it must not wait for room.
            Some(wait @ Wait::Room) => return Err(wait.to_string()),
            Some(Wait::Pause) if *waits_out_pause && !stop.is_set() => self.counted_since = now,
            _ => {}
        }
        if now - self.counted_since > *timeout {
            return Err(match wait {
                Some(wait) => format!("no reply for {timeout:?} (--timeout), since {wait}"),
                None => format!("no reply for {timeout:?}: check the daemon, or raise --timeout"),
            });
        }
        wait.filter(|_| now - self.silent_since > NOTE_AFTER)
            .inspect(|wait| self.patience.explain(wait));
        Ok(())
    }
}
