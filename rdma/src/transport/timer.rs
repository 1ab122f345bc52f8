//! A timer that is cheap to poll in every turn of a task.

use std::pin::{Pin, pin};
use std::task::{Context, Waker};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

#[derive(Default)]
pub(super) struct Timer {
    /// This is kept after it has expired, for its allocation.
    sleep: Option<Pin<Box<Sleep>>>,
    /// The waker that the timer will wake, for as long as it is running.
    waker: Option<Waker>,
}

impl Timer {
    /// Has the task woken after `delay`, instead of at any earlier time that was set.
    pub(super) fn start(&mut self, cx: &mut Context<'_>, delay: Duration) {
        let deadline = Instant::now() + delay;
        match &mut self.sleep {
            Some(sleep) => sleep.as_mut().reset(deadline),
            None => self.sleep = Some(Box::pin(tokio::time::sleep_until(deadline))),
        }
        if self.register(cx) {
            cx.waker().wake_by_ref();
        }
    }

    pub(super) fn stop(&mut self) {
        self.waker = None;
    }

    pub(super) fn is_running(&self) -> bool {
        self.waker.is_some()
    }

    /// Returns `true` once when the delay has passed.
    pub(super) fn has_expired(&mut self, cx: &mut Context<'_>) -> bool {
        let (Some(sleep), Some(waker)) = (&self.sleep, &self.waker) else { return false };
        let has_expired = sleep.is_elapsed() || !waker.will_wake(cx.waker()) && self.register(cx);
        if has_expired {
            self.stop();
        }
        has_expired
    }

    /// Returns whether the delay has passed already.
    fn register(&mut self, cx: &mut Context<'_>) -> bool {
        self.waker = Some(cx.waker().clone());
        // A task that has used up its budget would otherwise not be registered.
        let poll = |sleep: &mut Pin<Box<Sleep>>| pin!(tokio::task::unconstrained(sleep)).poll(cx);
        self.sleep.as_mut().map(poll).is_some_and(|poll| poll.is_ready())
    }
}
