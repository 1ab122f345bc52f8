//! Finds the fewest OSDs and hosts that explain the slow operations. It does no I/O.
//!
//! An operation waits for every OSD of its set. So an OSD is to blame if nearly all sets that have it are slow, while
//! some set without it is fast. Its partners are cleared by their other sets. Once a suspect is named, its sets
//! say nothing more about any other.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::bench::stats::{Evidence, Group, Kind};

/// A subject's speed is that of its fastest sets, as far as they have this share of its operations. The other sets may
/// have a slow OSD of their own.
const FASTEST_SHARE: f64 = 0.15;

/// A subject is slow if its operations take this many times as long as the others.
pub(super) const SLOW_FACTOR: f64 = 2.0;

/// With fewer operations than this, no time is judged.
const MIN_OPS: f64 = 3.0;

/// A subject has the blame for stalls if chance would give it so many once in this many runs.
const STALL_ODDS: f64 = 20.0;

/// It must also be in this share of them, since a pause or a hiccup of the client stalls some operations of every OSD.
const MIN_SHARE_OF_STALLS: f64 = 1.0 / 3.0;

/// What a run has found out about a pool. The fields are keys of a report.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::bench) struct Findings {
    pub(in crate::bench) suspects: Vec<Suspect>,
    /// Those that may be slow, and could be neither named nor cleared.
    pub(in crate::bench) unjudged: Vec<Suspect>,
}

/// An entry of the report. It has both names if the host has no other OSD in the pool, since then nothing tells the two apart.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::bench) struct Suspect {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::bench) osd: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::bench) host: Option<String>,
    pub(in crate::bench) detail: String,
}

/// One OSD, or a host with several.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Subject {
    pub(super) osds: Vec<u32>,
    /// This is set if the subject is all that its host has in the pool.
    host: Option<String>,
}

/// A subject whose operations were slow, perhaps only because they queued behind each other.
pub(super) struct Candidate {
    pub(super) subject: Subject,
    pub(super) kind: Kind,
    /// The mean seconds of its operations, and of the others.
    pub(super) seconds: (f64, f64),
    /// The busiest of the fast subjects of its size, to compare it with.
    pub(super) control: Vec<u32>,
}

pub(super) struct Inquiry {
    subjects: Vec<Subject>,
    /// The OSDs of the suspects so far.
    pub(super) named: BTreeSet<u32>,
}

/// The sets of one kind of operation that no suspect explains, fastest first.
struct Sets<'a> {
    sorted: Vec<(&'a [u32], &'a Group)>,
    /// The places in `sorted` of each OSD's sets.
    by_osd: BTreeMap<u32, Vec<usize>>,
    total: Group,
}

impl Subject {
    pub(super) fn is_in(&self, members: &[u32]) -> bool {
        self.osds.iter().any(|osd| members.contains(osd))
    }

    pub(super) fn accused(&self, detail: String) -> Suspect {
        Suspect {
            osd: self.osds.first().copied().filter(|_| self.osds.len() == 1),
            host: self.host.clone(),
            detail,
        }
    }
}

impl Inquiry {
    pub(super) fn new(evidence: &Evidence, host_of: impl Fn(u32) -> String) -> Self {
        let members = [Kind::Read, Kind::Write]
            .into_iter()
            .flat_map(|kind| evidence.groups(kind))
            .flat_map(|it| it.0);
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        BTreeSet::from_iter(members)
            .into_iter()
            .for_each(|osd| hosts.entry(host_of(*osd)).or_default().push(*osd));
        let (has_several, mut subjects) = (hosts.len() > 1, Vec::new());
        for (host, osds) in hosts {
            if osds.len() > 1 {
                subjects.extend(osds.iter().map(|osd| Subject { osds: vec![*osd], host: None }));
            }
            subjects.extend(has_several.then_some(Subject { osds, host: Some(host) }));
        }
        Self { subjects, named: BTreeSet::new() }
    }

    /// Takes a subject out of the inquiry, as a suspect or as cleared.
    pub(super) fn settle(&mut self, subject: &Subject, is_suspect: bool) {
        self.subjects
            .retain(|other| other != subject && !(is_suspect && other.is_in(&subject.osds)));
        self.named.extend(subject.osds.iter().filter(|_| is_suspect));
    }

