//! Connects to what a run measures, and gives each of its generators objects.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::ensure;
use bytes::Bytes;
use osd_net::{Connection, EntityAddr, Network};

use super::load::{Blocks, CONTENT_OFFSETS, DirectClient, Link, Object, RunId, Source};
use super::pool::{Lease, PoolAccess, PoolSpec, Room};
use super::workload::Workload;
use crate::content::random_bytes;

/// By default a whole pool gets this many objects for each operation in flight, so that two seldom meet at one.
const OBJECTS_PER_SLOT: u64 = 32;

/// Those objects take at most this much, since a workload that reads must write them all first.
const DEFAULT_BYTES: u64 = 1 << 30;

/// What a run measures, as the command line names it.
#[derive(Clone, Debug)]
pub(super) enum TargetSpec {
    Addrs(Vec<EntityAddr>),
    Osds(PoolSpec, Vec<u32>),
    Pool(PoolSpec),
}

impl TargetSpec {
    pub(super) fn pool(&self) -> Option<&PoolSpec> {
        match self {
            Self::Addrs(_) => None,
            Self::Osds(pool, _) | Self::Pool(pool) => Some(pool),
        }
    }

    /// Returns how many generators a run has. Each keeps `--depth` operations in flight.
    pub(super) fn generators(&self, workload: &Workload) -> u64 {
        match self {
            Self::Addrs(addrs) => addrs.len() as u64 * u64::from(workload.connections),
            Self::Osds(_, osds) => osds.len() as u64 * u64::from(workload.connections),
            Self::Pool(_) => 1,
        }
    }
}

/// The targets of a run, ready for load.
pub(super) struct Targets {
    /// Each target's connections.
    pub(super) connections: Vec<Vec<Connection>>,
    pub(super) sources: Vec<Arc<Source>>,
    pub(super) content: Bytes,
    pub(super) pool: Option<PoolAccess>,
    pub(super) run: RunId,
}

/// One generator's link, and the OSD that its objects must have for their primary.
struct Route {
    target: usize,
    link: Link,
    connections: Vec<Connection>,
    primary: Option<u32>,
}

impl Targets {
    /// Connects, and names the objects. Nothing is written yet. `hosts` is the number of hosts that run this job.
    ///
    /// # Errors
    ///
    /// Fails if a target cannot be found or reached, or if the job does not suit the pool.
    pub(super) async fn connect(
        network: &Network,
        spec: &TargetSpec,
        workload: &Workload,
        hosts: u64,
    ) -> anyhow::Result<Self> {
        let pool = match spec.pool() {
            Some(pool) => Some(PoolAccess::open(network, pool).await?),
            None => None,
        };
        let routes = open_routes(network, spec, pool.as_ref(), workload.connections).await?;
        let count = match &pool {
            Some(access) => count_in_pool(access, spec, workload, hosts).await?,
            None => workload.objects.unwrap_or(workload.depth.into()),
        };
        workload.check_object_count(count.saturating_mul(routes.len() as u64))?;

        let run = pool
            .as_ref()
            .map_or_else(RunId::random, |access| Lease::choose_run(access, routes[0].primary));
        let longest =
            workload.sizes().iter().map(|it| workload.object_len(it.size)).max().unwrap_or(0);
        let content = random_bytes(&routes[0].connections[0], longest + CONTENT_OFFSETS);
        // By default, each operation on a single OSD has an object to itself.
        let has_own_object = !matches!(spec, TargetSpec::Pool(_))
            && workload.objects.is_none()
            && workload.object_size.is_none();
        let mut targets = Self { connections: Vec::new(), sources: Vec::new(), content, pool, run };
        let mut number = 0;
        for Route { target, link, connections, primary } in routes {
            let objects = workload
                .sizes()
                .into_iter()
                .map(|_| targets.name_objects(&mut number, count, primary));
            let blocks = Blocks::new(
                workload,
                objects.collect::<Result<_, _>>()?,
                &targets.content,
                has_own_object || workload.verify,
            );
            let placements = targets.pool.as_ref().map(|access| access.placements.clone());
            let writes_whole_objects =
                targets.pool.as_ref().is_some_and(|access| !access.pool.allows_overwrites());
            targets.sources.push(Arc::new(Source {
                target,
                link,
                blocks: blocks.into(),
                placements,
                writes_whole_objects,
            }));
            targets.connections.resize_with(target + 1, Vec::new);
            targets.connections[target].extend(connections);
        }
        Ok(targets)
    }

