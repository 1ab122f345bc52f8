//! Decides how long a thread that has run out of work spins before it sleeps. It reads no clock, so
//! its tests can model any processor.
//!
//! A spin costs CPU time for the whole wait. If work comes in time, the spin saves what a sleep
//! would have added to that wait. This differs tenfold between processors, so it is measured: the
//! policy keeps the average length of the waits in which the thread slept.
//!
//! A *short* spin lasts up to [`SPIN_PER_WORK`] times the thread's average work. That is enough while
//! the peer spins too. But if wake-ups are dear and the peer sleeps, each answer comes too late for
//! it, and both sides go on sleeping. So a *long* spin lasts for as long as it could save more than
//! it costs. An idle wait looks just like a slow wake-up, so long spins are paid from a credit that
//! grows with time. Whatever a peer does, they take no more than a 400th of a core, and the
//! [`MAX_CREDIT`] that a quiet time has saved.
//!
//! Each spin that finds nothing multiplies the number of waits in which the thread does not spin.
//!
//! Call [`SpinPolicy::begin_wait`] and [`SpinPolicy::end_wait`] in turn.

use std::time::Duration;

const SPIN_PER_WORK: u32 = 4;
const MAX_SPIN: Duration = Duration::from_millis(2);
const MAX_SKIPS: u32 = 63;

/// The credit for long spins grows by this fraction of the time that passes.
const CREDIT_SHARE: u32 = 400;
/// This is enough to wait for a slow peer's wake-ups until that has skipped [`MAX_SKIPS`] spins.
const MAX_CREDIT: Duration = Duration::from_millis(12);

/// Each average moves by this fraction of its distance to a new sample.
const SMOOTHING: u32 = 4;

#[derive(Default)]
pub(super) struct SpinPolicy {
    /// The average time from the end of one wait to the start of the next.
    work: Duration,
    /// The average length of a wait in which the thread slept.
    wait_with_sleep: Duration,
    /// The number of waits that are still to begin without a spin.
    skips_left: u32,
    /// The number of waits that the next failed spin will skip.
    backoff: u32,
    /// The part of [`MAX_CREDIT`] that long spins have used, and that has not grown back.
    credit_used: Duration,
    /// Whether the latest wait ended during its spin.
    has_hit: bool,
    /// The limits of the current wait: for a short spin, and for the spin that was granted.
    limits: (Duration, Duration),
}

/// The way in which a wait has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WaitEnd {
    /// Work came during the spin.
    Spinning,
    /// The spin found nothing, and the thread slept.
    AfterSpin,
    /// The thread slept at once.
    WithoutSpin,
}

impl SpinPolicy {
    /// Returns how long to spin, now that the thread has worked for `work` and has no more.
    pub(super) fn begin_wait(&mut self, work: Duration) -> Option<Duration> {
        smooth(&mut self.work, work);
        self.credit_used = self.credit_used.saturating_sub(work / CREDIT_SHARE);
        if self.skips_left > 0 {
            self.skips_left -= 1;
            self.limits = Default::default();
            return None;
        }
        let short = (SPIN_PER_WORK * self.work).min(MAX_SPIN);
        // A spin of length `s` saves `wait_with_sleep - s`, so it pays until `s` reaches this.
        let long = ((short + self.wait_with_sleep) / 2).max(short);
        // Most of the credit is kept for a run of successful spins, so that failed ones cannot use
        // it up.
        let may_be_long = self.credit_used < if self.has_hit { MAX_CREDIT } else { MAX_CREDIT / 8 };
        self.limits = (short, if may_be_long { long } else { short });
        Some(self.limits.1)
    }

    /// Records a wait that has lasted for `wait`, including any spin.
    pub(super) fn end_wait(&mut self, wait: Duration, end: WaitEnd) {
        let (short, granted) = self.limits;
        let spun_beyond_short = wait.min(granted).saturating_sub(short);
        self.credit_used =
            (self.credit_used + spun_beyond_short).saturating_sub(wait / CREDIT_SHARE);
        self.has_hit = end == WaitEnd::Spinning;
        match end {
            WaitEnd::Spinning => {
                self.backoff /= 2;
                return;
            }
            // A single miss, as when the peer was preempted, skips no spin.
            WaitEnd::AfterSpin => {
                self.skips_left = self.backoff;
                self.backoff = (4 * self.backoff + 3).min(MAX_SKIPS);
            }
            WaitEnd::WithoutSpin => {}
        }
        smooth(&mut self.wait_with_sleep, wait);
    }
}