    /// Returns the subjects that are in nearly every write. If one of them is slow, no write is fast.
    pub(super) fn blind_spots(&self, evidence: &Evidence) -> Vec<Subject> {
        let sets = self.sets(evidence, Kind::Write);
        let is_everywhere =
            |subject: &&Subject| sets.sum(subject).ops > sets.total.ops * (1.0 - FASTEST_SHARE);
        self.subjects
            .iter()
            .filter(|_| sets.total.ops >= MIN_OPS)
            .filter(is_everywhere)
            .cloned()
            .collect()
    }

    /// Returns the subject that is in far more of the stalled operations than of all, with its and their number.
    pub(super) fn find_staller(&self, evidence: &Evidence) -> Option<(Subject, f64, f64)> {
        let sets = [Kind::Read, Kind::Write].map(|kind| self.sets(evidence, kind));
        let all = sum(sets.iter().map(|it| &it.total));
        let judge = |subject: &Subject| {
            let own = sum(&sets.each_ref().map(|it| it.sum(subject)));
            // A write has more OSDs than a read, so each kind is compared with its own.
            let surprise: f64 = sets.iter().map(|it| surprise(&it.sum(subject), &it.total)).sum();
            let is_beyond_chance = surprise > (STALL_ODDS * self.subjects.len() as f64).ln();
            (is_beyond_chance && own.stalls >= MIN_SHARE_OF_STALLS * all.stalls)
                .then(|| (surprise, subject.clone(), own.stalls))
        };
        let mut found = Vec::from_iter(self.subjects.iter().filter_map(judge));
        found.sort_by(|a, b| b.0.total_cmp(&a.0));
        // The members of one stuck PG all have the same evidence, which then names none of them.
        let (surprise, subject, stalls) = found.first()?;
        let has_twin = found[1..]
            .iter()
            .any(|(other, twin, _)| other == surprise && !twin.is_in(&subject.osds));
        (!has_twin).then(|| (subject.clone(), *stalls, all.stalls))
    }

    /// Returns the slow subject that explains most. A fast set that it is in counts against it.
    pub(super) fn find_candidate(&self, evidence: &Evidence) -> Option<Candidate> {
        let best_of_kind = |kind| {
            let sets = self.sets(evidence, kind);
            let usual = sets.speed(0..sets.sorted.len(), sets.total.ops)?;
            let weight = |(_, it): (_, &Group)| {
                it.ops * (it.mean_seconds() / usual / SLOW_FACTOR.sqrt()).ln()
            };
            let explained = |subject| {
                sets.places(subject).into_iter().map(|it| weight(sets.sorted[it])).sum::<f64>()
            };
            let slow = self.subjects.iter().filter(|subject| sets.is_slow(subject));
            let (score, subject) =
                slow.map(|it| (explained(it), it)).max_by(|a, b| a.0.total_cmp(&b.0))?;
            let own = sets.sum(subject);
            let others = (sets.total.seconds - own.seconds) / (sets.total.ops - own.ops);
            let (seconds, control) = ((own.mean_seconds(), others), self.control(&sets, subject));
            Some((score, Candidate { subject: subject.clone(), kind, seconds, control }))
        };
        let found = [Kind::Read, Kind::Write].into_iter().filter_map(best_of_kind);
        found.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
    }

    fn control(&self, sets: &Sets<'_>, candidate: &Subject) -> Vec<u32> {
        let apart = |other: &Subject| {
            let places = sets.places(other).into_iter().map(|place| sets.sorted[place]);
            sum(places.filter(|(members, _)| !candidate.is_in(members)).map(|(_, group)| group))
        };
        let rank = |other: &&Subject| {
            let is_alike = (other.osds.len() > 1) == (candidate.osds.len() > 1);
            let ops = apart(other).ops as u64;
            (ops > 0, !sets.is_slow(other), is_alike, ops)
        };
        self.subjects.iter().max_by_key(rank).map(|it| it.osds.clone()).unwrap_or_default()
    }