    fn name_objects(
        &self,
        number: &mut u64,
        count: u64,
        primary: Option<u32>,
    ) -> anyhow::Result<Vec<Arc<Object>>> {
        if let Some(access) = &self.pool {
            return access.name_objects((self.run, number), count, primary);
        }
        *number += count;
        Ok((*number - count + 1..=*number)
            .map(|it| Arc::new(Object::new(self.run.name_of(it), 0)))
            .collect())
    }
}

async fn open_routes(
    network: &Network,
    spec: &TargetSpec,
    access: Option<&PoolAccess>,
    connections: u32,
) -> anyhow::Result<Vec<Route>> {
    let mut routes = Vec::new();
    let each_connection =
        |targets| (0..targets).flat_map(move |target| (0..connections).map(move |_| target));
    match (spec, access) {
        (TargetSpec::Addrs(addrs), _) => {
            for target in each_connection(addrs.len()) {
                let client = DirectClient::connect(network, addrs[target]).await?;
                routes.push(Route {
                    target,
                    connections: vec![client.connection()],
                    link: Link::Direct(client.into()),
                    primary: None,
                });
            }
        }
        (TargetSpec::Osds(_, osds), Some(access)) => {
            osds.iter().try_for_each(|osd| access.check_primary(*osd))?;
            for target in each_connection(osds.len()) {
                let link = access.link(1);
                let connections =
                    PoolAccess::connect(&link, &BTreeSet::from([osds[target]])).await?;
                routes.push(Route { target, link, connections, primary: Some(osds[target]) });
            }
        }
        (_, access) => {
            let access = access.expect("a target in a cluster has a pool");
            let link = access.link(connections);
            let connections = PoolAccess::connect(&link, &access.primaries()?).await?;
            // A reply starts an operation on any other connection, which costs a wake-up if that has another worker. So
            // all begin on one worker, and move when that has too much to do.
            for connection in &connections {
                connection.set_worker(network.workers().first());
                connection.set_worker(None);
            }
            routes.push(Route { target: 0, link, connections, primary: None });
        }
    }
    Ok(routes)
}

/// Returns how many objects of each size a generator gets, and refuses a job that the pool cannot take.
async fn count_in_pool(
    access: &PoolAccess,
    spec: &TargetSpec,
    workload: &Workload,
    hosts: u64,
) -> anyhow::Result<u64> {
    let (sizes, depth) = (workload.sizes(), u64::from(workload.depth));
    ensure!(
        access.pool.allows_overwrites()
            || sizes.iter().all(|it| workload.object_len(it.size) == it.size),
        "an erasure-coded pool takes only whole objects: leave --object-size out, or set the pool's allow_ec_overwrites"
    );
    let room = Room::measure(access, if let TargetSpec::Osds(_, osds) = spec { osds } else { &[] })
        .await?;
    let generators = spec.generators(workload) * hosts;
    // `min_size` is at least the number of data shards.
    let each = workload.bytes_per_object(if access.pool.is_erasure_coded {
        access.pool.min_size
    } else {
        1
    });
    let (objects, bytes) = (generators * sizes.len() as u64, generators.saturating_mul(each));
    let count = workload.objects.unwrap_or_else(|| match spec {
        TargetSpec::Pool(_) => {
            let wanted =
                (OBJECTS_PER_SLOT * depth).max(access.pool.pg_num.next_power_of_two().into());
            let limits = [
                DEFAULT_BYTES / each,
                room.times(objects, bytes) / 2,
                workload.ops.unwrap_or(u64::MAX),
            ];
            limits.into_iter().fold(wanted, u64::min).max(depth)
        }
        _ => depth,
    });
    // Each host also has its lease.
    room.check(count.saturating_mul(objects).saturating_add(hosts), count.saturating_mul(bytes))?;
    Ok(count)
}
