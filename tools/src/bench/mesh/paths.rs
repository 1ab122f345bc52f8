//! Keeps the measurements of each path, and judges each path against the others.

use std::collections::BTreeMap;

use super::protocol::{MAX_ATTEMPTS, Outcome, Sample, Transport};
use crate::probe::{Fault, Latency, Loss, Verdict, mib, quantile};

/// A path is slow below this share of the usual throughput, or of what its cards promise.
const SLOW_SHARE: f64 = 0.5;

/// The usual path is better than this share of all. If half of the hosts are bad, as few as a sixth of the
/// paths are good.
const USUAL_RANK: f64 = 0.84;

/// A path gets a second look if it loses this share of all its packets, and that is several times as
/// much as the others lose.
const DOUBTFUL_OVERALL_LOSS: f64 = 0.001;

/// Above this, TCP's segments are limited by its window and no longer by the MTU.
const MAX_COMPARED_SEGMENT: u64 = 9000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PathId {
    pub(super) transport: Transport,
    pub(super) from: usize,
    pub(super) to: usize,
}

impl PathId {
    pub(super) fn touches(self, host: usize) -> bool {
        self.from == host || self.to == host
    }

    pub(super) fn shares_a_host_with(self, other: Self) -> bool {
        self.touches(other.from) || self.touches(other.to)
    }

    fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }
}

pub(super) struct Attempt {
    pub(super) outcome: Outcome,
    /// The share of its earlier throughput that a good path had at the same time. It is below 1 if
    /// the hosts have become busy.
    pub(super) allowance: f64,
    /// The bytes per second that the cards at both ends promise.
    pub(super) link_rate: Option<f64>,
}

#[derive(Default)]
pub(super) struct Measurements(BTreeMap<PathId, Vec<Attempt>>);

/// The figures and the verdict of one path.
#[derive(Clone, Default)]
pub(super) struct Judged {
    /// The best throughput and latency of all attempts, and their losses together.
    pub(super) sample: Option<Sample>,
    pub(super) fault: Option<Fault>,
    pub(super) attempts: usize,
    /// Whether another attempt could change the verdict.
    pub(super) needs_retest: bool,
}

pub(super) type Paths = BTreeMap<PathId, Judged>;

/// The figures of a good path of one transport.
pub(super) struct Usual {
    pub(super) bytes_per_sec: f64,
    min_latency: f64,
    segment_bytes: f64,
    overall_loss: f64,
}

impl Usual {
    pub(super) fn of(paths: &Paths, transport: Transport) -> Self {
        let samples = || {
            paths.iter().filter(|(id, _)| id.transport == transport).filter_map(|(_, it)| it.sample)
        };
        let usual = |figure: fn(Sample) -> Option<f64>, rank| {
            quantile(samples().filter_map(figure), rank).unwrap_or(0.0)
        };
        Self {
            bytes_per_sec: usual(|it| Some(it.bytes_per_sec), USUAL_RANK),
            min_latency: usual(|it| Some(it.latency.min), 1.0 - USUAL_RANK),
            overall_loss: usual(|it| Some(it.overall_loss), 1.0 - USUAL_RANK),
            segment_bytes: usual(segment_bytes, USUAL_RANK),
        }
    }

    /// Returns whether a path without a fault may yet be lossy.
    fn may_be_lossy(&self, sample: Sample, attempts: usize) -> bool {
        // A first attempt counts too few losses, since a flow pauses after each.
        let has_lost_any = sample.loss.lost > 0
            || sample.overall_loss > DOUBTFUL_OVERALL_LOSS + 3.0 * self.overall_loss;
        sample.loss.is_doubtful() || attempts == 1 && has_lost_any
    }