    fn sets<'a>(&self, evidence: &'a Evidence, kind: Kind) -> Sets<'a> {
        let is_open =
            |(members, _): &(&[u32], _)| !members.iter().any(|osd| self.named.contains(osd));
        let mut sorted = Vec::from_iter(evidence.groups(kind).filter(is_open));
        sorted.sort_by(|a, b| a.1.mean_seconds().total_cmp(&b.1.mean_seconds()));
        let mut by_osd = BTreeMap::<_, Vec<_>>::new();
        for (place, (members, _)) in sorted.iter().enumerate() {
            members.iter().for_each(|osd| by_osd.entry(*osd).or_default().push(place));
        }
        Sets { total: sum(sorted.iter().map(|it| it.1)), sorted, by_osd }
    }
}

impl Sets<'_> {
    fn places(&self, subject: &Subject) -> BTreeSet<usize> {
        subject.osds.iter().filter_map(|osd| self.by_osd.get(osd)).flatten().copied().collect()
    }

    fn sum(&self, subject: &Subject) -> Group {
        sum(self.places(subject).into_iter().map(|place| self.sorted[place].1))
    }

    /// Returns the mean seconds of the set at which the fastest of these reach their share of `ops`.
    fn speed(&self, places: impl IntoIterator<Item = usize>, ops: f64) -> Option<f64> {
        let mut left = ops * FASTEST_SHARE;
        let reached = places.into_iter().map(|place| self.sorted[place].1).find(|group| {
            left -= group.ops;
            left <= 0.0
        });
        reached.filter(|_| ops >= MIN_OPS).map(Group::mean_seconds)
    }

    fn is_slow(&self, subject: &Subject) -> bool {
        let (own, ops) = (self.places(subject), self.sum(subject).ops);
        let others = (0..self.sorted.len()).filter(|place| !own.contains(place));
        let Some(limit) = self.speed(others, self.total.ops - ops).map(|it| it * SLOW_FACTOR)
        else {
            return false;
        };
        // A host is slow only if each of its OSDs is, also where it has none of the others beside it.
        let speed_alone = |osd: &u32| {
            let is_alone = |place: &&usize| {
                self.sorted[**place].0.iter().all(|it| it == osd || !subject.osds.contains(it))
            };
            let places = Vec::from_iter(self.by_osd.get(osd)?.iter().filter(is_alone).copied());
            self.speed(
                places.iter().copied(),
                sum(places.iter().map(|place| self.sorted[*place].1)).ops,
            )
        };
        let speeds = Vec::from_iter(subject.osds.iter().filter_map(speed_alone));
        speeds.len() >= subject.osds.len().min(2) && speeds.iter().all(|speed| *speed >= limit)
    }
}

/// Says how far the share of the stalls that are `own` is above its share of `all` operations, or below. By Chernoff's
/// bound, the chance of that is under e to the power of minus the distance.
fn surprise(own: &Group, all: &Group) -> f64 {
    if all.stalls <= 0.0 {
        return 0.0;
    }
    let (share, usual) = (own.stalls / all.stalls, own.ops / all.ops);
    let term =
        |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    (all.stalls * (term(share, usual) + term(1.0 - share, 1.0 - usual))).copysign(share - usual)
}

