//! Shares a rate among classes of traffic, by their weights.
//!
//! The rate is a token bucket that may go into debt, so a message of any size passes whole. While several classes
//! wait for it, the one that has had the least for its weight goes first. What one class leaves, the others get.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Unused time is kept for this long, and a waiter keeps its place for this long past its time. It covers the
/// lateness of a timer on a busy worker.
const SLACK: Duration = Duration::from_millis(20);

/// A class may get this much of the link's time ahead of a waiting one. Timers fire only once a millisecond, so
/// classes that took turns for each message would leave most of the rate unused.
const LEAD: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_millis(1);

pub(crate) struct Shaper {
    pub(crate) bytes_per_second: u64,
    /// The time at which the bytes that have passed are paid for.
    paid_at: Instant,
    /// The virtual time of the busy class that has had the least.
    clock: Duration,
    /// The virtual time of each class that waits, and the time at which it will try again.
    waiters: HashMap<u64, (Duration, Instant)>,
    next_id: u64,
}

pub(crate) struct Class {
    id: u64,
    pub(crate) weight: u32,
    /// The link's time that the class has had, divided by its weight.
    used: Duration,
}

impl Shaper {
    pub(crate) fn new(bytes_per_second: u64, now: Instant) -> Self {
        let (clock, waiters, next_id) = Default::default();
        Self { bytes_per_second, paid_at: now, clock, waiters, next_id }
    }

    pub(crate) fn add_class(&mut self, weight: u32) -> Class {
        self.next_id += 1;
        Class { id: self.next_id, weight, used: Duration::ZERO }
    }

    /// Lets `bytes` pass, or returns when to try again.
    pub(crate) fn try_pass(
        &mut self,
        class: &mut Class,
        bytes: usize,
        now: Instant,
    ) -> Result<(), Instant> {
        debug_assert!(class.weight > 0 && self.bytes_per_second > 0);
        let lead = LEAD / class.weight;
        // A class saves nothing up while it is idle.
        if self.waiters.remove(&class.id).is_none() {
            class.used = class.used.max(self.clock.saturating_sub(lead));
        }
        self.waiters.retain(|_, (_, retry_at)| now < *retry_at + SLACK);
        let is_ahead = self.waiters.values().any(|(used, _)| class.used > *used + lead);
        if is_ahead || now < self.paid_at {
            // The rate may be raised meanwhile.
            let retry_at = self.paid_at.clamp(now + RETRY, now + 5 * SLACK);
            self.waiters.insert(class.id, (class.used, retry_at));
            return Err(retry_at);
        }
        let least_used =
            self.waiters.values().fold(class.used, |least, (used, _)| least.min(*used));
        self.clock = self.clock.max(least_used);
        self.charge(class, bytes, now);
        Ok(())
    }

    /// Counts bytes that could not wait. The class's later ones wait the longer for them.
    pub(crate) fn charge(&mut self, class: &mut Class, bytes: usize, now: Instant) {
        let time = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        self.paid_at = self.paid_at.max(now.checked_sub(SLACK).unwrap_or(now)) + time;
        class.used += time / class.weight;
    }

    /// Changes the rate, also for the bytes that are not paid for yet.
    pub(crate) fn set_rate(&mut self, bytes_per_second: u64, now: Instant) {
        let debt = self.paid_at.saturating_duration_since(now);
        self.paid_at = now + debt.mul_f64(self.bytes_per_second as f64 / bytes_per_second as f64);
        self.bytes_per_second = bytes_per_second;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: u64 = 100_000_000;
    const SECONDS: u64 = 20;

    /// Each class has a weight, a message size and a demand in bytes per second. Returns each one's share of the
    /// rate, in percent.
    fn shares<const N: usize>(classes: [(u32, usize, u64); N]) -> [u64; N] {
        let start = Instant::now();
        let mut shaper = Shaper::new(RATE, start);
        let mut states = classes.map(|(weight, ..)| (shaper.add_class(weight), 0, start));
        for millisecond in 0..SECONDS * 1000 {
            let now = start + Duration::from_millis(millisecond);
            for ((class, sent, retry_at), (_, size, demand)) in states.iter_mut().zip(classes) {
                while now >= *retry_at && *sent < demand * millisecond / 1000 {
                    match shaper.try_pass(class, size, now) {
                        Ok(()) => *sent += size as u64,
                        Err(at) => *retry_at = at,
                    }
                }
            }
        }
        states.map(|(_, sent, _)| (100.0 * sent as f64 / (RATE * SECONDS) as f64).round() as u64)
    }

    #[test]
    fn busy_classes_share_the_rate_by_weight_whatever_their_messages() {
        let busy = 10 * RATE;
        assert_eq!(shares([(1, 4096, busy)]), [100]);
        assert_eq!(shares([(3, 4096, busy), (1, 4 << 20, busy)]), [75, 25]);
        assert_eq!(shares([(1, 4096, busy), (8, 1 << 20, busy), (1, 100, busy)]), [10, 80, 10]);
    }

    #[test]
    fn what_one_class_leaves_the_others_get() {
        assert_eq!(shares([(9, 4096, RATE / 10), (1, 1 << 20, 10 * RATE)]), [10, 90]);
    }
}
