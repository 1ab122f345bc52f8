//! Perf counters, which are read on demand for the `perf` commands and for the `metrics` facade.
//!
//! The counting itself happens in the messenger and RDMA crates. `collection` gathers their counts
//! into sections, `dump` formats those for Ceph's tools, and `export` hands them to `metrics`.
//! A later layer adds a section of its own by implementing [`SectionSource`].

mod collection;
mod dump;
mod export;
#[cfg(feature = "rdma")]
mod rdma;
mod section;
mod workers;

pub(crate) use self::collection::PerfCollection;
pub(crate) use self::dump::Filter;
#[cfg(feature = "rdma")]
pub(crate) use self::rdma::{loss_counters, port_retransmissions};
pub(crate) use self::section::{Bucket, Reading, Section, SectionSource, Value};
