//! [`StopFlag`], with which a signal or another host ends a run in good order.

use std::io;
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// Ctrl-C gives up on the cleanup only this long after the first signal. `timeout` and shells send one signal twice.
const REPEAT_GUARD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Urgency {
    None,
    /// The load must end, and the objects be removed.
    Stop,
    /// The user does not want to wait for that either.
    GiveUp,
}

#[derive(Clone)]
pub(super) struct StopFlag(watch::Sender<Urgency>);

impl StopFlag {
    /// Catches the signals that would otherwise end the process with its objects in place.
    pub(super) fn new() -> io::Result<Self> {
        let flag = Self(watch::Sender::new(Urgency::None));
        let hangup = (!ignores_hangup()).then(SignalKind::hangup);
        for kind in [SignalKind::terminate(), SignalKind::quit()].into_iter().chain(hangup) {
            let (mut signals, flag) = (signal(kind)?, flag.clone());
            tokio::spawn(async move { signals.recv().await.inspect(|()| flag.set()) });
        }
        let (mut interrupts, raised) = (signal(SignalKind::interrupt())?, flag.clone());
        tokio::spawn(async move {
            tokio::select! {
                _ = interrupts.recv() => raised.set(),
                () = raised.wait() => {}
            }
            let stopped_at = Instant::now();
            while interrupts.recv().await.is_some() && stopped_at.elapsed() < REPEAT_GUARD {}
            raised.0.send_replace(Urgency::GiveUp);
        });
        Ok(flag)
    }

    pub(super) fn set(&self) {
        self.0.send_modify(|urgency| {
            if *urgency == Urgency::None {
                *urgency = Urgency::Stop;
            }
        });
    }

    pub(super) fn is_set(&self) -> bool {
        *self.0.borrow() >= Urgency::Stop
    }

    pub(super) async fn wait(&self) {
        let _ = self.0.subscribe().wait_for(|urgency| *urgency >= Urgency::Stop).await;
    }

    /// Waits for a Ctrl-C that comes after the run has been stopped.
    pub(super) async fn wait_for_giving_up(&self) {
        let _ = self.0.subscribe().wait_for(|urgency| *urgency == Urgency::GiveUp).await;
    }
}

/// Returns whether the process was started to outlive its terminal, as by `nohup`.
fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    // The lowest bit of the mask is that of SIGHUP.
    ignored
        .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 != 0)
}
