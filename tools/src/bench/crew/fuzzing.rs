//! Gives the fuzz target access to a follower's status, and to all that its figures flow into.

use super::protocol::{Stage, Status};
use crate::bench::results::{Details, Figures};

/// Reads the input as a status, and adds any figures in it to themselves. Returns the report's details as JSON.
pub fn read_crew_input(bytes: &[u8]) -> Option<String> {
    let Stage::Done(outcome) = serde_json::from_slice::<Status>(bytes).ok()?.stage else {
        return None;
    };
    let theirs = outcome.unwrap_or_else(Figures::failed).with_host("host");
    let mut figures = theirs.clone();
    figures.merge(&theirs);
    let details =
        Details::new(figures.stats, &[("host".into(), theirs)], Some(|osd: u32| osd.to_string()));
    serde_json::to_string(&details).ok()
}
