//! Names a run's suspects, and first gives each a second look.
//!
//! Under load, the queue forms at the OSD with the most PGs, whose operations are then slow although it is healthy. So
//! a candidate is loaded alone for a moment, in turn with a fast OSD or host, and both at one small depth.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::access::PoolAccess;
use super::suspects::{Candidate, Findings, Inquiry, SLOW_FACTOR, Subject};
use crate::bench::load::{Access, Blocks, Object, Patience, Phase, Source};
use crate::bench::stats::{Evidence, Group, Kind};
use crate::bench::workload::Workload;

/// This is deep enough to fill a slow port, and too shallow for an OSD's own queues to matter much.
const RETEST_DEPTH: u32 = 8;

/// A candidate and its control each get this many turns, so that a busy moment cannot decide.
const ROUNDS: usize = 3;

/// The length of a turn. At a fixed rate it is as long as two operations for each slot take, up to the limit.
const TURN: Duration = Duration::from_millis(200);
const LONGEST_TURN: Duration = Duration::from_secs(2);

/// The inquiry ends after it has cleared this many candidates, or named this many suspects.
const MAX_CLEARED: usize = 4;
const MAX_SUSPECTS: usize = 16;

/// Without a second look, a candidate must be this much slower than the run's own queue could make it.
const BEYOND_QUEUEING: f64 = 2.0;

pub(in crate::bench) struct Diagnosis<'a> {
    pub(in crate::bench) access: &'a PoolAccess,
    pub(in crate::bench) source: &'a Source,
    pub(in crate::bench) content: &'a Bytes,
    pub(in crate::bench) workload: &'a Workload,
    pub(in crate::bench) patience: &'a Patience,
    /// How many operations all hosts had in flight.
    pub(in crate::bench) total_depth: u32,
    /// A run that has had errors puts no more load on its cluster.
    pub(in crate::bench) may_load: bool,
}

