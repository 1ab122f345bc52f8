//! `bench-osd cleanup`, which removes the objects of runs that were killed.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use osd_net::client::Client;
use osd_net::osd::{Errno, Listing, ObjectId, Operation, OsdOp, OsdOpReply};
use osd_net::{Network, Payload};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::access::{PoolAccess, PoolSpec};
use super::lease::{self, RENEWAL_INTERVAL};
use crate::bench::load::{self, Link, Object, Patience, RunId};
use crate::bench::progress::StepProgress;
use crate::output::{Format, print_note};

/// This is the most that a stock OSD lists at a time.
const PAGE: u64 = 1024;

/// A run counts as dead once it has missed this many renewals of its lease.
const MISSED_RENEWALS: u32 = 8;

/// The count begins again this often at most, since an OSD may be slow for good.
const MAX_RESTARTS: u32 = 3;

/// The objects that some runs have in a pool.
type Runs = BTreeMap<RunId, Vec<Arc<Object>>>;

struct Search<'a> {
    access: &'a PoolAccess,
    client: Client,
    link: Link,
    patience: &'a Patience,
}

/// Removes the objects of every run in a pool's namespace that is no longer alive.
pub(in crate::bench) async fn clean_up(
    network: &Network,
    spec: &PoolSpec,
    patience: &Patience,
    format: Format,
) -> anyhow::Result<()> {
    let find = async {
        let access = PoolAccess::open(network, spec).await?;
        let client = Client::new(&access.monitor);
        let search =
            Search { access: &access, link: access.link_of([client.clone()]), client, patience };
        let mut runs = search.list().await?;
        let alive = search.take_alive(&mut runs).await?;
        anyhow::Ok((access.removal_lanes(&search.link, runs.values().flatten()), runs, alive))
    };
    let (lanes, dead, alive) = tokio::select! {
        found = find => found?,
        () = patience.stop.wait() => bail!("interrupted"),
    };
    alive.iter().for_each(|run| {
        print_note(format_args!("bench-osd: {run} is still running, and keeps its objects"))
    });
    let left = load::remove(&lanes, patience).await;
    let removed =
        dead.values().map(|objects| objects.len() as u64).sum::<u64>() - left.objects_left;
    let result = json!({ "removed": removed, "runs": dead.len(), "running": alive.len(), "objects_left": left.objects_left });
    format.print(&result, || format!("removed {removed} objects of {} runs\n", dead.len()))?;
    left.cleanup_error
        .map_or(Ok(()), |why| Err(anyhow!("{} objects are left: {why}", left.objects_left)))
}

impl Search<'_> {
    /// Reads the names of the whole pool, and of its cache tier.
    async fn list(&self) -> anyhow::Result<Runs> {
        let (pool, mut progress, mut names) =
            (&self.access.pool, StepProgress::new(), BTreeMap::new());
        for id in [pool.id].into_iter().chain(pool.write_tier) {
            let mut next = Some(ObjectId::all_in(id).start);
            while let Some(cursor) = next {
                progress.show(
                    (cursor.hash.reverse_bits() / (u32::MAX / 100)) as usize,
                    100,
                    "parts of the pool listed",
                );
                let list = Operation::List { cursor: cursor.clone(), max: PAGE, first_epoch: 0 };
                let request = OsdOp::with_operations(id, "", [list])
                    .in_namespace(self.access.spec.namespace.clone());
                let page = self
                    .ask(request)
                    .await?
                    .into_data()
                    .map_err(|errno| anyhow!(self.link.explain(errno)));
                let page = Listing::decode(page.context("cannot list the pool")?)?;
                // No run uses a locator key.
                for name in
                    page.objects.into_iter().filter(|it| it.key.is_empty()).map(|it| it.name)
                {
                    names.extend(
                        RunId::of(&name)
                            .map(|run| (String::from_utf8_lossy(&name).into_owned(), run)),
                    );
                }
                anyhow::ensure!(
                    page.next.as_ref().is_none_or(|next| *next > cursor),
                    "an OSD's listing does not advance"
                );
                next = page.next;
            }
        }
        let mut runs = Runs::new();
        for (name, run) in names {
            let object = self.access.object(name);
            object.set_may_exist(true);
            runs.entry(run).or_default().push(Arc::new(object));
        }
        Ok(runs)
    }

    /// Takes out the runs that renew their leases, and returns their ids.
    async fn take_alive(&self, runs: &mut Runs) -> anyhow::Result<Vec<RunId>> {
        let (mut first_seen, mut alive, mut missed) = (BTreeMap::new(), Vec::new(), 0);
        let mut restarts_left = MAX_RESTARTS;
        while !runs.is_empty() && missed <= MISSED_RENEWALS {
            missed += 1;
            for run in Vec::from_iter(runs.keys().copied()) {
                let (asked_at, state) = (Instant::now(), self.state_of_lease(run).await?);
                // Whatever has held up this read, such as a pause, has held up the renewals too.
                if asked_at.elapsed() > RENEWAL_INTERVAL && restarts_left > 0 {
                    (missed, restarts_left) = (0, restarts_left - 1);
                }
                if *first_seen.entry(run).or_insert(state.clone()) != state {
                    runs.remove(&run);
                    alive.push(run);
                }
            }
            sleep(RENEWAL_INTERVAL).await;
        }
        Ok(alive)
    }

    /// Returns the content of a run's lease, if it has one.
    async fn state_of_lease(&self, run: RunId) -> anyhow::Result<Option<Payload>> {
        let read = self.link.request(&lease::object_of(self.access, run), [Operation::read(0, 0)]);
        match self.ask(read).await?.into_data() {
            Ok(state) => Ok(Some(state)),
            Err(Errno::NO_ENTRY) => Ok(None),
            Err(errno) => {
                bail!("cannot tell whether {run} is running: {}", self.link.explain(errno))
            }
        }
    }

    async fn ask(&self, request: OsdOp) -> anyhow::Result<OsdOpReply> {
        let (mut reply, mut watchdog) = (self.client.submit(request), self.patience.watchdog());
        loop {
            match timeout(load::TICK, &mut reply).await {
                Ok(reply) => return Ok(reply),
                Err(_) => watchdog
                    .check(Some(0), || self.client.waits_for(reply.tid()))
                    .map_err(|why| anyhow!(why))?,
            }
        }
    }
}
