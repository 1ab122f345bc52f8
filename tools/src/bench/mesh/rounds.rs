//! Puts paths into rounds, in each of which no host takes part twice.

use super::paths::PathId;

/// Returns every ordered pair of `hosts`, by the circle method of a round-robin tournament. In this
/// order [`pack`] needs two rounds for each host.
pub(super) fn all_pairs(hosts: &[usize]) -> Vec<(usize, usize)> {
    // With an odd number, the host that meets the empty seat rests.
    let seats = hosts.len().next_multiple_of(2);
    let mut pairs = Vec::new();
    for turn in 0..seats.saturating_sub(1) {
        let at = |seat: usize| {
            hosts.get(if seat == 0 { seats - 1 } else { (seat + turn) % (seats - 1) })
        };
        pairs.extend((0..seats / 2).filter_map(|seat| Some((*at(seat)?, *at(seats - 1 - seat)?))));
    }
    let reversed: Vec<_> = pairs.iter().map(|(from, to)| (*to, *from)).collect();
    [pairs, reversed].concat()
}

/// Puts each path into the first round in which both of its hosts are free.
pub(super) fn pack(paths: impl IntoIterator<Item = PathId>, hosts: usize) -> Vec<Vec<PathId>> {
    let mut rounds: Vec<(Vec<bool>, Vec<PathId>)> = Vec::new();
    for path in paths {
        let free = rounds.iter_mut().position(|(is_busy, _)| take_hosts(is_busy, path));
        match free {
            Some(index) => rounds[index].1.push(path),
            None => rounds.push((hosts_of(path, hosts), vec![path])),
        }
    }
    rounds.into_iter().map(|(_, round)| round).collect()
}

/// Paths that are judged against a good one, since paths that run together may slow each other.
pub(super) struct ControlledRound {
    pub(super) control: PathId,
    paths: Vec<PathId>,
}

impl ControlledRound {
    /// Returns what runs at a time: everything, or first the control and then a path that shares a host with it.
    pub(super) fn turns(&self) -> Vec<Vec<PathId>> {
        let turns = [vec![self.control], self.paths.clone()];
        let must_take_turns = self.paths.iter().any(|it| it.shares_a_host_with(self.control));
        debug_assert!(!must_take_turns || self.paths.len() == 1);
        if must_take_turns { turns.into() } else { vec![turns.concat()] }
    }
}

/// Puts paths into rounds that each have one of `controls`. A path that shares a host with them all has a round to itself.
pub(super) fn pack_beside(
    mut paths: Vec<PathId>,
    controls: &[PathId],
    hosts: usize,
) -> Vec<ControlledRound> {
    debug_assert!(paths.is_empty() || !controls.is_empty());
    let mut rounds = Vec::new();
    while let Some(&first) = paths.first() {
        let apart = controls.iter().filter(|it| !it.shares_a_host_with(first));
        rounds.push(if let Some(&control) = fastrand::choice(Vec::from_iter(apart)) {
            let mut is_busy = hosts_of(control, hosts);
            let beside = paths.extract_if(.., |path| take_hosts(&mut is_busy, *path));
            ControlledRound { control, paths: beside.collect() }
        } else {
            let control = controls[fastrand::usize(..controls.len())];
            ControlledRound { control, paths: vec![paths.remove(0)] }
        });
    }
    rounds
}

/// Returns, for each host, whether it is an end of the path.
fn hosts_of(path: PathId, hosts: usize) -> Vec<bool> {
    (0..hosts).map(|host| path.touches(host)).collect()
}

/// Marks both hosts of a path as busy, if both are free. Returns whether they were.
fn take_hosts(is_busy: &mut [bool], path: PathId) -> bool {
    let are_free = !is_busy[path.from] && !is_busy[path.to];
    if are_free {
        (is_busy[path.from], is_busy[path.to]) = (true, true);
    }
    are_free
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::bench::mesh::protocol::Transport;

    #[test]
    fn every_path_is_in_one_round_and_the_rounds_grow_with_the_hosts() {
        for count in (0..20).chain([64, 65]) {
            let pairs = all_pairs(&Vec::from_iter(0..count));
            let path = |(from, to)| PathId { transport: Transport::Tcp, from, to };
            let rounds = pack(pairs.into_iter().map(path), count);
            assert!(rounds.len() <= 2 * count, "{count}");
            for round in &rounds {
                let hosts: BTreeSet<_> = round.iter().flat_map(|it| [it.from, it.to]).collect();
                assert_eq!(hosts.len(), 2 * round.len());
            }
            let paths = rounds.concat();
            assert_eq!(
                [paths.len(), BTreeSet::from_iter(paths).len()],
                [count * count.saturating_sub(1); 2]
            );
        }
    }

    #[test]
    fn no_path_runs_in_a_fuller_round_than_its_control() {
        let path = |(from, to)| PathId { transport: Transport::Tcp, from, to };
        let counts = (2..12).chain([64]);
        for (count, seed) in counts.flat_map(|count| (0..20).map(move |seed| (count, seed))) {
            fastrand::seed(seed);
            let mut paths =
                Vec::from_iter(all_pairs(&Vec::from_iter(0..count)).into_iter().map(path));
            fastrand::shuffle(&mut paths);
            let controls = paths.split_off(paths.len() - paths.len().div_ceil(6));
            let rounds = pack_beside(paths.clone(), &controls, count);
            for round in &rounds {
                let turns = round.turns();
                assert!(controls.contains(&round.control) && turns[0].contains(&round.control));
                for turn in &turns {
                    let hosts: BTreeSet<_> = turn.iter().flat_map(|it| [it.from, it.to]).collect();
                    assert_eq!((hosts.len(), turn.len()), (2 * turn.len(), turns[0].len()));
                }
            }
            // Even if all but the controls are slow, the turns grow with the hosts. Among few hosts, a control leaves room for one path.
            let turns: usize = rounds.iter().map(|it| it.turns().len()).sum();
            assert!(turns <= 4 * count.max(8), "{turns} turns among {count} hosts");
            let mut measured = Vec::from_iter(rounds.into_iter().flat_map(|it| it.paths));
            measured.sort();
            paths.sort();
            assert_eq!(measured, paths);
        }
    }
}
