//! The watched paths, and which of them is measured when. This does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::judge::Judge;
use crate::ctl::survey::measure::{Effort, Figures, down_in_map};
use crate::ctl::survey::targets::{NetworkKind, Target};
use crate::ctl::survey::{PINGS, usual_latency};
use crate::probe::{FLOWS, Fault, Loss, Slots, Verdict};

/// All glances together send at most this many pings a second.
const GLANCE_RATE: f64 = 300.0;

/// A path gets a glance this often, with as many pings as the rate allows. Where that would be too few for a connection
/// to be worth its handshake, the glances become rarer instead.
const GLANCE_PERIOD: Duration = Duration::from_secs(20);
const PINGS_PER_FLOW: usize = 16;

/// A look begins at most this often. One at a path that does not connect sends next to nothing, and gives most of that back.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const LOOK_REFUND: Duration = Duration::from_secs(4);

/// One path's looks are this far apart, so that a hiccup cannot confirm itself.
const LOOK_PAUSE: Duration = Duration::from_secs(10);

/// A path that is in no doubt gets a look this often if there is time, since a glance sees neither the MTU of the way back nor a slow port.
const ROUTINE_PERIOD: Duration = Duration::from_secs(60);

/// Such paths get one look of this many, even while faults elsewhere want them all.
const ROUTINE_SHARE: u64 = 4;

const LOOK: Effort = Effort { flows: FLOWS, pings: *PINGS.end(), is_thorough: true };

pub(super) struct Path {
    pub(super) target: Target,
    pub(super) judge: Judge,
    /// The figures of the latest measurement, and when it ended.
    pub(super) latest: Option<(Figures, SystemTime)>,
    /// The packets of all measurements.
    pub(super) totals: Loss,
    next_glance: Instant,
    looked_at: Option<Instant>,
    is_being_measured: bool,
}

/// A measurement that is due.
pub(super) struct Probe {
    pub(super) target: Target,
    pub(super) effort: Effort,
    pub(super) slots: Slots,
}

#[derive(Default)]
pub(super) struct Paths {
    by_id: BTreeMap<(u32, NetworkKind), Path>,
    slots: HashMap<Option<IpAddr>, Slots>,
    /// The usual latency on each network, as of the latest look.
    usual: [Option<f64>; 2],
    next_look: Option<Instant>,
    looks: u64,
}

/// Returns the effort and the period of each glance, for this many paths.
fn glances(paths: usize) -> (Effort, Duration) {
    let affordable = GLANCE_RATE * GLANCE_PERIOD.as_secs_f64() / paths.max(1) as f64;
    let flows = (affordable as usize / PINGS_PER_FLOW).clamp(1, FLOWS.into());
    let effort = Effort { flows: flows as u16, pings: flows * PINGS_PER_FLOW, is_thorough: false };
    (
        effort,
        GLANCE_PERIOD.max(Duration::from_secs_f64((paths * effort.pings) as f64 / GLANCE_RATE)),
    )
}

impl Path {
    /// Makes a change to the judge. Returns the line for the log, if the verdict has changed to anything but a first `ok`.
    fn judge_by(
        &mut self,
        fault: Option<&Fault>,
        change: impl FnOnce(&mut Judge),
    ) -> Option<String> {
        let before = self.judge.verdict.unwrap_or(Verdict::Ok);
        change(&mut self.judge);
        let verdict = self.judge.verdict.filter(|it| *it != before)?;
        let Target { osd, host, network, .. } = &self.target;
        let host = host.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        let detail = fault.map(|it| format!(": {}", it.detail)).unwrap_or_default();
        Some(format!(
            "osd.{osd}{host} is {verdict} on the {} network, and was {before}{detail}",
            network.name()
        ))
    }
}

impl Paths {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Path> {
        self.by_id.values()
    }