impl Diagnosis<'_> {
    pub(in crate::bench) async fn run(&self, evidence: &Evidence) -> Findings {
        let (mut inquiry, mut findings) = (self.inquiry(evidence), Findings::default());
        while findings.suspects.len() < MAX_SUSPECTS
            && let Some((subject, own, all)) = inquiry.find_staller(evidence)
        {
            let detail = format!(
                "of {all} operations that stalled for over a second, {own} were waiting for it"
            );
            findings.suspects.push(subject.accused(detail));
            inquiry.settle(&subject, true);
        }
        self.try_candidates(&mut inquiry, evidence, false, &mut findings).await;
        let blind_spots = inquiry.blind_spots(evidence);
        if findings.suspects.is_empty() && !blind_spots.is_empty() {
            self.ask_the_primaries(evidence, &blind_spots, &mut findings).await;
        }
        findings
    }

    fn inquiry(&self, evidence: &Evidence) -> Inquiry {
        Inquiry::new(evidence, |osd| self.access.host_of(osd))
    }

    /// Judges the OSDs by requests that involve no replica, since the run's writes cannot judge these subjects.
    async fn ask_the_primaries(
        &self,
        evidence: &Evidence,
        blind_spots: &[Subject],
        findings: &mut Findings,
    ) {
        let echoes = self
            .load(self.objects(|_| true), Access::Echo, self.workload.depth, ROUNDS as u32)
            .await;
        let asked = Vec::from_iter(
            echoes.iter().flat_map(|it| it.groups(Kind::Read)).flat_map(|it| it.0).copied(),
        );
        let why =
            if echoes.is_some() { "it is the primary of none" } else { "the run has ended early" };
        let unjudged = blind_spots.iter().filter(|subject| !subject.is_in(&asked));
        findings
            .unjudged
            .extend(unjudged.map(|it| it.accused(format!("it is in nearly every PG, and {why}"))));
        self.try_candidates(
            &mut self.inquiry(evidence),
            &echoes.unwrap_or_default(),
            true,
            findings,
        )
        .await;
    }

    fn may_load(&self) -> bool {
        self.may_load && !self.patience.stop.is_set()
    }

    async fn try_candidates(
        &self,
        inquiry: &mut Inquiry,
        evidence: &Evidence,
        is_of_echoes: bool,
        findings: &mut Findings,
    ) {
        let mut not_named = 0;
        while not_named < MAX_CLEARED
            && findings.suspects.len() < MAX_SUSPECTS
            && let Some(candidate) = inquiry.find_candidate(evidence)
        {
            let (access, what) = match candidate.kind {
                _ if is_of_echoes => (Access::Echo, "requests that need no replica"),
                Kind::Read => (Access::Mix { read_percent: 100, verifies: false }, "reads"),
                Kind::Write => (Access::Mix { read_percent: 0, verifies: false }, "writes"),
            };
            let (own, others) = candidate.seconds;
            let finding = format!(
                "{what} took {} with it, and {} without",
                milliseconds(own),
                milliseconds(others)
            );
            let queueing = f64::from(self.total_depth.max(RETEST_DEPTH));
            let detail = match self.retest(inquiry, &candidate, access).await {
                Some(rounds) => confirmed(&rounds).map(|factor| {
                    format!("{finding}; loaded alone, it is {factor:.1} times as slow as another")
                }),
                None if own / others > BEYOND_QUEUEING * queueing => Some(finding),
                None => {
                    let detail = format!(
                        "{finding}; it may only be the busiest, since it could not be tried again"
                    );
                    findings.unjudged.push(candidate.subject.accused(detail));
                    None
                }
            };
            inquiry.settle(&candidate.subject, detail.is_some());
            not_named += usize::from(detail.is_none());
            findings.suspects.extend(detail.map(|detail| candidate.subject.accused(detail)));
        }
    }

    /// Returns the mean seconds of the candidate and of its control in each round, unless they cannot be measured.
    async fn retest(
        &self,
        inquiry: &Inquiry,
        candidate: &Candidate,
        access: Access,
    ) -> Option<Vec<[f64; 2]>> {
        let Candidate { subject, kind, control, .. } = candidate;
        let choose = |is_wanted: &dyn Fn(&[u32]) -> bool| {
            self.objects(|object| {
                let placement = self.access.placements.of(object);
                let members = placement.as_ref().map_or(&[][..], |it| &it.members[*kind]);
                is_wanted(members) && !members.iter().any(|osd| inquiry.named.contains(osd))
            })
        };
        let own = choose(&|members| subject.is_in(members));
        let others = choose(&|members| {
            !subject.is_in(members) && members.iter().any(|osd| control.contains(osd))
        });
        // An OSD runs one object's writes in turn, so neither may have fewer objects.
        let count = own.len().min(others.len());
        let (depth, mut rounds) =
            (RETEST_DEPTH.min(self.workload.depth).min(count as u32), Vec::new());
        let mean = async |objects: &[Arc<Object>]| {
            let mut all = Group::default();
            self.load(objects[..count].into(), access, depth, 1)
                .await?
                .groups(*kind)
                .for_each(|(_, group)| all.add(group));
            (all.ops > 0.0).then(|| all.mean_seconds())
        };
        for _ in 0..ROUNDS {
            rounds.push([mean(&own).await?, mean(&others).await?]);
        }
        Some(rounds)
    }

    /// Returns the run's objects of the largest size that have been written, and are wanted.
    fn objects(&self, is_wanted: impl Fn(&Object) -> bool) -> Vec<Arc<Object>> {
        self.source
            .blocks
            .lock()
            .largest()
            .0
            .iter()
            .filter(|it| it.may_exist() && is_wanted(it))
            .cloned()
            .collect()
    }

    /// Loads these objects for some turns, never at more than the run's own depth and rate.
    async fn load(
        &self,
        objects: Vec<Arc<Object>>,
        access: Access,
        depth: u32,
        turns: u32,
    ) -> Option<Evidence> {
        if objects.is_empty() || !self.may_load() {
            return None;
        }
        let at_rate = self
            .workload
            .rate
            .map(|rate| Duration::from_secs_f64(2.0 * f64::from(RETEST_DEPTH) / rate));
        let (size, mut workload) = (self.source.blocks.lock().largest().1, self.workload.clone());
        (workload.size, workload.bssplit, workload.depth, workload.verify) =
            (size, None, depth, false);
        (workload.ops, workload.seconds) =
            (None, at_rate.unwrap_or(TURN).clamp(TURN, LONGEST_TURN) * turns);
        workload.interval = Some(Duration::ZERO);
        let source =
            self.source.with_blocks(Blocks::new(&workload, vec![objects], self.content, false));
        let phase = Phase {
            workload: &workload,
            access,
            patience: self.patience,
            label: "operations to find suspects",
        };
        let stats = phase.run(&[source.into()]).await;
        (stats.total().errors() == 0 && self.may_load()).then_some(stats.evidence)
    }
}

/// Returns how many times as slow a candidate is as its control, if that holds overall and in most rounds.
fn confirmed(rounds: &[[f64; 2]]) -> Option<f64> {
    let [own, control] = [0, 1].map(|side| rounds.iter().map(|round| round[side]).sum::<f64>());
    let slower =
        rounds.iter().filter(|[own, control]| *own >= control * SLOW_FACTOR.sqrt()).count();
    (own >= control * SLOW_FACTOR && 2 * slower > rounds.len()).then(|| own / control)
}

fn milliseconds(seconds: f64) -> String {
    format!("{:.*} ms", if seconds < 0.01 { 2 } else { 0 }, seconds * 1e3)
}