/// A sample counts for at most [`MAX_SPIN`], so that one long pause is soon forgotten.
fn smooth(average: &mut Duration, sample: Duration) {
    *average = (*average * (SMOOTHING - 1) + sample.min(MAX_SPIN)) / SMOOTHING;
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);
    const WAITS: u32 = 20_000;

    /// The cost of waking a thread on bare metal, in a usual guest, and in a very slow one.
    const WAKE_COSTS: [u32; 3] = [3, 30, 150];

    /// One thread on a modelled processor.
    #[derive(Default)]
    struct Thread {
        policy: SpinPolicy,
        spun: Duration,
    }

    impl Thread {
        /// Waits for work that arrives after `gap`. Returns the delay that a sleep has added.
        fn wait(&mut self, work: Duration, gap: Duration, wake_cost: Duration) -> Duration {
            let limit = self.policy.begin_wait(work);
            self.spun += limit.unwrap_or_default().min(gap);
            let (delay, end) = match limit {
                Some(limit) if gap <= limit => (Duration::ZERO, WaitEnd::Spinning),
                Some(_) => (wake_cost, WaitEnd::AfterSpin),
                None => (wake_cost, WaitEnd::WithoutSpin),
            };
            self.policy.end_wait(gap + delay, end);
            delay
        }
    }

    /// Lets two threads answer each other, and returns the average delay that sleeps add to a turn.
    /// Each waits for the other's wake-up too, so both can get stuck in sleeping.
    fn take_turns(threads: &mut [Thread; 2], work: Duration, wake_cost: Duration) -> Duration {
        let (mut delay, mut total) = (wake_cost, Duration::ZERO);
        for turn in 0..WAITS as usize {
            delay = threads[turn % 2].wait(work, delay + work, wake_cost);
            total += delay;
        }
        total / WAITS
    }

    #[test]
    fn two_threads_that_take_turns_stop_sleeping_whatever_a_wake_up_costs() {
        for (wake_cost, work) in WAKE_COSTS.into_iter().flat_map(|it| [(it, 5), (it, 300)]) {
            let (wake_cost, work) = (wake_cost * MICROSECOND, work * MICROSECOND);
            let mut threads = <[Thread; 2]>::default();
            // A quiet time has taught both threads not to spin, for different numbers of waits.
            for (thread, waits) in threads.iter_mut().zip([100, 170]) {
                (0..waits).for_each(|_| _ = thread.wait(work, Duration::from_secs(1), wake_cost));
            }
            take_turns(&mut threads, work, wake_cost);
            let delay = take_turns(&mut threads, work, wake_cost);
            assert!(
                delay < wake_cost / 100,
                "{delay:?} with a wake-up of {wake_cost:?}, work {work:?}"
            );
        }
    }

    #[test]
    fn two_thousand_requests_a_second_cause_almost_no_spinning() {
        let (work, interval) = (15 * MICROSECOND, 500 * MICROSECOND);
        for (wake_cost, is_poisson) in
            WAKE_COSTS.into_iter().flat_map(|it| [(it, true), (it, false)])
        {
            let (wake_cost, mut rng) = (wake_cost * MICROSECOND, fastrand::Rng::with_seed(1));
            // The thread has just been under full load, or has just slept for long.
            let mut threads = <[Thread; 2]>::default();
            take_turns(&mut threads, work, wake_cost);
            (0..5).for_each(|_| _ = threads[1].wait(work, Duration::from_secs(1), wake_cost));
            for mut thread in threads {
                let (mut delay, spun_before) = (Duration::ZERO, thread.spun);
                for _ in 0..WAITS {
                    let next =
                        interval.mul_f64(if is_poisson { -(1.0 - rng.f64()).ln() } else { 1.0 });
                    delay = thread.wait(work, next.saturating_sub(work + delay), wake_cost);
                }
                let share = (thread.spun - spun_before).div_duration_f64(interval * WAITS);
                assert!(share < 0.02, "{share} with a wake-up of {wake_cost:?}, {is_poisson}");
            }
        }
    }

    #[test]
    fn no_pattern_of_arrivals_makes_a_thread_spin_far_longer_than_it_works() {
        let work = 5 * MICROSECOND;
        for pattern in [&[10, 10, 2000][..], &[800, 800, 2000], &[100, 100, 100, 100, 100, 5000]] {
            let (mut thread, mut elapsed) = (Thread::default(), Duration::ZERO);
            for gap in pattern.iter().cycle().take(WAITS as usize).map(|gap| *gap * MICROSECOND) {
                elapsed += work + gap + thread.wait(work, gap, 30 * MICROSECOND);
            }
            let bound = SPIN_PER_WORK * work * WAITS + elapsed / 400 + MAX_CREDIT + MAX_SPIN;
            assert!(thread.spun <= bound, "{:?} in {elapsed:?} with {pattern:?}", thread.spun);
        }
    }

    #[test]
    fn one_late_answer_costs_no_later_spin() {
        let (work, mut thread) = (5 * MICROSECOND, Thread::default());
        (0..100).for_each(|_| _ = thread.wait(work, work, work));
        thread.wait(work, Duration::from_millis(10), work);
        assert_eq!(thread.wait(work, work, work), Duration::ZERO);
    }
}
