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
        let free = rounds.iter().position(|(is_busy, _)| !is_busy[path.from] && !is_busy[path.to]);
        let index = free.unwrap_or_else(|| {
            rounds.push((vec![false; hosts], Vec::new()));
            rounds.len() - 1
        });
        let (is_busy, round) = &mut rounds[index];
        (is_busy[path.from], is_busy[path.to]) = (true, true);
        round.push(path);
    }
    rounds.into_iter().map(|(_, round)| round).collect()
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
}
