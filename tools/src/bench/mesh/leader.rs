//! Decides what is measured: every path once, the doubtful ones again, and then all hosts to one.

use super::dispatcher::Dispatcher;
use super::node::Node;
use super::paths::{Attempt, Measurements, PathId, Paths, Usual};
use super::protocol::{MAX_ATTEMPTS, Measurement, Outcome, Purpose, Transport};
use super::report::{AllToOne, Report};
use super::rounds::{ControlledRound, all_pairs, pack, pack_beside};
use super::suspects::{self, Subject, Suspect};
use crate::bench::progress::StepProgress;
use crate::bench::stop::StopFlag;
use crate::probe::{Fault, Verdict, mib};

/// This many of a suspect host's paths are measured again. They share that host, so each takes a round.
const RETESTS_PER_HOST: usize = 3;

/// The all-to-one round has collapsed below this share of one path's throughput.
const COLLAPSED_SHARE: f64 = 1.0 / 3.0;

struct Leader<'a> {
    node: &'a Node,
    dispatcher: Dispatcher<'a>,
    measurements: Measurements,
    all_to_one: Vec<AllToOne>,
    progress: StepProgress,
}

/// Runs the mesh, and tells the other hosts to exit. If it is stopped, the report has what was measured.
pub(super) async fn lead<'a>(
    node: &'a Node,
    dispatcher: Dispatcher<'a>,
    stop: &StopFlag,
) -> Report {
    let (measurements, progress) = (Measurements::default(), StepProgress::new());
    let mut leader = Leader { node, dispatcher, measurements, all_to_one: Vec::new(), progress };
    let was_interrupted = tokio::select! {
        () = leader.run() => false,
        () = stop.wait() => true,
    };
    let report = leader.report(was_interrupted);
    leader.dispatcher.finish(report.suspects.is_empty() && !was_interrupted).await;
    report
}

