//! [`PoolAccess`]: one pool of a cluster, the way to its OSDs, and names for objects in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use osd_net::client::Client;
use osd_net::cluster::{Monitor, PgId, Pool};
use osd_net::{Connection, Network};
use tokio::time::{Instant, timeout_at};

use super::placements::Placements;
use crate::bench::load::{Lane, Link, Object, RunId};

/// A run begins without the OSDs that have not accepted a connection by then. Their operations will wait.
const CONNECT_TIME: Duration = Duration::from_secs(5);

/// A PG's objects are removed by one lane or more, so that a pool with few PGs still has about this many lanes.
const MIN_REMOVAL_LANES: u32 = 32;

/// A pool as the command line names it.
#[derive(Clone, Debug)]
pub(in crate::bench) struct PoolSpec {
    pub(in crate::bench) name: String,
    pub(in crate::bench) namespace: String,
}

impl PoolSpec {
    /// Returns the flags that name the pool and its namespace.
    pub(in crate::bench) fn flags(&self) -> String {
        let namespace = if self.namespace.is_empty() {
            String::new()
        } else {
            format!(" --namespace {}", self.namespace)
        };
        format!("--pool {}{namespace}", self.name)
    }
}

pub(in crate::bench) struct PoolAccess {
    /// The monitor client follows the map, and renews the cephx tickets.
    pub(in crate::bench) monitor: Monitor,
    pub(in crate::bench) spec: PoolSpec,
    /// The pool as it was at the start.
    pub(in crate::bench) pool: Pool,
    pub(in crate::bench) placements: Arc<Placements>,
}

impl PoolAccess {
    /// Logs in to the cluster.
    ///
    /// # Errors
    ///
    /// Fails if the monitors cannot be reached, or the pool does not exist.
    pub(in crate::bench) async fn open(network: &Network, spec: &PoolSpec) -> anyhow::Result<Self> {
        let monitor = Monitor::connect(network).await?;
        let pool = monitor.osd_map().pool_named(&spec.name).cloned();
        let pool = pool
            .with_context(|| format!("there is no pool {:?}: see `ceph osd pool ls`", spec.name))?;
        let placements = Arc::new(Placements::new(&monitor, pool.id));
        Ok(Self { monitor, spec: spec.clone(), pool, placements })
    }

    /// Makes a link that has this many connections to each OSD that it uses.
    pub(in crate::bench) fn link(&self, connections: u32) -> Link {
        self.link_of((0..connections).map(|_| Client::new(&self.monitor)))
    }

    pub(super) fn link_of(&self, clients: impl IntoIterator<Item = Client>) -> Link {
        let clients = clients.into_iter().collect();
        Link::Cluster { clients, pool: self.pool.id, namespace: self.spec.namespace.clone().into() }
    }

    /// Returns the OSDs that are the primary of some PG.
    pub(in crate::bench) fn primaries(&self) -> anyhow::Result<BTreeSet<u32>> {
        // A rule that this release cannot follow has a better explanation than the one below.
        self.monitor.osd_map().pg_mapping(PgId::new(self.pool.id, 0))?;
        let primaries = BTreeSet::from_iter(
            (0..self.pool.pg_num).filter_map(|seed| self.placements.primary_of(seed)),
        );
        ensure!(
            !primaries.is_empty(),
            "no OSD of the pool {:?} is up: see `ceph osd tree`",
            self.spec.name
        );
        Ok(primaries)
    }

    /// Refuses an OSD that no object of the pool would reach.
    pub(in crate::bench) fn check_primary(&self, osd: u32) -> anyhow::Result<()> {
        let is_up = self.monitor.osd_map().osd(osd).is_some_and(|it| it.up);
        ensure!(is_up, "osd.{osd} is not up: see `ceph osd tree`");
        ensure!(self.primaries()?.contains(&osd), "{}", no_pg(osd));
        Ok(())
    }

