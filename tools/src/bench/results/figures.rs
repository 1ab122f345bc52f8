//! [`Figures`], all that one host has measured in one run.

use serde::{Deserialize, Serialize};

use crate::bench::stats::Stats;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::bench) struct Figures {
    pub(in crate::bench) stats: Stats,
    /// The CPU time of `bench-osd` while it measured.
    pub(in crate::bench) cpu_seconds: f64,
}

impl Figures {
    /// Stands in for a host that has measured nothing.
    pub(in crate::bench) fn failed(why: String) -> Self {
        let mut stats = Stats::new(1);
        stats.targets[0].add_error(why);
        Self { stats, ..Self::default() }
    }

    /// Names the host in each error.
    pub(in crate::bench) fn with_host(mut self, host: &str) -> Self {
        let errors = self.stats.targets.iter_mut().filter_map(|target| target.first_error.as_mut());
        errors.for_each(|why| *why = format!("{host}: {why}"));
        self
    }

    pub(in crate::bench) fn merge(&mut self, other: &Self) {
        self.stats.merge(&other.stats);
        self.cpu_seconds += other.cpu_seconds;
    }
}
