//! The leader's side of the protocol. It gives orders, collects their outcomes, and knows who is alive.

use std::time::{Duration, Instant, SystemTime};

use super::links::Queue;
use super::node::Node;
use super::protocol::{
    Body, DEAD_AFTER, Measurement, Order, Outcome, RESEND_INTERVAL, Status, Task,
};
use crate::probe::{Fault, Verdict};

/// A host that runs has answered within this time, even through another host.
const ANSWER_TIME: Duration = Duration::from_secs(4);

/// A measurement takes at most this much longer than `--seconds`, with all of its time limits.
const MAX_OVERRUN: Duration = Duration::from_secs(90);

pub(super) struct Dispatcher<'a> {
    node: &'a Node,
    statuses: &'a mut Queue<Status>,
    members: Vec<Member>,
    last_resend: Instant,
}

#[derive(Clone)]
struct Member {
    order: Order,
    /// The latest status, and when it came.
    latest: Option<(Status, Instant)>,
}

impl Member {
    fn is_alive(&self) -> bool {
        self.latest.as_ref().is_some_and(|(_, at)| at.elapsed() < DEAD_AFTER)
    }

    fn answer(&self) -> Option<&Status> {
        self.latest.as_ref().map(|(status, _)| status).filter(|it| it.serial == self.order.serial)
    }

    fn outcome(&self) -> Option<&Outcome> {
        self.answer()?.outcome.as_ref()
    }
}

impl<'a> Dispatcher<'a> {
    pub(super) fn new(node: &'a Node, statuses: &'a mut Queue<Status>) -> Self {
        node.links.dial_all();
        // The clock keeps the serial numbers rising if this host is started again.
        let serial = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let member = Member { order: Order { serial, task: Task::Wait }, latest: None };
        Self {
            node,
            statuses,
            members: vec![member; node.hosts.len()],
            last_resend: Instant::now(),
        }
    }

    pub(super) fn is_alive(&self, host: usize) -> bool {
        self.members[host].is_alive()
    }

    pub(super) fn live_hosts(&self) -> Vec<usize> {
        (0..self.members.len()).filter(|host| self.is_alive(*host)).collect()
    }

    pub(super) fn has_rdma(&self, host: usize) -> bool {
        self.members[host].latest.as_ref().is_some_and(|(status, _)| status.has_rdma)
    }

    /// Returns the bytes per second that the slower of two hosts' cards promises, if either is known.
    pub(super) fn link_rate(&self, hosts: [usize; 2]) -> Option<f64> {
        hosts
            .iter()
            .filter_map(|host| self.members[*host].latest.as_ref()?.0.link_rate)
            .reduce(f64::min)
    }

    /// Returns why a host is not taking part, if it is not.
    pub(super) fn absence(&self, host: usize) -> Option<Fault> {
        (!self.is_alive(host)).then(|| self.node.links.absence(host))
    }

    /// Waits until every host has come, or none has for `--wait`. `show` gets the hosts that are missing.
    pub(super) async fn gather(&mut self, mut show: impl FnMut(&[usize])) {
        let (node, start) = (self.node, Instant::now());
        self.run_until(|members| {
            let missing: Vec<_> =
                (0..members.len()).filter(|host| !members[*host].is_alive()).collect();
            show(&missing);
            missing.is_empty()
                || start.elapsed() > ANSWER_TIME
                    && node.links.latest_arrival().elapsed() > node.wait
        })
        .await;
    }

    /// Waits until each live host has answered or counts as dead.
    pub(super) async fn check_who_is_alive(&mut self) {
        self.live_hosts().into_iter().for_each(|host| self.order(host, Task::Wait));
        let start = Instant::now();
        let is_known = |member: &Member| member.answer().is_some() || !member.is_alive();
        self.run_until(|members| members.iter().all(is_known) || start.elapsed() > DEAD_AFTER)
            .await;
    }

    /// Has each of these hosts make its measurement, all at once, and returns the outcomes in order.
    pub(super) async fn measure(&mut self, round: &[(usize, Measurement)]) -> Vec<Outcome> {
        round.iter().for_each(|(host, measurement)| self.order(*host, Task::Measure(*measurement)));
        let deadline = Instant::now() + self.node.seconds + MAX_OVERRUN;
        let has_ended = |member: &Member| member.outcome().is_some() || !member.is_alive();
        self.run_until(|members| {
            round.iter().all(|(host, _)| has_ended(&members[*host])) || Instant::now() > deadline
        })
        .await;
        let no_result = || Err(Fault::new(Verdict::Unreachable, "the sender gave no result"));
        round
            .iter()
            .map(|(host, _)| self.members[*host].outcome().cloned().unwrap_or_else(no_result))
            .collect()
    }

    /// Tells the other hosts to exit. Those that pass orders on to others are told last.
    pub(super) async fn finish(&mut self, succeeded: bool) {
        let Node { me, links, .. } = self.node;
        let others = (0..self.members.len()).filter(|host| host != me);
        let (direct, indirect): (Vec<_>, Vec<_>) =
            others.partition(|host| links.is_in_direct_contact(*host));
        for hosts in [indirect, direct] {
            hosts.iter().for_each(|host| self.order(*host, Task::Finish { succeeded }));
            let start = Instant::now();
            let has_ended = |member: &Member| member.answer().is_some() || !member.is_alive();
            self.run_until(|members| {
                hosts.iter().all(|host| has_ended(&members[*host])) || start.elapsed() > ANSWER_TIME
            })
            .await;
        }
    }

    fn order(&mut self, host: usize, task: Task) {
        let order = &mut self.members[host].order;
        *order = Order { serial: order.serial + 1, task };
        self.node.links.send(host, Body::Order(*order));
    }

    /// Takes statuses and repeats the orders until `is_done`.
    async fn run_until(&mut self, mut is_done: impl FnMut(&[Member]) -> bool) {
        loop {
            if self.last_resend.elapsed() >= RESEND_INTERVAL {
                self.resend();
            }
            if is_done(&self.members) {
                return;
            }
            let next_resend = (self.last_resend + RESEND_INTERVAL).into();
            if let Ok(Some((host, status))) =
                tokio::time::timeout_at(next_resend, self.statuses.recv()).await
            {
                let member = &mut self.members[host];
                // A copy that another host has passed on may be older than the outcome that is here.
                let kept = member.answer().filter(|it| it.outcome.is_some()).cloned();
                member.latest = Some((kept.unwrap_or(status), Instant::now()));
            }
        }
    }

    fn resend(&mut self) {
        // The others are not to blame for the time in which this process did not run.
        let pause = self.last_resend.elapsed().saturating_sub(2 * RESEND_INTERVAL);
        self.last_resend = Instant::now();
        for (host, member) in self.members.iter_mut().enumerate() {
            member.latest.iter_mut().for_each(|(_, at)| *at = (*at + pause).min(self.last_resend));
            self.node.links.send(host, Body::Order(member.order));
        }
    }
}
