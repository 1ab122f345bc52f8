//! Runs the real protocol core on virtual time, between two simulated processes.
//!
//! | File | Job |
//! | --- | --- |
//! | `setup` | The policies, authentication and RDMA that a seed chooses |
//! | `network`, `qp` | The model of TCP connections, and of RC queue pairs beside them |
//! | `world`, `accept` | The runtime's part: it runs sessions and handshakes, a step at a time |
//! | `checker` | The guarantees, as an embedder would see them |
//! | `intruder` | A third process, which claims a name that it has no key for |
//! | `chaos` | One seed's run: random steps and faults, and then a recovery |
//!
//! [`fleet`] does the same for a whole cluster, and [`crowd`] for the policy on memory.
//! `tests/mutations` shows what the simulator notices.

mod accept;
mod chaos;
mod checker;
pub mod crowd;
pub mod fleet;
mod intruder;
mod network;
mod qp;
mod setup;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

pub use self::chaos::run;
pub use self::checker::Totals;
pub use self::network::EndId;
pub use self::setup::{Auth, Rdma, Scenario, Setup};
pub use self::world::World;

/// Runs each seed. A failure says how to replay it.
pub fn run_all(seeds: Range<u64>) -> Totals {
    seeds.fold(Totals::default(), |totals, seed| match catch_unwind(|| run(seed, false)) {
        Ok(more) => totals + more,
        Err(_) => panic!(
            "seed {seed} failed; replay it with: cargo run --example simulate -- --trace {seed}"
        ),
    })
}
