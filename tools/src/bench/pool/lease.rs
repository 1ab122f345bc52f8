//! [`Lease`], by which `bench-osd cleanup` tells a run that is alive from one that was killed.
//!
//! A run writes a new random number to one object each second. The cleanup watches that for a change, so it needs no clock that the
//! two hosts agree on.

use std::sync::Arc;
use std::time::Duration;

use osd_net::Network;
use osd_net::client::Client;
use osd_net::osd::{Errno, Operation, OsdOp};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::access::PoolAccess;
use crate::bench::load::{Lane, Link, Object, RunId};

pub(super) const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// A run's other objects have the numbers from 1 on.
const LEASE_NUMBER: u64 = 0;

/// A run tries this many ids for each PG, to find one whose lease lies on its own OSD.
const TRIES_PER_PG: u32 = 20;

pub(in crate::bench) struct Lease {
    link: Link,
    object: Arc<Object>,
    end: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Lease {
    /// Returns an id for a new run. With `primary`, its lease is on that OSD, so the run needs no other.
    pub(in crate::bench) fn choose_run(access: &PoolAccess, primary: Option<u32>) -> RunId {
        let fits = |run: &RunId| {
            primary.is_none()
                || access.placements.primary_of(object_of(access, *run).hash) == primary
        };
        (0..TRIES_PER_PG * access.pool.pg_num)
            .map(|_| RunId::random())
            .find(fits)
            .unwrap_or_else(RunId::random)
    }

    /// Renews a run's lease until it is ended. That has a connection of its own, so it never queues behind the load.
    /// It runs on a worker, since the main thread blocks if nobody reads its log.
    pub(in crate::bench) fn begin(network: &Network, access: &PoolAccess, run: RunId) -> Self {
        let (client, object, (end, ended)) =
            (Client::new(&access.monitor), Arc::new(object_of(access, run)), oneshot::channel());
        let link = access.link_of([client.clone()]);
        let (renewal_link, renewed) = (link.clone(), object.clone());
        let renewal = move || {
            renewal_link
                .request(
                    &renewed,
                    [Operation::write_full(fastrand::u64(..).to_le_bytes().to_vec())],
                )
                .with_full_try()
        };
        let task = network.workers()[0].spawn(renew(client, renewal, object.clone(), ended));
        Self { link, object, end, task }
    }

    /// Stops the renewals, and returns what is to be removed.
    pub(in crate::bench) async fn end(self) -> Lane<()> {
        drop(self.end);
        let _ = self.task.await;
        Lane {
            link: self.link,
            objects: Vec::from_iter(self.object.may_exist().then_some((self.object, ()))),
        }
    }
}

pub(super) fn object_of(access: &PoolAccess, run: RunId) -> Object {
    access.object(run.name_of(LEASE_NUMBER))
}

async fn renew(
    client: Client,
    renewal: impl Fn() -> OsdOp,
    object: Arc<Object>,
    mut ended: oneshot::Receiver<()>,
) {
    while tokio::time::timeout(RENEWAL_INTERVAL, &mut ended).await.is_err() {
        let mut reply = client.submit(renewal());
        let (may_have_run, has_ended) = tokio::select! {
            reply = &mut reply => (reply.result() != Err(Errno::NOT_PERMITTED), false),
            _ = &mut ended => (client.cancel(reply.tid()), true),
        };
        object.set_may_exist(object.may_exist() || may_have_run);
        if has_ended {
            return;
        }
    }
}
