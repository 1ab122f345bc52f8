//! Carries out the leader's orders, and decides who the leader is: the earliest host of the list that
//! has sent an order lately.

use std::pin::Pin;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use tokio::sync::watch;

use super::links::Queue;
use super::measure::measure;
use super::node::Node;
use super::protocol::{
    self, Body, DEAD_AFTER, MAX_ATTEMPTS, Order, Outcome, RESEND_INTERVAL, Status, Task,
};
use crate::output::print_note;

/// Each earlier host that is connected gets this long to take the lead first.
const TURN: Duration = Duration::from_secs(2);

/// Every earlier host gets this long, since this host is not connected to all that run.
const SHORT_TURN: Duration = Duration::from_millis(250);

pub(super) struct Follower<'a> {
    node: &'a Node,
    /// The leader, and when its latest order came.
    leader: watch::Sender<Option<(usize, Instant)>>,
}

impl<'a> Follower<'a> {
    pub(super) fn new(node: &'a Node) -> Self {
        Self { node, leader: watch::Sender::new(None) }
    }

    /// Obeys until another host ends the mesh, and fails if that has found a fault.
    pub(super) async fn follow(&self, mut orders: Queue<Order>) -> anyhow::Result<()> {
        let node = self.node;
        let mut status = Status {
            serial: 0,
            has_rdma: node.why_no_rdma.is_none(),
            link_rate: node.link_rate,
            outcome: None,
        };
        let mut running: Option<Pin<Box<dyn Future<Output = Outcome>>>> = None;
        // This covers every attempt on both transports, and as many again for a second leader.
        let mut measurements_left = 4 * MAX_ATTEMPTS * (node.hosts.len() + 8);
        let mut leader = node.me;
        loop {
            let mut succeeded = None;
            tokio::select! {
                Some((from, order)) = orders.recv() => {
                    if !self.accept_leader(from) {
                        continue;
                    }
                    // A copy that another host has passed on may be older than the latest order.
                    if std::mem::replace(&mut leader, from) != from || order.serial > status.serial {
                        (status.serial, status.outcome, running) = (order.serial, None, None);
                        match order.task {
                            Task::Wait => {}
                            Task::Finish { succeeded: it } => succeeded = Some(it),
                            Task::Measure(_) if measurements_left == 0 => {
                                bail!("{} orders more load than a mesh needs", node.hosts[from].name)
                            }
                            Task::Measure(measurement) => {
                                measurements_left -= 1;
                                running = Some(Box::pin(measure(node, measurement)));
                            }
                        }
                    }
                }
                Some(outcome) = async { Some(running.as_mut()?.await) } => {
                    (status.outcome, running) = (Some(outcome.map_err(protocol::shortened)), None);
                }
            }
            node.links.send(leader, Body::Status(status.clone()));
            if let Some(succeeded) = succeeded {
                let name = &node.hosts[leader].name;
                ensure!(
                    succeeded,
                    "the mesh has found a fault or was stopped: see the output of {name}"
                );
                print_note(format_args!("bench-osd: every path is ok; {name} has the results"));
                return Ok(());
            }
        }
    }

    /// Returns whether the sender of an order is the leader, or now becomes it.
    fn accept_leader(&self, sender: usize) -> bool {
        let current = *self.leader.borrow();
        if current.is_some_and(|(leader, at)| leader < sender && at.elapsed() < DEAD_AFTER) {
            return false;
        }
        if current.is_none_or(|(leader, _)| leader != sender) && sender != self.node.me {
            let name = &self.node.hosts[sender].name;
            print_note(format_args!("bench-osd: {name} leads, and will print the results"));
        }
        self.leader.send_replace(Some((sender, Instant::now())));
        true
    }

    /// Completes once no earlier host can be expected to lead.
    pub(super) async fn wait_for_turn_to_lead(&self) {
        while !self.may_lead() {
            tokio::time::sleep(RESEND_INTERVAL).await;
        }
        let Node { me, hosts, .. } = self.node;
        if *me > 0 {
            print_note(format_args!("bench-osd: {} is missing, so this host leads", hosts[0].name));
        }
        self.leader.send_replace(Some((*me, Instant::now())));
    }

    fn may_lead(&self) -> bool {
        let Node { me, links, wait, .. } = self.node;
        let earlier = (0..*me).filter(|host| links.is_connected(*host)).count() as u32;
        let silent_until = match *self.leader.borrow() {
            _ if *me == 0 => return true,
            // A later host leads only because it has waited for this one in vain.
            Some((leader, _)) if leader > *me => return true,
            Some((_, at)) => at + DEAD_AFTER,
            None => links.latest_arrival() + *wait,
        };
        Instant::now() >= silent_until + TURN * earlier + SHORT_TURN * *me as u32
    }

    /// Completes when an earlier host takes the lead from this one.
    pub(super) async fn wait_for_earlier_leader(&self) {
        let is_earlier =
            |it: &Option<(usize, _)>| it.is_some_and(|(leader, _)| leader < self.node.me);
        let _ = self.leader.subscribe().wait_for(is_earlier).await;
    }
}
