//! The side of the protocol of every host but the first.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use osd_net::{Connection, EntityName, EntityType, Message, Messenger, Network};
use tokio::sync::watch;

use super::protocol::{self, DEAD_AFTER, Order, REPEAT_INTERVAL, Stage, Status};
use crate::bench::hosts::Host;
use crate::bench::results::Figures;
use crate::bench::stop::StopFlag;

pub(super) struct Follower {
    leader: String,
    status: watch::Sender<Status>,
    /// The latest order, and when it came. A leader that is gone counts as one that has refused this host.
    order: watch::Receiver<Option<(Order, Instant)>>,
    stop: StopFlag,
}

/// Keeps in touch with the leader. It runs on a worker, since the main thread may be busy for long.
struct Contact {
    messenger: Arc<dyn Messenger>,
    leader: Host,
    status: watch::Receiver<Status>,
    order: watch::Sender<Option<(Order, Instant)>>,
    /// A leader that has not answered by then will not.
    first_deadline: Instant,
    stop: StopFlag,
}

impl Follower {
    /// Calls on the leader, and waits until that has gathered the others.
    pub(super) async fn join(
        network: &Network,
        hosts: &[Host],
        (from, job): (usize, u64),
        wait: Duration,
        stop: &StopFlag,
    ) -> anyhow::Result<Self> {
        let (status, order) = (
            watch::Sender::new(Status {
                job,
                from,
                process: fastrand::u64(..),
                stage: Stage::Preparing,
            }),
            watch::Sender::new(None),
        );
        let (orders, stopper) = (order.clone(), stop.clone());
        let take_order = move |_: &Connection, message: Message| {
            if let Some(order) = protocol::decode(message) {
                obey(order, &orders, &stopper);
            }
        };
        let follower = Self {
            leader: hosts[0].name.clone(),
            status,
            order: order.subscribe(),
            stop: stop.clone(),
        };
        let contact = Contact {
            messenger: network.messenger(EntityName::client(fastrand::i64(1..))).build(take_order),
            leader: hosts[0].clone(),
            status: follower.status.subscribe(),
            order,
            first_deadline: Instant::now() + wait,
            stop: stop.clone(),
        };
        network.workers()[0].spawn(contact.keep());
        follower.wait_for(|order| *order != Order::Gather, stop.wait()).await;
        match &*follower.order.borrow() {
            Some((Order::Refused(why), _)) => bail!("{}: {why}", follower.leader),
            _ if stop.is_set() => bail!("interrupted"),
            _ => {}
        }
        Ok(follower)
    }

    pub(super) async fn wait_for_start(&self) {
        self.status.send_modify(|status| status.stage = Stage::Ready);
        self.wait_for(|order| *order == Order::Start, self.stop.wait()).await;
    }

    /// Gives the leader the figures, and waits until the others have measured too, unless this host is stopped.
    pub(super) async fn hand_in(&self, outcome: Result<Figures, String>) {
        self.status.send_modify(|status| status.stage = Stage::Done(outcome.into()));
        self.wait_for(
            |order| *order == Order::Linger || is_final(order),
            self.stop.wait_for_giving_up(),
        )
        .await;
        self.wait_for(is_final, self.stop.wait()).await;
    }

    /// Returns the leader's name, if it has this host's figures.
    pub(super) fn outcome(&self) -> anyhow::Result<&str> {
        match &*self.order.borrow() {
            Some((Order::Linger | Order::Leave, _)) => Ok(&self.leader),
            Some((Order::Refused(why), _)) => bail!("{}: {why}", self.leader),
            _ => bail!("interrupted before {} had this host's figures", self.leader),
        }
    }

    async fn wait_for(
        &self,
        is_awaited: impl Fn(&Order) -> bool,
        interruption: impl Future<Output = ()>,
    ) {
        let mut order = self.order.clone();
        tokio::select! {
            _ = order.wait_for(|latest| latest.as_ref().is_some_and(|(it, _)| is_awaited(it))) => {}
            () = interruption => {}
        }
    }
}

fn is_final(order: &Order) -> bool {
    matches!(order, Order::Leave | Order::Refused(_))
}

/// Takes an order, unless a final one has come before.
fn obey(order: Order, latest: &watch::Sender<Option<(Order, Instant)>>, stop: &StopFlag) {
    let must_stop = matches!(order, Order::Stop | Order::Refused(_));
    latest.send_modify(|latest| {
        if !latest.as_ref().is_some_and(|(earlier, _)| is_final(earlier)) {
            *latest = Some((order, Instant::now()));
        }
    });
    if must_stop {
        stop.set();
    }
}

impl Contact {
    async fn keep(mut self) {
        let (mut fault, mut figures_sent_on) = (None, None);
        loop {
            let connection = self.messenger.connection(EntityType::OSD, self.leader.addr.into());
            // The figures may be large, so they cross each connection only once.
            let message = match &*self.status.borrow_and_update() {
                status @ Status { stage: Stage::Done(_), .. }
                    if figures_sent_on.replace(connection.id()) == Some(connection.id()) =>
                {
                    protocol::encode(&Status { stage: Stage::Ready, ..*status })
                }
                status => protocol::encode(status),
            };
            let _ = connection.try_send(message);
            tokio::select! {
                Ok(()) = self.status.changed() => {}
                () = tokio::time::sleep(REPEAT_INTERVAL) => {}
            }
            if connection.is_closed() {
                fault = Some(connection.closed().await);
            }
            let latest = self.order.borrow().clone();
            let why = match latest {
                Some((order, _)) if is_final(&order) => return,
                Some((Order::Linger, at)) if at.elapsed() > DEAD_AFTER => {
                    return obey(Order::Leave, &self.order, &self.stop);
                }
                Some((_, at)) if at.elapsed() > DEAD_AFTER => "it has stopped answering".into(),
                None if Instant::now() > self.first_deadline => {
                    format!(
                        "it has not answered within --wait: {}",
                        fault.map_or("check the network".into(), |it| it.to_string())
                    )
                }
                _ => continue,
            };
            return obey(Order::Refused(why), &self.order, &self.stop);
        }
    }
}