    fn fault(&self, sample: Sample, attempts: &[Attempt]) -> Option<Fault> {
        let small_segments =
            segment_bytes(sample).filter(|it| *it < self.segment_bytes * 0.98).map(|bytes| {
                let detail = format!(
                    "a packet carries {bytes} bytes, and {} on other paths",
                    self.segment_bytes
                );
                Fault::new(Verdict::Mtu, detail)
            });
        let slower_than = |rate: f64, whose: &str| {
            let is_fast_enough = |it: &Attempt| {
                it.outcome
                    .as_ref()
                    .is_ok_and(|sample| sample.bytes_per_sec >= rate * it.allowance * SLOW_SHARE)
            };
            let detail =
                || format!("{} MiB/s, where {whose} {}", mib(sample.bytes_per_sec), mib(rate));
            (!attempts.iter().any(is_fast_enough)).then(|| Fault::new(Verdict::Slow, detail()))
        };
        let low_throughput = slower_than(self.bytes_per_sec, "other paths reach")
            .or_else(|| slower_than(attempts.last()?.link_rate?, "the cards should give"));
        small_segments
            .or(sample.loss.fault(sample.flows))
            .or(low_throughput)
            .or(sample.latency.fault(self.min_latency))
    }
}

fn segment_bytes(sample: Sample) -> Option<f64> {
    Some(sample.max_segment_bytes?.min(MAX_COMPARED_SEGMENT) as f64)
}

impl Measurements {
    pub(super) fn add(&mut self, path: PathId, attempt: Attempt) {
        self.0.entry(path).or_default().push(attempt);
    }

    pub(super) fn judge(&self) -> Paths {
        let mut paths: Paths =
            self.0.iter().map(|(id, attempts)| (*id, combine(attempts))).collect();
        let usual = Transport::ALL.map(|transport| Usual::of(&paths, transport));
        for (id, path) in &mut paths {
            if let (Some(sample), None) = (path.sample, &path.fault) {
                path.fault = usual[id.transport as usize].fault(sample, &self.0[id]);
            }
        }
        let verdict =
            |paths: &Paths, id| Fault::verdict_of(paths.get(&id).and_then(|it| it.fault.as_ref()));
        for id in self.0.keys() {
            // A path's acknowledgements travel the other way, so loss there makes it slow.
            let is_excused = verdict(&paths, *id) == Verdict::Slow
                && verdict(&paths, id.reversed()) == Verdict::Lossy;
            paths.entry(*id).and_modify(|path| {
                path.fault.take_if(|_| is_excused);
                // Figures vary, but a path that has failed twice needs no third attempt.
                let failures = self.0[id].iter().filter_map(Attempt::failure).count();
                let enough = if failures == path.attempts { 2 } else { MAX_ATTEMPTS };
                // A later attempt's flows may all have missed the bad member of a large bond.
                let is_doubtful = path.fault.is_some()
                    || path.sample.is_some_and(|it| it.flows.blockage().is_some())
                    || path.sample.is_some_and(|it| {
                        usual[id.transport as usize].may_be_lossy(it, path.attempts)
                    });
                path.needs_retest = is_doubtful && path.attempts < enough;
            });
        }
        paths
    }
}

impl Attempt {
    /// Returns the fault if the path, or any flow over it, did not get through.
    fn failure(&self) -> Option<Fault> {
        self.outcome.as_ref().map_or_else(|fault| Some(fault.clone()), |it| it.flows.blockage())
    }
}

