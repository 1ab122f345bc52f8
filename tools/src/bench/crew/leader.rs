//! The first host's side of the protocol.

use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net::{Connection, Handler, Message};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::protocol::{self, DEAD_AFTER, Order, REPEAT_INTERVAL, Stage, Status};
use crate::bench::hosts::Host;
use crate::bench::progress::StepProgress;
use crate::bench::results::Figures;
use crate::bench::stop::StopFlag;

pub(super) struct Leader {
    hosts: Vec<Host>,
    job: u64,
    stop: StopFlag,
    state: Mutex<State>,
    /// This is notified at each status.
    news: Notify,
}

struct State {
    /// This is `None` unless this host has turned out to be the first.
    order: Option<Order>,
    /// Each host that has come, at its place in the list.
    members: Vec<Option<Member>>,
    latest_arrival: Instant,
}

struct Member {
    connection: Connection,
    process: u64,
    stage: Stage,
    heard_at: Instant,
}

impl Member {
    fn is_awaited(&self) -> bool {
        !matches!(self.stage, Stage::Done(_)) && self.heard_at.elapsed() < DEAD_AFTER
    }
}

impl Leader {
    pub(super) fn new(hosts: &[Host], job: u64, stop: &StopFlag) -> Self {
        let state = State {
            order: None,
            members: hosts.iter().map(|_| None).collect(),
            latest_arrival: Instant::now(),
        };
        Self {
            hosts: hosts.into(),
            job,
            stop: stop.clone(),
            state: state.into(),
            news: Notify::new(),
        }
    }

    /// Waits until every host has come, or none has for `wait`.
    pub(super) async fn gather(self: Arc<Self>, wait: Duration) -> Arc<Self> {
        self.order(Order::Gather);
        let mut progress = StepProgress::new();
        self.wait_until(|state| {
            let come = 1 + state.members.iter().flatten().count();
            progress.show(come, self.hosts.len(), "hosts have come");
            come == self.hosts.len() || state.latest_arrival.elapsed() > wait || self.stop.is_set()
        })
        .await;
        self.order(Order::Prepare);
        self
    }

    pub(super) async fn start(&self) {
        let is_preparing = |it: &Member| matches!(it.stage, Stage::Preparing) && it.is_awaited();
        self.wait_until(|state| {
            !state.members.iter().flatten().any(is_preparing) || self.stop.is_set()
        })
        .await;
        self.order(Order::Start);
    }

    /// Waits for the figures of each host, and adds them to `figures`. One that gives none counts as an error.
    pub(super) async fn collect(&self, figures: &mut Figures) -> Vec<(String, Figures)> {
        tokio::select! {
            () = self.wait_until(|state| !state.members.iter().flatten().any(Member::is_awaited)) => {}
            () = self.stop.wait_for_giving_up() => {}
        }
        let mut parts = vec![(self.hosts[0].name.clone(), figures.clone())];
        for (Host { name, .. }, member) in self.hosts.iter().zip(&self.state.lock().members).skip(1)
        {
            let theirs = match member.as_ref().map(|it| &it.stage) {
                Some(Stage::Done(outcome)) => (**outcome).clone(),
                Some(_) => Err("it stopped answering during the run".into()),
                None => Err("it never came: start the same command there".into()),
            };
            let theirs = theirs.unwrap_or_else(Figures::failed).with_host(name);
            figures.merge(&theirs);
            parts.push((name.clone(), theirs));
        }
        parts
    }

    /// Lets the other hosts remove their objects.
    pub(super) fn release(&self) {
        self.order(Order::Leave);
    }

    /// Sends the other hosts away, and waits until they have gone.
    pub(super) async fn dismiss(&self, why: String) {
        self.order(Order::Refused(why));
        self.wait_until(|state| {
            state.members.iter().flatten().all(|it| it.connection.is_closed() || !it.is_awaited())
        })
        .await;
    }

    fn order(&self, order: Order) {
        let state = &mut *self.state.lock();
        state.order = Some(order);
        for member in state.members.iter().flatten() {
            let _ =
                member.connection.try_send(protocol::encode(&self.order_for(&state.order, member)));
        }
    }

    fn order_for(&self, order: &Option<Order>, member: &Member) -> Order {
        match (&member.stage, order) {
            (Stage::Done(outcome), _) if outcome.is_ok() && *order != Some(Order::Leave) => {
                Order::Linger
            }
            (Stage::Done(_), _) => Order::Leave,
            (_, Some(Order::Leave)) => Order::Refused("the job has ended without this host".into()),
            (_, Some(refusal @ Order::Refused(_))) => refusal.clone(),
            (_, Some(order)) if !self.stop.is_set() => order.clone(),
            _ => Order::Stop,
        }
    }

    async fn wait_until(&self, mut holds: impl FnMut(&State) -> bool) {
        while !holds(&self.state.lock()) {
            let _ = tokio::time::timeout(REPEAT_INTERVAL, self.news.notified()).await;
        }
    }

    fn take(&self, connection: &Connection, status: Status) -> Option<Order> {
        let Status { job, from, process, stage } = status;
        let State { order, members, latest_arrival } = &mut *self.state.lock();
        let is_gathering = *order.as_ref()? == Order::Gather;
        let refused = |why: &str| Some(Order::Refused(why.into()));
        let Some(place) = members.get_mut(from).filter(|_| job == self.job && from > 0) else {
            return refused("the flags differ between the hosts, so use one command everywhere");
        };
        let heard_at = Instant::now();
        let stage = match place.take_if(|member| member.process == process) {
            Some(Member { stage: done @ Stage::Done(_), .. }) => done,
            Some(_) => stage,
            None if is_gathering => {
                *latest_arrival = heard_at;
                stage
            }
            None => {
                return refused(
                    "the job has begun without this process: start it in time, or raise --wait",
                );
            }
        };
        self.news.notify_one();
        let member =
            place.insert(Member { connection: connection.clone(), process, stage, heard_at });
        Some(self.order_for(order, member))
    }
}

impl Handler for Leader {
    fn message(&self, connection: &Connection, message: Message) {
        match protocol::decode(message).and_then(|status| self.take(connection, status)) {
            Some(order) => _ = connection.reply(protocol::encode(&order)),
            None => connection.mark_down(),
        }
    }
}