    /// Takes the targets of a new map. Returns the lines for the log.
    pub(super) fn follow(&mut self, targets: Vec<Target>, now: Instant) -> Vec<String> {
        let (mut old, mut changes) = (std::mem::take(&mut self.by_id), Vec::new());
        // The first glances of new paths, and of those that are back, come as soon as the rate allows.
        let step = Duration::from_secs_f64(glances(targets.len()).0.pings as f64 / GLANCE_RATE);
        let mut first_glances = (0..).map(|count| now + step * count);
        for target in targets {
            let id = (target.osd, target.network);
            let (judge, latest, totals, looked_at, is_being_measured) = Default::default();
            let kept = old.remove(&id);
            let is_news = kept
                .as_ref()
                .is_none_or(|it| (it.target.addr, it.target.is_up) != (target.addr, target.is_up));
            let new = || Path {
                target: target.clone(),
                judge,
                latest,
                totals,
                next_glance: now,
                looked_at,
                is_being_measured,
            };
            let mut path = kept.unwrap_or_else(new);
            path.target = target;
            if !path.target.is_up {
                path.latest = None;
                changes.extend(path.judge_by(Some(&down_in_map()), Judge::handle_down));
            } else if is_news {
                path.next_glance = first_glances.next().unwrap_or(now);
            }
            self.by_id.insert(id, path);
        }
        let mut old_slots = std::mem::take(&mut self.slots);
        for ip in self.by_id.values().map(|path| path.target.ip()) {
            self.slots.entry(ip).or_insert_with(|| old_slots.remove(&ip).unwrap_or_default());
        }
        changes
    }

    /// Returns the measurements that should begin now. Each must be [finished](Self::finish).
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<Probe> {
        let (glance, period) = glances(self.by_id.len());
        let is_free = |path: &&mut Path| path.target.is_up && !path.is_being_measured;
        let begin = |path: &mut Path, effort| {
            path.is_being_measured = true;
            Probe {
                target: path.target.clone(),
                effort,
                slots: self.slots[&path.target.ip()].clone(),
            }
        };
        let mut due = Vec::new();
        if self.next_look.is_none_or(|at| now >= at) {
            let wants_look = |path: &&mut Path| {
                let pause = if path.judge.is_in_doubt() { LOOK_PAUSE } else { ROUTINE_PERIOD };
                path.looked_at.is_none_or(|at| now >= at + pause)
            };
            let candidates = self.by_id.values_mut().filter(is_free).filter(wants_look);
            // Confirming a fault comes first, so that a fault on many paths is reported as soon as one on a single path.
            let is_routines_turn = self.looks.is_multiple_of(ROUTINE_SHARE);
            let rank = |Path { judge, looked_at, .. }: &Path| {
                (judge.is_in_doubt() == is_routines_turn, !judge.is_accused(), *looked_at)
            };
            if let Some(path) = candidates.min_by_key(|path| rank(path)) {
                due.push(begin(path, LOOK));
                self.looks += 1;
                self.next_look = Some(now + LOOK_INTERVAL);
            }
        }
        for path in self.by_id.values_mut().filter(is_free).filter(|path| now >= path.next_glance) {
            // A path keeps its place in the period, even after this process has been stopped for a while.
            let late = Duration::from_secs_f64(
                (now - path.next_glance).as_secs_f64() % period.as_secs_f64(),
            );
            let is_on_time = now - path.next_glance < LOOK_PAUSE;
            path.next_glance = now + period - late;
            due.extend(is_on_time.then(|| begin(path, glance)));
        }
        due
    }

