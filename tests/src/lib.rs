//! The code that the test suites share. `tests/README.md` says what each suite proves.

#![allow(missing_docs, reason = "this crate is never published")]

pub mod cluster;
pub mod conformance;
pub mod daemon;
#[allow(unsafe_code, reason = "a device reads and writes memory by its address")]
pub mod fake;
#[allow(unsafe_code, reason = "it passes on the unsafe calls of verbs")]
pub mod faulty_verbs;
pub mod fuzz;
pub mod keys;
pub mod lab;
#[cfg(doctest)]
mod manual;
pub mod mesh;
pub mod metrics;
pub mod model;
pub mod namespaces;
pub mod numbered;
pub mod osd;
pub mod own_memory;
pub mod pool;
pub mod proxy;
pub mod raw_peer;
pub mod replicas;
pub mod rig;
pub mod sim;
pub mod wait;
