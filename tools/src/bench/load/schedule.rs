//! [`Schedule`], which says when one generator's operations are due.

use std::time::{Duration, Instant};

use crate::bench::workload::{RateProcess, Workload};

pub(super) enum Next {
    /// An operation has been due since this time.
    Due(Instant),
    /// The next operation is due then.
    Later(Instant),
    End,
}

pub(super) struct Schedule {
    start: Instant,
    /// How many more operations may begin.
    left: u64,
    /// No operation is due from then on.
    until: Option<Instant>,
    /// The mean seconds between two operations, if the rate is fixed.
    interval: Option<f64>,
    process: RateProcess,
    /// The seconds from `start` until the next operation is due.
    offset: f64,
    /// How many operations were due, but have been given up.
    pub(super) not_started: u64,
}

impl Schedule {
    /// Makes the share of the generator with this index among `total`. At a fixed rate, they take turns.
    pub(super) fn new(workload: &Workload, (index, total): (u64, u64), start: Instant) -> Self {
        let mut schedule = Self {
            start,
            left: workload.ops.map_or(u64::MAX, |ops| ops / total + u64::from(index < ops % total)),
            until: workload.ops.is_none().then(|| start + workload.seconds),
            interval: workload.rate.map(|rate| total as f64 / rate),
            process: workload.rate_process,
            offset: workload.rate.map_or(0.0, |rate| index as f64 / rate),
            not_started: 0,
        };
        if schedule.process == RateProcess::Poisson {
            schedule.offset = schedule.gap();
        }
        schedule
    }

    fn gap(&self) -> f64 {
        let mean = self.interval.unwrap_or(0.0);
        match self.process {
            RateProcess::Linear => mean,
            RateProcess::Poisson => -mean * (1.0 - fastrand::f64()).ln(),
        }
    }

    pub(super) fn until(&self) -> Option<Instant> {
        self.until
    }

    pub(super) fn next(&mut self, now: Instant) -> Next {
        let due = self.interval.map_or(now, |_| self.start + Duration::from_secs_f64(self.offset));
        if self.left == 0 || self.until.is_some_and(|end| due >= end) {
            return Next::End;
        }
        // Once the backlog has had as long again as the run itself, the rest is given up.
        if let Some((end, interval)) =
            self.until.zip(self.interval).filter(|(end, _)| now >= *end + (*end - self.start))
        {
            (self.not_started, self.left) =
                (((end - due).as_secs_f64() / interval).ceil() as u64, 0);
            return Next::End;
        }
        if due > now { Next::Later(due) } else { Next::Due(due) }
    }

    /// Takes note that the operation which was due has begun.
    pub(super) fn advance(&mut self) {
        self.left -= 1;
        self.offset += self.gap();
    }

    /// Lets no more operations begin.
    pub(super) fn stop(&mut self) {
        (self.left, self.until) = (0, None);
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::bench::args::Args;

    /// Returns the mean of the gaps between the operations, and their standard deviation, in milliseconds.
    fn gaps(flags: &str) -> (f64, f64) {
        let (args, start) = (Args::parse_from(flags.split(' ')), Instant::now());
        let (mut schedule, mut times) = (Schedule::new(&args.workload, (0, 1), start), Vec::new());
        while let Next::Due(at) | Next::Later(at) = schedule.next(start) {
            times.push((at - start).as_secs_f64() * 1e3);
            schedule.advance();
        }
        let mean_of = |power| {
            times.windows(2).map(|it| (it[1] - it[0]).powi(power)).sum::<f64>()
                / (times.len() - 1) as f64
        };
        (mean_of(1), (mean_of(2) - mean_of(1).powi(2)).abs().sqrt())
    }

    #[test]
    fn random_arrivals_keep_the_rate_with_exponential_gaps() {
        fastrand::seed(1);
        for (process, deviation) in [("linear", 0.0), ("poisson", 2.0)] {
            let found =
                gaps(&format!("bench-osd --rate 500 --seconds 40 --rate-process {process}"));
            assert!((found.0 - 2.0).abs() < 0.05 && (found.1 - deviation).abs() < 0.1, "{found:?}");
        }
    }
}