    /// Takes the outcome of a measurement, or `None` if it says nothing about its path. Returns a line for the log.
    pub(super) fn finish(
        &mut self,
        probe: &Probe,
        outcome: Option<(Figures, Option<Fault>)>,
        now: Instant,
    ) -> Option<String> {
        let Probe { target, effort, .. } = probe;
        if effort.is_thorough {
            let of_network = self.iter().filter(|path| path.target.network == target.network);
            self.usual[target.network as usize] =
                usual_latency(of_network.filter_map(|it| it.latest.as_ref()?.0.latency));
            if outcome.as_ref().is_none_or(|(figures, _)| figures.mode.is_none()) {
                self.next_look = self.next_look.map(|at| at.checked_sub(LOOK_REFUND).unwrap_or(at));
            }
        }
        let path = self.by_id.get_mut(&(target.osd, target.network))?;
        path.is_being_measured = false;
        path.looked_at = effort.is_thorough.then_some(now).or(path.looked_at);
        // The OSD may have gone down or moved meanwhile.
        let (figures, fault) =
            outcome.filter(|_| path.target.is_up && path.target.addr == target.addr)?;
        let fault = fault.or_else(|| figures.latency?.fault(self.usual[target.network as usize]?));
        let loss = figures.loss.unwrap_or_default();
        (path.totals, path.latest) = (path.totals.merge(loss), Some((figures, SystemTime::now())));
        let change = path.judge_by(fault.as_ref(), |judge| match effort.is_thorough {
            true => judge.handle_look(Fault::verdict_of(fault.as_ref()), now),
            false => judge.handle_glance(fault.is_none() && loss.lost == 0),
        });
        // The other OSDs at that address have the same port.
        if change.is_some() && fault.is_some() {
            self.by_id
                .values_mut()
                .filter(|it| it.target.ip() == target.ip())
                .for_each(|it| it.judge.suspect());
        }
        change
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// OSDs on hosts of ten.
    fn targets(count: u32) -> Vec<Target> {
        let target = |osd: u32| {
            let addr = format!("198.18.0.{}:{}", osd / 10, 6800 + osd % 10).parse().ok();
            Target { osd, network: NetworkKind::Public, host: None, addr, is_up: true }
        };
        (0..count).map(target).collect()
    }

    /// Watches for this many seconds. Returns the pings in each second, and the log with its seconds.
    fn watch(
        count: u32,
        seconds: u32,
        loses: impl Fn(&Probe, u32) -> bool,
    ) -> (Vec<usize>, Vec<(u32, String)>) {
        let (mut paths, start) = (Paths::default(), Instant::now());
        let (mut pings, mut log) = (vec![0; seconds as usize], Vec::new());
        paths.follow(targets(count), start);
        for second in 0..seconds {
            let now = start + Duration::from_secs(second.into());
            for probe in paths.take_due(now) {
                pings[second as usize] += probe.effort.pings;
                let fault = loses(&probe, second).then(|| Fault::new(Verdict::Lossy, "some"));
                let figures = Figures { mode: Some(osd_net::Mode::Crc), ..Figures::default() };
                log.extend(
                    paths.finish(&probe, Some((figures, fault)), now).map(|line| (second, line)),
                );
            }
        }
        assert!(paths.iter().all(|path| path.judge.verdict.is_some()));
        (pings, log)
    }

    #[test]
    fn the_load_is_bounded_for_any_cluster_and_any_faults() {
        for (count, bad) in [(1, 0), (12, 0), (100, 30), (2000, 0), (2000, 20)] {
            let (pings, log) = watch(count, 600, |probe, _| probe.target.osd < bad);
            let most = pings.windows(20).map(|it| it.iter().sum::<usize>() / 20).max().unwrap();
            // That is 300 of the glances and of the looks, and one glance that a look has delayed.
            assert!(most <= 640, "{count} OSDs get {most} pings a second");
            assert_eq!(log.len(), bad as usize);
        }
    }

    #[test]
    fn a_fault_is_reported_within_a_minute_and_cleared_within_another() {
        let (_, log) =
            watch(100, 600, |probe, second| probe.target.osd == 57 && (200..400).contains(&second));
        let [(found_at, found), (cleared_at, cleared)] = &log[..] else { panic!("{log:?}") };
        assert_eq!(found, "osd.57 is lossy on the public network, and was ok: some");
        assert_eq!(cleared, "osd.57 is ok on the public network, and was lossy");
        assert!((200..260).contains(found_at) && (400..460).contains(cleared_at), "{log:?}");
    }

    #[test]
    fn a_fault_on_every_path_is_reported_as_soon() {
        let (_, log) = watch(1000, 300, |_, second| second >= 200);
        assert!((200..240).contains(&log[0].0), "{log:?}");
    }

    #[test]
    fn lasting_faults_do_not_hide_one_that_only_a_look_sees() {
        let is_bad = |probe: &Probe, second| {
            probe.target.osd < 10
                || probe.target.osd == 19 && probe.effort.is_thorough && second >= 300
        };
        let (_, log) = watch(20, 600, is_bad);
        assert!(log.last().unwrap().1.starts_with("osd.19 is lossy"), "{log:?}");
    }

    #[test]
    fn the_paths_follow_the_map() {
        let (mut paths, now, mut targets) = (Paths::default(), Instant::now(), targets(12));
        paths.follow(targets.clone(), now);
        let probe = paths.take_due(now).remove(0);
        targets.truncate(3);
        targets[0].is_up = false;
        assert!(paths.follow(targets, now)[0].starts_with("osd.0 is unreachable"));
        assert_eq!(paths.finish(&probe, Some((Figures::default(), None)), now), None);
        assert_eq!((paths.iter().count(), paths.slots.len()), (3, 1));
        assert_eq!(paths.iter().next().unwrap().judge.verdict, Some(Verdict::Unreachable));
    }
}
