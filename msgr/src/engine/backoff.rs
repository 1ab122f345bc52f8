use std::time::Duration;

use super::Settings;

/// The pause before each attempt to dial: none at first, then doubling.
pub(super) struct Backoff {
    next: Duration,
    rng: fastrand::Rng,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self { next: Duration::ZERO, rng: fastrand::Rng::with_seed(seed) }
    }

    pub fn reset(&mut self) {
        self.next = Duration::ZERO;
    }

    /// Leaves out the attempt that comes at once.
    pub fn hold_off(&mut self, settings: &Settings) {
        self.next = self.next.max(settings.initial_backoff);
    }

    pub fn pause(&mut self, settings: &Settings) -> Duration {
        let pause = self.next.min(settings.max_backoff);
        self.next = (pause * 2).max(settings.initial_backoff);
        self.jitter(pause)
    }

    /// Between half of `pause` and all of it, so that a crowd of peers spreads out.
    pub fn jitter(&mut self, pause: Duration) -> Duration {
        pause.mul_f64(0.5 + self.rng.f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_differ_between_sessions() {
        let settings = Settings::default();
        let pauses = |seed| {
            let mut backoff = Backoff::new(seed);
            (0..10).map(|_| backoff.pause(&settings).as_secs_f64()).collect::<Vec<_>>()
        };
        let ceilings = [0.0, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 15.0, 15.0];
        for (pause, ceiling) in pauses(1).into_iter().zip(ceilings) {
            assert!((ceiling / 2.0..=ceiling).contains(&pause), "{pause} against {ceiling}");
        }
        assert_ne!(pauses(1), pauses(2));
    }
}
