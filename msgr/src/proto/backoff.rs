//! The delay before each attempt to connect.

use std::time::Duration;

use super::Settings;

/// The first attempt after a fault comes at once. The delay then doubles, from `ms_initial_backoff`
/// up to `ms_max_backoff`.
pub(super) struct Backoff {
    next: Duration,
    rng: fastrand::Rng,
}

impl Backoff {
    pub(super) fn new(seed: u64) -> Self {
        Self { next: Duration::ZERO, rng: fastrand::Rng::with_seed(seed) }
    }

    pub(super) fn reset(&mut self) {
        self.next = Duration::ZERO;
    }

    /// Makes the next delay at least `ms_initial_backoff`.
    pub(super) fn skip_immediate_retry(&mut self, settings: &Settings) {
        self.next = self.next.max(settings.initial_backoff);
    }

    pub(super) fn next_delay(&mut self, settings: &Settings) -> Duration {
        let delay = self.next.min(settings.max_backoff);
        self.next = (delay * 2).max(settings.initial_backoff);
        self.jitter(delay)
    }

    /// Returns between half of `delay` and all of it, so that many peers do not connect together.
    pub(super) fn jitter(&mut self, delay: Duration) -> Duration {
        delay.mul_f64(0.5 + self.rng.f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_and_differ_between_sessions() {
        let settings = Settings::default();
        let delays = |seed| {
            let mut backoff = Backoff::new(seed);
            (0..10).map(|_| backoff.next_delay(&settings).as_secs_f64()).collect::<Vec<_>>()
        };
        let ceilings = [0.0, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 15.0, 15.0];
        for (delay, ceiling) in delays(1).into_iter().zip(ceilings) {
            assert!((ceiling / 2.0..=ceiling).contains(&delay), "{delay} against {ceiling}");
        }
        assert_ne!(delays(1), delays(2));
    }
}