/// Merges a path's attempts. It has a fault here only if most of them have failed.
fn combine(attempts: &[Attempt]) -> Judged {
    let samples = attempts.iter().filter_map(|it| it.outcome.as_ref().ok().copied());
    let sample = samples.reduce(|a, b| Sample {
        bytes_per_sec: a.bytes_per_sec.max(b.bytes_per_sec),
        latency: Latency {
            min: a.latency.min.min(b.latency.min),
            ..if a.latency.p50 < b.latency.p50 { a.latency } else { b.latency }
        },
        loss: Loss::merge(a.loss, b.loss),
        flows: if a.flows.bad_count() > b.flows.bad_count() { a.flows } else { b.flows },
        overall_loss: a.overall_loss.max(b.overall_loss),
        retransmits: a.retransmits.max(b.retransmits),
        max_segment_bytes: a.max_segment_bytes.max(b.max_segment_bytes),
    });
    let faults: Vec<_> = attempts.iter().filter_map(Attempt::failure).collect();
    let fault = faults.last().filter(|_| 2 * faults.len() > attempts.len()).cloned();
    Judged { sample, fault, attempts: attempts.len(), needs_retest: false }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: PathId = PathId { transport: Transport::Tcp, from: 0, to: 1 };

    fn good() -> Sample {
        let (latency, loss) =
            (Latency { min: 20.0, p50: 30.0, p99: 90.0 }, Loss { lost: 0, packets: 5000 });
        Sample {
            bytes_per_sec: 1e9,
            latency,
            loss,
            flows: Default::default(),
            overall_loss: 0.0,
            retransmits: Some(0),
            max_segment_bytes: Some(1448),
        }
    }

    fn attempt((outcome, allowance): &(Outcome, f64)) -> Attempt {
        Attempt { outcome: outcome.clone(), allowance: *allowance, link_rate: None }
    }

    /// Judges `PATH` after these attempts, among three hosts whose other paths are good.
    fn judge(attempts: &[(Outcome, f64)]) -> (Verdict, bool) {
        let mut all = Measurements::default();
        for (from, to) in [(1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
            all.add(PathId { from, to, ..PATH }, attempt(&(Ok(good()), 1.0)));
        }
        attempts.iter().for_each(|it| all.add(PATH, attempt(it)));
        let path = &all.judge()[&PATH];
        (Fault::verdict_of(path.fault.as_ref()), path.needs_retest)
    }

    #[test]
    fn each_figure_has_its_verdict() {
        for (sample, verdict) in [
            (Sample { bytes_per_sec: 6e8, retransmits: Some(9000), ..good() }, Verdict::Ok),
            (Sample { bytes_per_sec: 4e8, ..good() }, Verdict::Slow),
            (Sample { latency: Latency { min: 5e3, p50: 5e3, p99: 5e3 }, ..good() }, Verdict::Slow),
            (
                Sample { bytes_per_sec: 1e7, loss: Loss { lost: 50, packets: 5000 }, ..good() },
                Verdict::Lossy,
            ),
            (Sample { max_segment_bytes: Some(1398), ..good() }, Verdict::Mtu),
        ] {
            assert_eq!(judge(&[(Ok(sample), 1.0)]), (verdict, verdict != Verdict::Ok));
            assert_eq!(judge(&vec![(Ok(sample), 1.0); MAX_ATTEMPTS]), (verdict, false));
        }
    }

    #[test]
    fn loss_under_full_load_earns_one_retest_and_no_verdict() {
        let attempt = (Ok(Sample { overall_loss: 0.01, ..good() }), 1.0);
        assert_eq!(judge(std::slice::from_ref(&attempt)), (Verdict::Ok, true));
        assert_eq!(judge(&[attempt.clone(), attempt]), (Verdict::Ok, false));
    }

    #[test]
    fn flows_that_get_no_answer_count_if_most_attempts_have_some() {
        let mut sample = good();
        (sample.flows.probed, sample.flows.silent.count) = (32, 2);
        let [bad, good] = [sample, good()].map(|it| (Ok(it), 1.0));
        assert_eq!(judge(&[bad.clone(), bad.clone()]), (Verdict::Lossy, false));
        assert_eq!(judge(&[bad.clone(), good.clone()]), (Verdict::Ok, true));
        assert_eq!(judge(&[bad.clone(), good.clone(), bad.clone()]), (Verdict::Lossy, false));
        assert_eq!(judge(&[bad, good.clone(), good]), (Verdict::Ok, false));
    }

    #[test]
    fn a_busy_moment_is_no_fault() {
        let slow = Ok(Sample { bytes_per_sec: 2e8, ..good() });
        let silent = Err(Fault::new(Verdict::Unreachable, ""));
        for attempts in [
            [(slow.clone(), 1.0), (Ok(good()), 1.0)],
            [(silent.clone(), 1.0), (Ok(good()), 1.0)],
            [(slow.clone(), 1.0), (slow, 0.3)],
        ] {
            assert_eq!(judge(&attempts), (Verdict::Ok, false));
        }
        assert_eq!(judge(&vec![(silent, 1.0); 2]), (Verdict::Unreachable, false));
    }
}
