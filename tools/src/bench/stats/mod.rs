//! What a phase of load has measured. The figures of several connections and hosts add up.
//!
//! | Module | Job |
//! | --- | --- |
//! | `tally` | Counts some operations, and keeps their latencies. |
//! | `timeline` | Keeps a tally for each interval. |
//! | `evidence` | Keeps the time that the operations of each set of OSDs took. |

mod evidence;
mod tally;
mod timeline;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) use self::evidence::{Evidence, Group, Placement};
pub(super) use self::tally::{ByKind, Kind, Tally};
pub(super) use self::timeline::Timeline;

/// One operation that has ended.
pub(super) struct Sample {
    pub(super) kind: Kind,
    pub(super) bytes: usize,
    pub(super) ending: Ending,
    /// When it ended, from the start of its phase.
    pub(super) at: Duration,
    /// The time since it was due.
    pub(super) latency: Duration,
    /// The time since it was sent. This leaves out the wait for a free slot, for which its OSDs are not to blame.
    pub(super) service_time: Duration,
    /// Its OSDs when it was sent, in a cluster.
    pub(super) placement: Option<Arc<Placement>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Succeeded,
    Failed,
    /// It had no reply when the run gave up. That is an error.
    Unanswered,
    /// It had no reply when the user stopped the run.
    Interrupted,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Stats {
    /// The figures of each target on the command line. A whole pool is one target.
    pub(super) targets: Vec<TargetStats>,
    /// The figures of each OSD as a primary.
    pub(super) osds: BTreeMap<u32, ByKind<Tally>>,
    pub(super) evidence: Evidence,
    pub(super) timeline: Timeline,
    /// The operations since the latest line of progress, if there are such lines.
    #[serde(skip)]
    pub(super) recent: Option<Tally>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct TargetStats {
    pub(super) tallies: ByKind<Tally>,
    /// How long the target had to do its work. The time in which it was silent or gone counts too.
    pub(super) seconds: f64,
    /// How many operations were due at a fixed rate, but were never issued.
    pub(super) not_started: u64,
    /// The errors of what is not measured, such as a warm-up.
    pub(super) other_errors: u64,
    pub(super) first_error: Option<String>,
}

impl Stats {
    pub(super) fn new(targets: usize) -> Self {
        Self { targets: vec![TargetStats::default(); targets], ..Self::default() }
    }

    pub(super) fn record(&mut self, target: usize, sample: &Sample) {
        self.targets[target].tallies[sample.kind].record(sample);
        self.timeline.record(sample);
        self.recent.iter_mut().for_each(|recent| recent.record(sample));
        if let Some(placement) = &sample.placement {
            self.osds.entry(placement.primary).or_default()[sample.kind].record(sample);
            self.evidence.record(placement, sample);
        }
    }

    /// Returns the figures of all targets together.
    pub(super) fn total(&self) -> TargetStats {
        let mut total = TargetStats::default();
        self.targets.iter().for_each(|target| total.merge(target));
        total
    }

    /// Takes over the errors of a phase whose figures do not count.
    pub(super) fn keep_errors_of(&mut self, earlier: &Self) {
        for (target, earlier) in self.targets.iter_mut().zip(&earlier.targets) {
            if let Some(why) = &earlier.first_error {
                target.other_errors += earlier.errors();
                target.first_error = Some(why.clone());
            }
        }
    }

    /// Adds the figures of another host, which has run the same job at the same time.
    pub(super) fn merge(&mut self, other: &Self) {
        self.targets.iter_mut().zip(&other.targets).for_each(|(ours, theirs)| ours.merge(theirs));
        other
            .osds
            .iter()
            .for_each(|(osd, tallies)| self.osds.entry(*osd).or_default().merge(tallies));
        self.evidence.merge(&other.evidence);
        self.timeline.merge(&other.timeline);
    }
}

impl TargetStats {
    pub(super) fn errors(&self) -> u64 {
        self.tallies
            .read
            .errors
            .saturating_add(self.tallies.write.errors)
            .saturating_add(self.other_errors)
    }

    /// Counts an error that belongs to no measured operation.
    pub(super) fn add_error(&mut self, why: String) {
        self.other_errors = self.other_errors.saturating_add(1);
        self.first_error.get_or_insert(why);
    }

    fn merge(&mut self, other: &Self) {
        self.tallies.merge(&other.tallies);
        self.seconds = self.seconds.max(other.seconds);
        self.not_started = self.not_started.saturating_add(other.not_started);
        self.other_errors = self.other_errors.saturating_add(other.other_errors);
        self.first_error = self.first_error.take().or_else(|| other.first_error.clone());
    }
}
