//! [`MapDraft`]: the cluster as the simulated monitor keeps it, and the changes that a test can make.

use std::collections::{BTreeMap, BTreeSet};

use osd_net_msgr::wire::codec::AddrVec;

use super::host::Host;
use crate::rados::{PgId, Uuid};

/// A new pool has this many PGs. That is enough for each of a few OSDs to be a primary.
const DEFAULT_PG_NUM: u32 = 8;

/// The next OSD map, for [`Simulation::change_map`](super::Simulation::change_map). Each method names the
/// `ceph` command that it stands for. Those that take a pool panic if there is none with that id.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MapDraft {
    pub(super) osds: BTreeMap<u32, OsdDraft>,
    pub(super) pools: BTreeMap<i64, PoolDraft>,
    pub(super) pool_max: i64,
    pub(super) is_paused: bool,
    pub(super) has_noup: bool,
    pub(super) pg_upmap: BTreeMap<PgId, Vec<u32>>,
    pub(super) pg_temp: BTreeMap<PgId, Vec<u32>>,
    pub(super) blocklist: BTreeSet<Host>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct OsdDraft {
    /// The addresses, in the order of the fields of `OsdAddrs`. This is `None` while the OSD is down.
    pub(super) addrs: Option<[AddrVec; 4]>,
    pub(super) up_thru: u32,
    pub(super) lost_at: u32,
    pub(super) features: u64,
    /// The bits of the OSD's state that say how full it is.
    pub(super) fullness: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct PoolDraft {
    pub(super) name: String,
    pub(super) size: u8,
    pub(super) pg_num: u32,
    /// The OSDs that the pool's CRUSH rule chooses from.
    pub(super) osds: Vec<u32>,
    pub(super) is_at_quota: bool,
    /// The pool's snapshots have the ids from 1 to this.
    pub(super) snapshots: u64,
}

/// Returns the UUID with which a simulated OSD is made.
pub(super) fn uuid_of(osd: u32) -> Uuid {
    Uuid::from_u128(u128::from(osd) + 1)
}

impl MapDraft {
    pub(super) fn create_pool(&mut self, name: &str, size: u8, osds: &[u32]) -> i64 {
        self.pool_max += 1;
        // Each pool has a CRUSH rule of its own, whose id is one byte.
        assert!(self.pool_max <= 256, "a simulation can make at most 256 pools");
        let (name, pg_num) = (name.into(), DEFAULT_PG_NUM);
        let pool =
            PoolDraft { name, size, pg_num, osds: Vec::new(), is_at_quota: false, snapshots: 0 };
        self.pools.insert(self.pool_max, pool);
        self.place_pool(self.pool_max, osds);
        self.pool_max
    }

    /// Makes the OSDs that do not exist yet, as `ceph osd new` does.
    pub(super) fn create_osds(&mut self, ids: &[u32]) {
        ids.iter().for_each(|id| _ = self.osds.entry(*id).or_default());
    }

    #[track_caller]
    fn pool(&mut self, id: i64) -> &mut PoolDraft {
        self.pools.get_mut(&id).expect("the map has no pool with this id")
    }

    /// Deletes a pool, as `ceph osd pool rm` does.
    pub fn delete_pool(&mut self, pool: i64) {
        self.pool(pool);
        self.pools.remove(&pool);
        self.pg_upmap.retain(|pg, _| pg.pool != pool);
        self.pg_temp.retain(|pg, _| pg.pool != pool);
    }

    /// Sets how many OSDs hold each object, as `ceph osd pool set size` does. The `min_size` stays 1.
    pub fn set_size(&mut self, pool: i64, size: u8) {
        self.pool(pool).size = size;
    }

    /// Splits or merges a pool's PGs at once, as `ceph osd pool set pg_num` does in steps.
    ///
    /// # Panics
    /// Panics if `pg_num` is 0.
    pub fn set_pg_num(&mut self, pool: i64, pg_num: u32) {
        assert!(pg_num > 0, "a pool needs a PG");
        self.pool(pool).pg_num = pg_num;
    }

    /// Says whether a pool has reached the limit of `ceph osd pool set-quota`.
    pub fn set_full(&mut self, pool: i64, is_full: bool) {
        self.pool(pool).is_at_quota = is_full;
    }

    /// Makes a snapshot of a pool, as `ceph osd pool mksnap` does. Returns its id.
    pub fn create_snapshot(&mut self, pool: i64) -> u64 {
        let pool = self.pool(pool);
        pool.snapshots += 1;
        pool.snapshots
    }

    /// Spreads a pool over these OSDs, as `ceph osd pool set crush_rule` does.
    pub fn place_pool(&mut self, pool: i64, osds: &[u32]) {
        self.create_osds(osds);
        self.pool(pool).osds = osds.into();
    }

    /// Places a PG on these OSDs, with its primary first, as `ceph osd pg-upmap` does. An empty list leaves
    /// the PG to CRUSH again.
    pub fn place_pg(&mut self, pg: PgId, osds: &[u32]) {
        self.create_osds(osds);
        set_or_remove(&mut self.pg_upmap, pg, osds);
    }

    /// Makes these OSDs a PG's acting set, as `ceph osd pg-temp` does. An empty list ends that.
    pub fn set_pg_temp(&mut self, pg: PgId, osds: &[u32]) {
        set_or_remove(&mut self.pg_temp, pg, osds);
    }

    /// Marks an OSD down, as `ceph osd down` does. One that still runs boots again, unless `noup` is set.
    pub fn mark_down(&mut self, osd: u32) {
        self.osds.entry(osd).or_default().addrs = None;
    }

    /// Keeps OSDs from booting, or lets them, as `ceph osd set noup` and `unset noup` do.
    pub fn set_noup(&mut self, has_noup: bool) {
        self.has_noup = has_noup;
    }

    /// Has the clients hold back their requests, or go on, as `ceph osd pause` and `unpause` do.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    /// Fences every client on a host, as `ceph osd blocklist add` does.
    pub fn blocklist(&mut self, host: Host) {
        self.blocklist.insert(host);
    }

    /// Admits a host's clients again, as `ceph osd blocklist rm` does.
    pub fn unblocklist(&mut self, host: Host) {
        self.blocklist.remove(&host);
    }
}

fn set_or_remove(table: &mut BTreeMap<PgId, Vec<u32>>, pg: PgId, osds: &[u32]) {
    match osds {
        [] => table.remove(&pg),
        _ => table.insert(pg, osds.into()),
    };
}
