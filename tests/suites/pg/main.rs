//! The messages between OSDs, and the books that a replica keeps, without a cluster.

mod logs;
mod pushes;
mod stats;
#[path = "../../../osd-net/examples/replica_osd/store.rs"]
#[allow(dead_code, reason = "the example uses the rest")]
mod store;
mod transactions;
