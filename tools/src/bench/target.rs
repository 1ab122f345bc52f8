//! What is measured: an address, and the objects to use there.

use anyhow::{Context, bail};
use osd_net::cluster::{Monitor, Placement};
use osd_net::osd::{Op, OsdOp};
use osd_net::{Bytes, EntityAddr, EntityName, Network};

/// How many names are tried for each object, before the OSD is taken to have none of the pool.
const TRIES: u64 = 5000;

#[derive(Clone)]
pub enum Aim {
    Addr(EntityAddr),
    Osd { id: u32, pool: String },
}

pub struct Target {
    pub addr: EntityAddr,
    pub name: EntityName,
    /// The start of every object's name, which no other run has.
    prefix: String,
    next: u64,
    cluster: Option<InCluster>,
}

struct InCluster {
    monitor: Monitor,
    osd: u32,
    pool: (i64, String),
}

#[derive(Clone)]
pub struct Object {
    pool: i64,
    name: Bytes,
    place: Option<Placement>,
}

impl Object {
    pub fn request(&self, op: Op) -> OsdOp {
        let request = OsdOp::new(self.pool, self.name.clone(), op);
        match self.place {
            Some(place) => request.placed(place.group, place.hash, place.epoch),
            None => request,
        }
    }
}

impl Target {
    /// `monitor` is connected if it is needed and is not yet.
    pub async fn find(
        network: &Network,
        aim: Aim,
        monitor: &mut Option<Monitor>,
    ) -> anyhow::Result<Self> {
        let run = fastrand::u64(..1 << 48);
        let (prefix, next) = (format!("bench.{run:012x}"), 0);
        let (osd, pool) = match aim {
            Aim::Addr(addr) => {
                return Ok(Self {
                    addr,
                    name: EntityName::client(run as i64),
                    prefix,
                    next,
                    cluster: None,
                });
            }
            Aim::Osd { id, pool } => (id, pool),
        };
        let monitor = match monitor {
            Some(monitor) => monitor.clone(),
            None => monitor.insert(Monitor::connect(network).await?).clone(),
        };
        let map = monitor.osd_map();
        let addrs = map.osd(osd).filter(|it| it.up).and_then(|it| it.addrs);
        let addr =
            addrs.with_context(|| format!("osd.{osd} is not up: see `ceph osd tree`"))?.public;
        let found = map.pools().iter().find(|it| it.name == pool);
        let pool = (
            found.with_context(|| format!("there is no pool {pool:?}: see `ceph osd pool ls`"))?.id,
            pool,
        );
        Ok(Self {
            addr,
            name: monitor.client_name(),
            prefix,
            next,
            cluster: Some(InCluster { monitor, osd, pool }),
        })
    }

    /// A new object. In a cluster, it is one whose primary is our OSD.
    pub async fn object(&mut self) -> anyhow::Result<Object> {
        for _ in 0..TRIES {
            self.next += 1;
            let name = format!("{}.{}", self.prefix, self.next);
            let Some(InCluster { monitor, osd, pool }) = &self.cluster else {
                return Ok(Object { pool: 1, name: name.into(), place: None });
            };
            let place = monitor.locate(&pool.1, &name).await?;
            if place.primary == Some(*osd) {
                return Ok(Object { pool: pool.0, name: name.into(), place: Some(place) });
            }
        }
        bail!("none of {TRIES} objects has this OSD for its primary: see `ceph pg ls-by-primary`")
    }
}