fn sum<'a>(groups: impl IntoIterator<Item = &'a Group>) -> Group {
    let mut sum = Group::default();
    groups.into_iter().for_each(|group| sum.add(group));
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cluster whose OSDs have their ids divided by `per_host` for their hosts.
    #[derive(Clone, Copy)]
    struct Shape {
        osds: u32,
        per_host: u32,
        size: usize,
        pgs: usize,
    }

    const SHAPES: [Shape; 5] = [
        Shape { osds: 4, per_host: 4, size: 2, pgs: 32 },
        Shape { osds: 4, per_host: 1, size: 3, pgs: 32 },
        Shape { osds: 6, per_host: 2, size: 2, pgs: 64 },
        Shape { osds: 24, per_host: 4, size: 3, pgs: 256 },
        Shape { osds: 1000, per_host: 10, size: 3, pgs: 16_384 },
    ];

    /// Gives each PG random OSDs, on different hosts if there are several, and the operations that `group` makes.
    fn inquiry(
        shape: Shape,
        seed: u64,
        group: impl Fn(&[u32], f64) -> Group,
    ) -> (Inquiry, Evidence) {
        let (mut rng, mut evidence) = (fastrand::Rng::with_seed(seed), Evidence::default());
        let domain = if shape.per_host == shape.osds { 1 } else { shape.per_host };
        for _ in 0..shape.pgs {
            let mut chosen = BTreeMap::new();
            while chosen.len() < shape.size {
                let osd = rng.u32(..shape.osds);
                chosen.insert(osd / domain, osd);
            }
            let members = Vec::from_iter(chosen.into_values());
            evidence.add(Kind::Write, &members, &group(&members, 0.8 + 0.5 * rng.f64()));
        }
        (Inquiry::new(&evidence, |osd| (osd / shape.per_host).to_string()), evidence)
    }

    /// Returns the OSDs of each suspect, if these OSDs make their operations five times as slow.
    fn suspects(shape: Shape, seed: u64, slow: &[u32]) -> Vec<Vec<u32>> {
        let (mut inquiry, evidence) = inquiry(shape, seed, |members, noise| {
            let factor = if members.iter().any(|it| slow.contains(it)) { 5.0 } else { 1.0 };
            Group { ops: 100.0, seconds: factor * noise, stalls: 0.0 }
        });
        let mut found = Vec::new();
        while let Some(Candidate { subject, control, .. }) = inquiry.find_candidate(&evidence) {
            assert!(!control.is_empty() && !subject.is_in(&control));
            inquiry.settle(&subject, true);
            found.push(subject.osds);
        }
        found.sort();
        found
    }

    #[test]
    fn a_slow_osd_or_host_is_named_and_none_of_its_partners() {
        for (shape, seed) in SHAPES
            .into_iter()
            .flat_map(|it| (0..(4096 / it.pgs as u64).clamp(1, 20)).map(move |seed| (it, seed)))
        {
            assert_eq!(suspects(shape, seed, &[]), [[0; 0]; 0]);
            assert_eq!(suspects(shape, seed, &[1]), [[1]]);
            if shape.osds > 4 {
                let host = Vec::from_iter(0..shape.per_host);
                assert_eq!(suspects(shape, seed, &host), [&host[..]]);
                assert_eq!(suspects(shape, seed, &[0, 5]), [[0], [5]]);
            }
        }
    }

    #[test]
    fn stalls_name_an_osd_only_if_they_single_it_out() {
        let staller = |stalls: fn(&[u32]) -> bool| {
            let group = |members: &[u32], _| Group {
                ops: 1000.0,
                seconds: 1.0,
                stalls: if stalls(members) { 4.0 } else { 0.0 },
            };
            let (inquiry, evidence) = inquiry(SHAPES[2], 1, group);
            inquiry.find_staller(&evidence).map(|(subject, ..)| subject.osds)
        };
        assert_eq!(staller(|members| members.contains(&3)), Some(vec![3]));
        assert_eq!(staller(|members| members[0] < 2), Some(vec![0, 1]));
        for blameless in [|_: &[u32]| false, |_: &[u32]| true] {
            assert_eq!(staller(blameless), None);
        }
    }

    #[test]
    fn writes_that_stall_everywhere_name_nobody_beside_reads_that_do_not() {
        let (inquiry, mut evidence) =
            inquiry(SHAPES[1], 1, |_, _| Group { ops: 300.0, seconds: 1.0, stalls: 1.0 });
        (0..4).for_each(|osd| {
            evidence.add(Kind::Read, &[osd], &Group { ops: 6000.0, seconds: 1.0, stalls: 0.0 })
        });
        assert_eq!(inquiry.find_staller(&evidence), None);
    }

    #[test]
    fn writes_cannot_judge_a_host_that_is_in_all_of_them() {
        let is_blind = |shape| {
            let (inquiry, evidence) =
                inquiry(shape, 1, |_, seconds| Group { ops: 100.0, seconds, stalls: 0.0 });
            !inquiry.blind_spots(&evidence).is_empty()
        };
        assert!(
            is_blind(Shape { size: 3, ..SHAPES[2] })
                && !is_blind(SHAPES[2])
                && !is_blind(SHAPES[0])
        );
    }
}
