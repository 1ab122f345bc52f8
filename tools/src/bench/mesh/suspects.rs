//! Finds the fewest hosts and paths that explain the bad verdicts.

use std::collections::BTreeMap;

use super::paths::{PathId, Paths};
use super::protocol::Transport;
use crate::probe::{Fault, Verdict};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Subject {
    Host(usize),
    Path { from: usize, to: usize },
}

impl Subject {
    pub(super) fn covers(self, path: PathId) -> bool {
        match self {
            Self::Host(host) => path.touches(host),
            Self::Path { from, to } => (from, to) == (path.from, path.to),
        }
    }
}

pub(super) struct Suspect {
    pub(super) subject: Subject,
    /// This is `None` for a host that does not take part.
    pub(super) transport: Option<Transport>,
    pub(super) fault: Fault,
}

impl Suspect {
    /// RDMA runs over the same cables, so a suspect over TCP explains its faults too.
    pub(super) fn explains(&self, path: PathId) -> bool {
        self.subject.covers(path) && self.transport.is_none_or(|it| it <= path.transport)
    }
}

/// Names the hosts that are `absent`, then the hosts most of whose paths are bad, and then each bad
/// path that is left. `absent` has an entry for every host.
pub(super) fn find(paths: &Paths, absent: &[Option<Fault>]) -> Vec<Suspect> {
    let mut suspects = Vec::new();
    for (host, fault) in absent.iter().enumerate() {
        suspects.extend(fault.clone().map(|fault| Suspect {
            subject: Subject::Host(host),
            transport: None,
            fault,
        }));
    }
    for transport in Transport::ALL {
        let is_counted = |id: &PathId| {
            id.transport == transport && absent[id.from].is_none() && absent[id.to].is_none()
        };
        let counted: Vec<_> = paths
            .iter()
            .filter(|(id, _)| is_counted(id))
            .map(|(id, it)| (*id, it.fault.as_ref()))
            .collect();
        let mut candidates: Vec<_> =
            (0..absent.len()).filter(|host| is_mostly_bad(&counted, *host)).collect();
        let mut left: Vec<_> =
            counted.iter().filter_map(|(id, fault)| Some((*id, (*fault)?))).collect();
        left.retain(|(id, _)| !suspects.iter().any(|it| it.explains(*id)));

        let mut blame = |subject, fault: &Fault| {
            suspects.push(Suspect { subject, transport: Some(transport), fault: fault.clone() });
        };
        // Without one good path, no host is cleared, although the faults of the others would explain all of its own.
        if candidates.len() > 2
            && left.len() == counted.len()
            && left.iter().all(|(_, it)| it.verdict == Verdict::Slow)
        {
            for host in candidates.drain(..) {
                let own = left.iter().find(|(id, _)| id.from == host);
                own.into_iter().for_each(|(_, fault)| blame(Subject::Host(host), fault));
            }
            left.clear();
        }
        while let Some(host) = take_best(&mut candidates, &left) {
            let own: Vec<_> =
                left.extract_if(.., |(id, _)| id.touches(host)).map(|(_, fault)| fault).collect();
            most_common(&own).into_iter().for_each(|fault| blame(Subject::Host(host), fault));
        }
        left.iter()
            .for_each(|(id, fault)| blame(Subject::Path { from: id.from, to: id.to }, fault));
    }
    suspects
}

/// Returns whether several of the paths from a host are bad, and more than half. The paths to it
/// count in the same way, since a port may fail in one direction.
fn is_mostly_bad(paths: &[(PathId, Option<&Fault>)], host: usize) -> bool {
    let ends: [fn(&PathId) -> usize; 2] = [|id| id.from, |id| id.to];
    ends.iter().any(|end| {
        let own = || paths.iter().filter(|(id, _)| end(id) == host);
        let bad = own().filter(|(_, fault)| fault.is_some()).count();
        bad > 1 && 2 * bad > own().count()
    })
}

/// Removes and returns the candidate that explains the most paths, if that is more than one.
fn take_best(candidates: &mut Vec<usize>, unexplained: &[(PathId, &Fault)]) -> Option<usize> {
    let count = |host: &usize| unexplained.iter().filter(|(id, _)| id.touches(*host)).count();
    let (count, index) = candidates.iter().map(count).zip(0..).max()?;
    (count > 1).then(|| candidates.remove(index))
}

/// Returns a fault with the most frequent verdict. Of two as frequent, it takes the worse.
fn most_common<'a>(faults: &[&'a Fault]) -> Option<&'a Fault> {
    let mut counts = BTreeMap::<Verdict, usize>::new();
    faults.iter().for_each(|fault| *counts.entry(fault.verdict).or_default() += 1);
    faults.iter().copied().max_by_key(|fault| (counts[&fault.verdict], fault.verdict))
}

#[cfg(test)]
mod tests {
    use super::Subject::{Host, Path};
    use super::*;
    use crate::bench::mesh::paths::Judged;
    use crate::bench::mesh::rounds::all_pairs;

    fn subjects(hosts: usize, is_bad: impl Fn(PathId) -> bool) -> Vec<Subject> {
        let mut paths = Paths::new();
        for (from, to) in all_pairs(&Vec::from_iter(0..hosts)) {
            for id in Transport::ALL.map(|transport| PathId { transport, from, to }) {
                let fault = is_bad(id).then(|| Fault::new(Verdict::Slow, ""));
                paths.insert(id, Judged { fault, ..Judged::default() });
            }
        }
        find(&paths, &vec![None; hosts]).iter().map(|it| it.subject).collect()
    }

    #[test]
    fn one_fault_has_one_suspect_in_a_mesh_of_any_size() {
        for hosts in 3..12 {
            assert_eq!(subjects(hosts, |_| false), []);
            assert_eq!(subjects(hosts, |it| it.touches(1)), [Host(1)]);
            assert_eq!(subjects(hosts, |it| it.to == 2), [Host(2)]);
            assert_eq!(
                subjects(hosts, |it| it.from == 0 && it.transport == Transport::Rdma),
                [Host(0)]
            );
            assert_eq!(subjects(hosts, |it| (it.from, it.to) == (2, 0)), [Path { from: 2, to: 0 }]);
        }
    }

    #[test]
    fn a_host_is_named_only_if_most_of_its_paths_are_bad() {
        let paths = [Path { from: 0, to: 1 }, Path { from: 0, to: 2 }];
        assert_eq!(subjects(8, |it| it.from == 0 && it.to < 3), paths);
        assert_eq!(subjects(2, |_| true), [Path { from: 0, to: 1 }, Path { from: 1, to: 0 }]);
        assert_eq!(subjects(3, |_| true), [Host(0), Host(1), Host(2)]);
        let several = subjects(8, |it| it.touches(6) || it.from == 3 || (it.from, it.to) == (0, 1));
        assert_eq!(several, [Host(6), Host(3), paths[0]]);
    }
}
