//! Measures how fast one QP reads, so that each READ can go where it will finish first.

use std::time::{Duration, Instant};

/// Each READ leaves this share of the weight to the earlier ones.
const DECAY: f64 = 0.75;

/// A measurement is forgotten after this long without a READ, so that a rail which was slow is tried again.
const MAX_AGE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub(super) struct ReadLoad {
    pub(super) queued_bytes: usize,
    /// The time at which the QP began on its oldest READ, or finished its last.
    since: Option<Instant>,
    /// These are decaying sums, because completions that are polled together seem to take no time.
    bytes: f64,
    seconds: f64,
}

impl ReadLoad {
    pub(super) fn on_posted(&mut self, len: usize, now: Instant) {
        if self.queued_bytes == 0 {
            let kept =
                if self.seconds_per_byte(now).is_some() { self.clone() } else { Self::default() };
            *self = Self { since: Some(now), ..kept };
        }
        self.queued_bytes += len;
    }

    pub(super) fn on_completed(&mut self, len: usize, now: Instant) {
        let took = self.since.replace(now).map_or(0.0, |since| (now - since).as_secs_f64());
        (self.bytes, self.seconds) = (DECAY * self.bytes + len as f64, DECAY * self.seconds + took);
        // A rail that has failed in the same poll has forgotten its queue.
        self.queued_bytes = self.queued_bytes.saturating_sub(len);
    }

    /// Returns `None` if the speed is not known.
    pub(super) fn seconds_per_byte(&self, now: Instant) -> Option<f64> {
        let is_current = self.queued_bytes > 0 || now - self.since? < MAX_AGE;
        (is_current && self.seconds > 0.0).then(|| self.seconds / self.bytes)
    }

    /// Returns the time that a further READ would take, at the speed `assumed` if this QP's is not known.
    pub(super) fn time_for(&self, len: usize, assumed: f64, now: Instant) -> f64 {
        (self.queued_bytes + len) as f64 * self.seconds_per_byte(now).unwrap_or(assumed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_rail_is_chosen_behind_a_longer_queue_and_is_measured_again_later() {
        let (start, mut loads) = (Instant::now(), [ReadLoad::default(), ReadLoad::default()]);
        let now = start + Duration::from_millis(35);
        for (load, millis) in loads.iter_mut().zip([10, 35]) {
            load.on_posted(1000, start);
            load.on_completed(1000, start + Duration::from_millis(millis));
        }
        let choices = [(); 5].map(|()| {
            let [fast, slow] = loads.each_ref().map(|load| load.time_for(1000, 1.0, now));
            loads[usize::from(slow < fast)].on_posted(1000, now);
            usize::from(slow < fast)
        });
        assert_eq!(choices, [0, 0, 0, 1, 0]);
        loads[1].on_completed(1000, now);
        assert_eq!(loads[1].seconds_per_byte(now + MAX_AGE), None);
    }
}
