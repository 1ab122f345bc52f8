//! Finds the OSD to measure, and chooses the objects to use on it.

use anyhow::{Context, bail};
use osd_net::cluster::Monitor;
use osd_net::osd::{Operation, OsdOp};
use osd_net::{Bytes, EntityAddr, EntityName, Network};

/// How many names are tried for one object, before concluding that the OSD is primary for no
/// placement group of the pool.
const MAX_NAME_ATTEMPTS: u64 = 5000;

/// A target as the command line names it.
#[derive(Clone)]
pub(super) enum TargetSpec {
    Addr(EntityAddr),
    Osd { id: u32, pool: String },
}

/// A target whose address is known.
pub(super) struct Target {
    pub(super) addr: EntityAddr,
    /// The prefix of every object's name. It is random, so that no other run's objects are touched.
    prefix: String,
    next: u64,
    cluster: Option<ClusterTarget>,
}

struct ClusterTarget {
    monitor: Monitor,
    osd: u32,
    pool: i64,
}

#[derive(Clone)]
pub(super) struct Object {
    pool: i64,
    name: Bytes,
    place: Option<Placement>,
}

#[derive(Clone, Copy)]
struct Placement {
    group: u32,
    hash: u32,
    epoch: u32,
}

impl Object {
    pub(super) fn request(&self, operation: Operation) -> OsdOp {
        let request = OsdOp::with_operations(self.pool, self.name.clone(), [operation]);
        match self.place {
            Some(place) => request.placed(place.group, place.hash, place.epoch),
            None => request,
        }
    }
}

impl Target {
    /// Looks up the target's address. An OSD of a cluster needs a monitor client, which is
    /// connected and stored in `monitor` if there is none yet.
    ///
    /// # Errors
    ///
    /// Fails if the monitors cannot be reached, the OSD is not up, or the pool does not exist.
    pub(super) async fn resolve(
        network: &Network,
        spec: TargetSpec,
        monitor: &mut Option<Monitor>,
    ) -> anyhow::Result<Self> {
        let run = fastrand::u64(..1 << 48);
        let (prefix, next) = (format!("bench.{run:012x}"), 0);
        let (osd, pool) = match spec {
            TargetSpec::Addr(addr) => {
                return Ok(Self { addr, prefix, next, cluster: None });
            }
            TargetSpec::Osd { id, pool } => (id, pool),
        };
        let monitor = match monitor {
            Some(monitor) => monitor.clone(),
            None => monitor.insert(Monitor::connect(network).await?).clone(),
        };
        let map = monitor.osd_map();
        let addrs = map.osd(osd).filter(|it| it.up).and_then(|it| it.addrs);
        let addr =
            addrs.with_context(|| format!("osd.{osd} is not up: see `ceph osd tree`"))?.public;
        let found = map.pool_named(&pool);
        let pool =
            found.with_context(|| format!("there is no pool {pool:?}: see `ceph osd pool ls`"))?.id;
        Ok(Self { addr, prefix, next, cluster: Some(ClusterTarget { monitor, osd, pool }) })
    }

    /// Returns the name under which a new connection is made. Each stands for a client of its own, except in a cluster,
    /// where the monitors give out the name.
    pub(super) fn client_name(&self) -> EntityName {
        let random = || EntityName::client(fastrand::i64(0..1 << 48));
        self.cluster.as_ref().map_or_else(random, |cluster| cluster.monitor.client_name())
    }

    /// Names a new object. In a cluster, it is one whose primary is the target OSD.
    pub(super) fn new_object(&mut self) -> anyhow::Result<Object> {
        for _ in 0..MAX_NAME_ATTEMPTS {
            self.next += 1;
            let name = format!("{}.{}", self.prefix, self.next);
            let Some(ClusterTarget { monitor, osd, pool }) = &self.cluster else {
                return Ok(Object { pool: 1, name: name.into(), place: None });
            };
            let map = monitor.osd_map();
            let pool = map.pool(*pool).context("the pool has been deleted")?;
            let hash = pool.hash_of(b"", name.as_bytes());
            let pg = pool.pg_of(hash);
            if map.pg_mapping(pg)?.acting_primary == Some(*osd) {
                let place = Placement { group: pg.seed, hash, epoch: map.epoch() };
                return Ok(Object { pool: pool.id, name: name.into(), place: Some(place) });
            }
        }
        bail!(
            "none of {MAX_NAME_ATTEMPTS} objects has this OSD for its primary: see `ceph pg ls-by-primary`"
        )
    }
}
