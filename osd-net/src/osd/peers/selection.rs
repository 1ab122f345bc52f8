//! Chooses an OSD's heartbeat peers from the OSDs that are up.
//!
//! Ceph pings the OSDs with which it shares placement groups. No PG is shared here, so the
//! choice goes by id.

use std::collections::BTreeSet;

/// Returns up to `count` of the OSDs in the sorted list `up`, never including `whoami`.
///
/// The ids are treated as a ring, with `count` evenly spaced points that start just after `whoami`.
/// Each point selects the first OSD at or after it that has not been selected yet.
///
/// Spacing them matters because neighbouring ids are mostly on one host, and the monitors want
/// failure reports from several hosts. The points do not depend on how many OSDs are up, so an OSD
/// that comes or goes changes the peers of few others.
pub(crate) fn select_heartbeat_peers(up: &[u32], whoami: u32, count: usize) -> BTreeSet<u32> {
    let ring_size = u64::from(up.last().map_or(whoami, |last| whoami.max(*last))) + 1;
    let mut selected = BTreeSet::new();
    for step in 0..count.min(up.len()) as u64 {
        let point = (u64::from(whoami) + 1 + step * ring_size / count as u64) % ring_size;
        let (before, after) = up.split_at(up.partition_point(|id| u64::from(*id) < point));
        let next = after.iter().chain(before).find(|id| **id != whoami && !selected.contains(*id));
        selected.extend(next.copied());
    }
    selected
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_selection_wraps_around_and_leaves_this_osd_out() {
        assert_eq!(select_heartbeat_peers(&[0, 1, 2, 5, 7, 8, 9], 1, 3), [2, 5, 8].into());
        assert_eq!(select_heartbeat_peers(&[0, 1, 2, 7, 8, 9], 1, 3), [2, 7, 8].into());
        assert_eq!(select_heartbeat_peers(&[0, 2], 1, 10), [0, 2].into());
        assert_eq!(select_heartbeat_peers(&[1], 1, 10), [].into());
    }
}