    /// Returns names for a run's objects, from this number on. With `primary`, they are of that OSD's PGs. Otherwise
    /// they cover the hashes evenly, so that even a few reach each PG as often as many would.
    pub(in crate::bench) fn name_objects(
        &self,
        (run, number): (RunId, &mut u64),
        count: u64,
        primary: Option<u32>,
    ) -> anyhow::Result<Vec<Arc<Object>>> {
        let slices = if primary.is_some() {
            1
        } else {
            self.pool.pg_num.next_power_of_two().min(1 << count.ilog2())
        };
        let (mut filled, mut objects, mut misses) = (vec![0; slices as usize], Vec::new(), 0);
        while (objects.len() as u64) < count {
            *number += 1;
            let object = self.object(run.name_of(*number));
            let slice = &mut filled[(object.hash % slices) as usize];
            if let Some(osd) =
                primary.filter(|osd| self.placements.primary_of(object.hash) != Some(*osd))
            {
                misses += 1;
                // The map may have changed since the OSD was checked. Were it still a primary, this many names in a
                // row would miss it once in e^50 times.
                ensure!(misses < 100 * u64::from(self.pool.pg_num), "{}", no_pg(osd));
            } else if *slice < count.div_ceil(slices.into()) {
                (*slice, misses) = (*slice + 1, 0);
                objects.push(Arc::new(object));
            }
        }
        // The last names are of the slices that were slow to fill.
        fastrand::shuffle(&mut objects);
        Ok(objects)
    }

    pub(in crate::bench) fn object(&self, name: String) -> Object {
        let hash = self.pool.hash_of(self.spec.namespace.as_bytes(), name.as_bytes());
        Object::new(name, hash)
    }

    /// Returns an OSD's host in the CRUSH map, or else its IP address.
    pub(in crate::bench) fn host_of(&self, osd: u32) -> String {
        let map = self.monitor.osd_map();
        let ip = || Some(map.osd(osd)?.addrs?.public.socket().ip().to_string());
        map.host_of(osd).map(String::from).or_else(ip).unwrap_or_else(|| format!("osd.{osd}"))
    }

    /// Gives each PG lanes of its own, so that one which is down keeps no other's objects from being removed.
    pub(in crate::bench) fn removal_lanes<'a>(
        &self,
        link: &Link,
        objects: impl Iterator<Item = &'a Arc<Object>>,
    ) -> Vec<Lane<()>> {
        let map = self.monitor.osd_map();
        let pg_num = map.pool(self.pool.id).unwrap_or(&self.pool).pg_num;
        let (slices, mut lanes) =
            (pg_num.max(MIN_REMOVAL_LANES).next_power_of_two(), BTreeMap::<_, Vec<_>>::new());
        objects.for_each(|object| {
            lanes.entry(object.hash % slices).or_default().push((object.clone(), ()))
        });
        lanes.into_values().map(|objects| Lane { link: link.clone(), objects }).collect()
    }

    /// Opens a link's connections to these OSDs, so that no operation's latency includes a handshake.
    ///
    /// # Errors
    ///
    /// Fails if each of them does.
    pub(in crate::bench) async fn connect(
        link: &Link,
        osds: &BTreeSet<u32>,
    ) -> anyhow::Result<Vec<Connection>> {
        let Link::Cluster { clients, .. } = link else { return Ok(Vec::new()) };
        let opening = Vec::from_iter(
            clients.iter().flat_map(|client| osds.iter().filter_map(|osd| client.connection(*osd))),
        );
        let (deadline, mut open, mut failure) = (Instant::now() + CONNECT_TIME, Vec::new(), None);
        for connection in opening {
            match timeout_at(deadline, connection.ready()).await {
                Ok(Err(error)) => {
                    failure = Some(format!("cannot connect to {}: {error}", connection.peer_addr()))
                }
                Ok(Ok(())) => open.insert(0, connection),
                Err(_) => open.push(connection),
            }
        }
        if open.is_empty() {
            bail!(failure.unwrap_or("the OSDs have gone down: see `ceph osd tree`".into()));
        }
        Ok(open)
    }
}

fn no_pg(osd: u32) -> String {
    format!("no PG of the pool has osd.{osd} for its primary: see `ceph pg ls-by-primary`")
}
