//! Runs the real state machines on virtual time, between two simulated processes.
//!
//! [`World`] is the network and a driver, [`Judge`] holds the guarantees, and [`run`] lets a seed
//! play havoc and then checks that all ends well. [`fleet`] does the same for a whole cluster.

mod chaos;
pub mod fleet;
mod judge;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

pub use self::chaos::run;
pub use self::judge::Judge;
pub use self::world::{Scenario, World};

/// What has happened over some runs. A test uses it to show that its faults really struck.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub delivered: u64,
    pub resumed: u64,
    pub resets: u64,
    pub races: u64,
    pub corrupt: u64,
    pub timeouts: u64,
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            delivered: self.delivered + other.delivered,
            resumed: self.resumed + other.resumed,
            resets: self.resets + other.resets,
            races: self.races + other.races,
            corrupt: self.corrupt + other.corrupt,
            timeouts: self.timeouts + other.timeouts,
        }
    }
}

/// Runs each seed. A failure says how to replay it.
pub fn run_all(seeds: Range<u64>) -> Totals {
    seeds.fold(Totals::default(), |totals, seed| match catch_unwind(|| run(seed, false)) {
        Ok(more) => totals + more,
        Err(_) => panic!(
            "seed {seed} failed; replay it with: cargo run --example simulate -- --trace {seed}"
        ),
    })
}
