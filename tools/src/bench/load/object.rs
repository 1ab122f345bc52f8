//! A run's objects, and their names.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use osd_net::osd::Errno;

use super::link::Outcome;

/// The random part of the names of one run's objects, so that it touches no other's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::bench) struct RunId(u64);

impl RunId {
    pub(in crate::bench) fn random() -> Self {
        Self(fastrand::u64(..1 << 48))
    }

    pub(in crate::bench) fn name_of(self, number: u64) -> String {
        format!("{self}.{number}")
    }

    /// Returns the run of an object, if its name is exactly one that a run would give.
    pub(in crate::bench) fn of(name: &[u8]) -> Option<Self> {
        let (run, number) = str::from_utf8(name).ok()?.strip_prefix("bench.")?.split_once('.')?;
        let run = Self(u64::from_str_radix(run, 16).ok().filter(|id| *id < 1 << 48)?);
        (run.name_of(number.parse().ok()?).as_bytes() == name).then_some(run)
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bench.{:012x}", self.0)
    }
}

pub(in crate::bench) struct Object {
    pub(in crate::bench) name: Bytes,
    /// The hash that places the object in a cluster.
    pub(in crate::bench) hash: u32,
    may_exist: AtomicBool,
}

impl Object {
    pub(in crate::bench) fn new(name: impl Into<Bytes>, hash: u32) -> Self {
        Self { name: name.into(), hash, may_exist: false.into() }
    }

    /// Returns whether the object must be removed, because a write to it may have run.
    pub(in crate::bench) fn may_exist(&self) -> bool {
        self.may_exist.load(Relaxed)
    }

    pub(in crate::bench) fn set_may_exist(&self, may_exist: bool) {
        self.may_exist.store(may_exist, Relaxed);
    }

    /// Takes note of a write's outcome. Even after most errors, an earlier attempt or a replica may have run it.
    pub(super) fn note_write(&self, outcome: &Outcome) {
        if !outcome.as_ref().is_ok_and(|reply| reply.result() == Err(Errno::NOT_PERMITTED)) {
            self.set_may_exist(true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_a_run_would_give_has_a_run() {
        assert!(RunId::of(b"bench.00000000beef.17") == Some(RunId(0xbeef)));
        for name in [
            "bench.beef.17",
            "bench.00000000BEEF.17",
            "bench.00000000beef.017",
            "bench.00000000beef.+17",
            "bench.00000000beef.17.old",
            "bench.00000000beef.",
            "bench.100000000beef.17",
            "my.bench.00000000beef.17",
            "benchmark_data_host_1_object17",
        ] {
            assert!(RunId::of(name.as_bytes()).is_none(), "{name}");
        }
    }
}
