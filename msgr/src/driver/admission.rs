//! Decides when a session may read its next message.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::BoxFuture;
use super::hub::Hub;
use super::mailbox::Mailbox;
use crate::Counter;
use crate::engine::{Permit, Settings};
use crate::throttle::Throttle;

pub(super) struct Admission {
    throttle: Arc<Throttle>,
    announced: usize,
    waiting: Option<BoxFuture<Permit>>,
}

impl Admission {
    pub fn new(throttle: Arc<Throttle>) -> Self {
        Self { throttle, announced: 0, waiting: None }
    }

    pub fn announce(&mut self, size: usize) {
        self.announced = size;
        self.withdraw();
    }

    /// Leaves the throttle's line, for a message that will not come.
    pub fn withdraw(&mut self) {
        self.waiting = None;
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, hub: &Hub, mailbox: &Mailbox) -> Poll<Permit> {
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            // The task itself lifts a halt, so it needs no waker for that.
            None if mailbox.is_halted() => return Poll::Pending,
            None => {
                let (throttle, size) = (&self.throttle, self.announced);
                self.waiting.insert(match injected_delay(&hub.local.settings, mailbox) {
                    Some(delay) => Box::pin(admit_after(delay, throttle.clone(), size)),
                    None => match throttle.try_admit(size) {
                        Some(permit) => return Poll::Ready(permit),
                        None => {
                            hub.counters.add(Counter::ThrottleWaits);
                            Box::pin(throttle.clone().admit(size))
                        }
                    },
                })
            }
        };
        let admitted = waiting.as_mut().poll(cx);
        if admitted.is_ready() {
            self.waiting = None;
        }
        admitted
    }
}

async fn admit_after(delay: Duration, throttle: Arc<Throttle>, size: usize) -> Permit {
    tokio::time::sleep(delay).await;
    throttle.admit(size).await
}

fn injected_delay(settings: &Settings, mailbox: &Mailbox) -> Option<Duration> {
    let hit = settings.inject_delay_types.contains(&mailbox.peer_type)
        && fastrand::f64() < settings.inject_delay_probability;
    hit.then(|| settings.inject_delay_max.mul_f64(fastrand::f64()))
}