impl Leader<'_> {
    async fn run(&mut self) {
        let (hosts, progress) = (&self.node.hosts, &mut self.progress);
        let show = |missing: &[usize]| {
            let names: Vec<_> = missing.iter().take(3).map(|host| &*hosts[*host].name).collect();
            let more = if missing.len() > names.len() { " and more" } else { "" };
            let text = format!("hosts have come; waiting for {}{more}", names.join(", "));
            progress.show(hosts.len() - missing.len(), hosts.len(), &text);
        };
        self.dispatcher.gather(show).await;
        // Each step adds an attempt to some path, and their number is limited, so the loop ends.
        loop {
            let paths = self.measurements.judge();
            let (unmeasured, doubtful) = (self.unmeasured(&paths), self.doubtful(&paths));
            match (&unmeasured[..], &doubtful[..]) {
                ([], []) => break,
                ([], _) => self.retest(doubtful, &paths).await,
                _ => self.measure_first(unmeasured).await,
            }
            self.dispatcher.check_who_is_alive().await;
        }
        for transport in Transport::ALL {
            let outcome = self.measure_all_to_one(transport).await;
            self.all_to_one.extend(outcome);
        }
        self.dispatcher.check_who_is_alive().await;
    }

    fn absent(&self) -> Vec<Option<Fault>> {
        (0..self.node.hosts.len()).map(|host| self.dispatcher.absence(host)).collect()
    }

    fn is_between_live_hosts(&self, path: PathId) -> bool {
        self.dispatcher.is_alive(path.from) && self.dispatcher.is_alive(path.to)
    }

    /// Returns the paths that have had no attempt. One over RDMA waits until TCP has got through.
    fn unmeasured(&self, paths: &Paths) -> Vec<PathId> {
        let live = self.dispatcher.live_hosts();
        let with_rdma = live.iter().filter(|host| self.dispatcher.has_rdma(**host)).count();
        // Where most hosts have RDMA, one that lacks it is at fault.
        let all_need_rdma = self.node.requires_rdma || 2 * with_rdma > live.len();
        let needs_rdma =
            |host| !self.node.is_tcp_only && (all_need_rdma || self.dispatcher.has_rdma(host));
        let next = |(from, to)| {
            let [tcp, rdma] = Transport::ALL.map(|transport| PathId { transport, from, to });
            let Some(over_tcp) = paths.get(&tcp) else { return Some(tcp) };
            let is_due = over_tcp.sample.is_some() && needs_rdma(from) && needs_rdma(to);
            (is_due && !paths.contains_key(&rdma)).then_some(rdma)
        };
        all_pairs(&live).into_iter().filter_map(next).collect()
    }

    /// Returns the paths to measure again. A few bad paths are enough to confirm a suspect host.
    fn doubtful(&self, paths: &Paths) -> Vec<PathId> {
        let open =
            paths.iter().filter(|(id, path)| path.needs_retest && self.is_between_live_hosts(**id));
        let mut open: Vec<_> = open.map(|(id, _)| *id).collect();
        open.sort_by_key(|id| std::cmp::Reverse((paths[id].fault.is_some(), paths[id].attempts)));
        let mut chosen = Vec::new();
        for suspect in suspects::find(paths, &self.absent()) {
            if let Subject::Host(_) = suspect.subject {
                let confirmed = paths.iter().filter(|(id, path)| {
                    suspect.explains(**id) && path.fault.is_some() && !path.needs_retest
                });
                let wanted = RETESTS_PER_HOST.saturating_sub(confirmed.count());
                let own: Vec<_> = open.extract_if(.., |id| suspect.explains(*id)).collect();
                chosen.extend(own.into_iter().take(wanted));
            }
        }
        [chosen, open].concat()
    }

    async fn measure_first(&mut self, paths: Vec<PathId>) {
        let what = format!("rounds over {}", paths[0].transport.name());
        let rounds = pack(paths, self.node.hosts.len());
        for (index, round) in rounds.iter().enumerate() {
            self.progress.show(index, rounds.len(), &what);
            let outcomes = self.measure_live(round, Purpose::First).await;
            self.record(outcomes, 1.0);
        }
    }

    /// Measures doubtful paths again, beside a control: a usual path that shows whether the hosts have become busy.
    async fn retest(&mut self, doubtful: Vec<PathId>, paths: &Paths) {
        let transport = doubtful[0].transport;
        let usual = Usual::of(paths, transport).bytes_per_sec;
        let as_fast = paths.iter().filter(|(id, path)| {
            id.transport == transport
                && path.fault.is_none()
                && path.sample.is_some_and(|it| it.bytes_per_sec >= usual)
                && self.is_between_live_hosts(**id)
        });
        let controls = Vec::from_iter(as_fast.map(|(id, _)| *id));
        // A control takes the place of a path, so only an attempt that can decide on `slow` gets one.
        let needs_control = |id: &PathId| {
            let is_slow = Fault::verdict_of(paths[id].fault.as_ref()) == Verdict::Slow;
            !controls.is_empty() && (is_slow || paths[id].attempts + 1 == MAX_ATTEMPTS)
        };
        let (controlled, others): (Vec<_>, Vec<_>) =
            doubtful.into_iter().filter(|id| id.transport == transport).partition(needs_control);
        let hosts = self.node.hosts.len();
        let (plain, controlled) = (pack(others, hosts), pack_beside(controlled, &controls, hosts));
        let count = plain.len() + controlled.len();
        let what = "rounds that look at doubtful paths again";
        for (index, round) in plain.iter().enumerate() {
            self.progress.show(index, count, what);
            let outcomes = self.measure_live(round, Purpose::Retest).await;
            self.record(outcomes, 1.0);
        }
        for (index, round) in controlled.iter().enumerate() {
            self.progress.show(plain.len() + index, count, what);
            self.measure_with_control(round, usual).await;
        }
    }

    /// Measures a round, and lowers its bar by as much as its control falls short of the `usual` throughput.
    async fn measure_with_control(&mut self, round: &ControlledRound, usual: f64) {
        let mut outcomes = Vec::new();
        for turn in round.turns() {
            outcomes.extend(self.measure_live(&turn, Purpose::Retest).await);
        }
        let control = outcomes.iter().position(|(path, _)| *path == round.control);
        let sample = control.and_then(|index| outcomes.remove(index).1.ok());
        self.record(outcomes, sample.map_or(1.0, |it| (it.bytes_per_sec / usual).min(1.0)));
    }

    fn record(&mut self, outcomes: Vec<(PathId, Outcome)>, allowance: f64) {
        for (path, outcome) in outcomes {
            let link_rate = self.dispatcher.link_rate([path.from, path.to]);
            self.measurements.add(path, Attempt { outcome, allowance, link_rate });
        }
    }

    /// Measures those paths of a round whose hosts are still alive.
    async fn measure_live(&mut self, round: &[PathId], purpose: Purpose) -> Vec<(PathId, Outcome)> {
        let live: Vec<_> =
            round.iter().copied().filter(|path| self.is_between_live_hosts(*path)).collect();
        let outcomes = self.measure(&live, purpose).await;
        live.into_iter().zip(outcomes).collect()
    }

    async fn measure(&mut self, round: &[PathId], purpose: Purpose) -> Vec<Outcome> {
        let order =
            |&PathId { transport, from, to }| (from, Measurement { to, transport, purpose });
        self.dispatcher.measure(&round.iter().map(order).collect::<Vec<_>>()).await
    }

    /// Has all hosts send to the one with the most good paths. Returns `None` without two senders.
    async fn measure_all_to_one(&mut self, transport: Transport) -> Option<AllToOne> {
        let paths = self.measurements.judge();
        let good_paths_to = |to| {
            let good = paths.iter().filter(|(id, path)| {
                (id.transport, id.to) == (transport, to) && path.fault.is_none()
            });
            good.map(|(id, _)| *id).filter(|id| self.is_between_live_hosts(*id)).collect::<Vec<_>>()
        };
        let round = (0..self.node.hosts.len()).rev().map(good_paths_to).max_by_key(Vec::len)?;
        let (to, senders) = (round.get(1)?.to, round.len());
        let mut result = None;
        for attempt in 0..MAX_ATTEMPTS {
            self.progress.show(
                attempt,
                attempt + 1,
                &format!("rounds of all to one over {}", transport.name()),
            );
            let outcomes = self.measure(&round, Purpose::AllToOne).await;
            let samples = || outcomes.iter().flatten();
            let bytes_per_sec = samples().map(|it| it.bytes_per_sec).sum();
            let alone = paths[&round[0]].sample?.bytes_per_sec;
            let mut fault = collapse(bytes_per_sec, alone, &outcomes);
            if fault.is_some() {
                // The hosts may have become busy since that path was measured.
                let again = self.measure(&round[..1], Purpose::AllToOne).await.pop()?;
                fault =
                    collapse(bytes_per_sec, again.map_or(0.0, |it| it.bytes_per_sec), &outcomes);
            }
            let retransmits = samples().filter_map(|it| it.retransmits).reduce(u64::saturating_add);
            let latest = result.insert(AllToOne {
                transport,
                to,
                senders,
                bytes_per_sec,
                retransmits,
                fault,
            });
            self.dispatcher.check_who_is_alive().await;
            if !round.iter().all(|path| self.is_between_live_hosts(*path)) {
                return None;
            } else if latest.fault.is_none() {
                break;
            }
        }
        result
    }

    /// Blames this host if it has lost all of several others, unless those plainly do not run a mesh.
    fn own_isolation(&self, absent: &[Option<Fault>]) -> Option<Fault> {
        let others = || (0..absent.len()).filter(|host| *host != self.node.me);
        let faults: Vec<_> = others().map(|host| absent[host].as_ref()).collect::<Option<_>>()?;
        if faults.len() < 2 || others().any(|host| self.node.links.is_not_running(host)) {
            return None;
        }
        Some(match faults.iter().find(|fault| fault.verdict == Verdict::Refused) {
            Some(fault) => {
                Fault::new(Verdict::Refused, format!("no other host accepts it; {}", fault.detail))
            }
            None => {
                Fault::new(Verdict::Unreachable, "no other host answers it, so it may be cut off")
            }
        })
    }

    fn report(&mut self, was_interrupted: bool) -> Report {
        self.progress.clear();
        let (node, absent, mut paths) = (self.node, self.absent(), self.measurements.judge());
        // An absent host is to blame for each of its paths that has no figures. Nothing is known of
        // those between two absent hosts.
        for (from, to) in all_pairs(&Vec::from_iter(0..node.hosts.len())) {
            let Some(fault) = absent[from].as_ref().xor(absent[to].as_ref()) else { continue };
            paths.entry(PathId { transport: Transport::Tcp, from, to }).or_default();
            for transport in Transport::ALL {
                let path = paths.get_mut(&PathId { transport, from, to });
                path.into_iter()
                    .filter(|it| it.sample.is_none())
                    .for_each(|it| it.fault = Some(fault.clone()));
            }
        }

        let mut suspects = suspects::find(&paths, &absent);
        if let Some(fault) = self.own_isolation(&absent) {
            suspects = vec![Suspect { subject: Subject::Host(node.me), transport: None, fault }];
        }
        for AllToOne { transport, to, fault, .. } in &self.all_to_one {
            let subject = Subject::Host(*to);
            let fault = fault.clone().filter(|_| suspects.iter().all(|it| it.subject != subject));
            suspects.extend(fault.map(|fault| Suspect {
                subject,
                transport: Some(*transport),
                fault,
            }));
        }
        let has_rdma_paths = paths.keys().any(|id| id.transport == Transport::Rdma);
        // The rest of the stack's reason is advice for a daemon.
        let cause = node.why_no_rdma.as_ref().and_then(|why| why.split(": ").next());
        let why_no_rdma = cause.unwrap_or("no other host could be reached with it").into();
        Report {
            hosts: node.hosts.iter().map(|host| host.name.clone()).collect(),
            seconds: node.seconds,
            paths,
            all_to_one: std::mem::take(&mut self.all_to_one),
            suspects,
            why_no_rdma: (!has_rdma_paths && !node.is_tcp_only).then_some(why_no_rdma),
            was_interrupted,
        }
    }
}

/// Judges an all-to-one round, in which the senders together should reach what one does `alone`.
fn collapse(together: f64, alone: f64, outcomes: &[Outcome]) -> Option<Fault> {
    if let Some(fault) = outcomes.iter().find_map(|it| it.as_ref().err()) {
        return Some(Fault::new(
            Verdict::Lossy,
            format!("when all send to it, one fails: {}", fault.detail),
        ));
    }
    (together < alone * COLLAPSED_SHARE).then(|| {
        let (together, alone) = (mib(together), mib(alone));
        let detail = format!(
            "it gets {together} MiB/s when all send to it, and {alone} from one: check flow control"
        );
        Fault::new(Verdict::Slow, detail)
    })
}
