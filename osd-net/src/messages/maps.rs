//! Decodes the parts of Ceph's `MonMap` and `OSDMap` that give addresses, up or down, and pools.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{AddrVec, Decode, Decoder};

use super::uuid::Uuid;
use crate::{DecodeError, EntityAddr};

// The bits of an OSD's state.
const CEPH_OSD_EXISTS: u32 = 1;
const CEPH_OSD_UP: u32 = 2;

/// Any version of a structure is accepted, because only its leading fields are read, and later
/// versions have always kept those.
const ANY_VERSION: u8 = u8::MAX;

/// A versioned structure whose content is skipped.
struct Skipped;

impl Decode for Skipped {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        input.versioned("a map", ANY_VERSION).map(|_| Self)
    }
}

/// The monitors' msgr2 addresses, out of Ceph's `MonMap`.
#[derive(Clone, Debug, Default)]
pub(crate) struct MonMap {
    pub(crate) addrs: Vec<EntityAddr>,
}

/// The addresses out of a `mon_info_t`.
struct MonInfo(AddrVec);

impl Decode for MonInfo {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_, mut info) = input.versioned("a monitor", ANY_VERSION)?;
        let (_name, addrs): (Bytes, _) = info.get()?;
        Ok(Self(addrs))
    }
}

impl Decode for MonMap {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_, mut map) = input.versioned("the monitor map", ANY_VERSION)?;
        let (_fsid_epoch_and_times, _features): ([u8; 36], (Skipped, Skipped)) = map.get()?;
        let monitors: Vec<(Bytes, MonInfo)> = map.get()?;
        Ok(Self { addrs: monitors.into_iter().flat_map(|(_, info)| info.0.0).collect() })
    }
}

/// The cluster's OSDs and pools at one epoch: the part of Ceph's `OSDMap` that a network needs.
///
/// There is no CRUSH map here. [`Monitor::locate`](crate::cluster::Monitor::locate) asks the
/// monitors where an object belongs. The default value is an empty map at epoch 0.
#[derive(Clone, Debug, Default)]
pub struct OsdMap {
    fsid: Uuid,
    epoch: u32,
    pools: Vec<Pool>,
    osds: Vec<Option<OsdInfo>>,
}

/// A pool of the [`OsdMap`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pool {
    /// The pool's id.
    pub id: i64,
    /// The pool's name.
    pub name: String,
    /// How many OSDs hold each object.
    pub size: u8,
}

/// An OSD of the [`OsdMap`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OsdInfo {
    /// Whether the map shows the OSD up.
    pub up: bool,
    /// The UUID, which tells this OSD from an earlier one with the same id.
    pub uuid: Uuid,
    /// The addresses on which the OSD listens, or last listened.
    pub addrs: Option<OsdAddrs>,
}

/// The four addresses of an OSD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OsdAddrs {
    /// The address for clients.
    pub public: EntityAddr,
    /// The address for other OSDs.
    pub cluster: EntityAddr,
    /// The address for heartbeats on the public network.
    pub heartbeat_front: EntityAddr,
    /// The address for heartbeats on the cluster network.
    pub heartbeat_back: EntityAddr,
}

impl OsdAddrs {
    /// Returns the addresses in the order of the fields.
    pub(crate) fn to_array(self) -> [EntityAddr; 4] {
        [self.public, self.cluster, self.heartbeat_front, self.heartbeat_back]
    }

    pub(crate) fn from_array(
        [public, cluster, heartbeat_front, heartbeat_back]: [EntityAddr; 4],
    ) -> Self {
        Self { public, cluster, heartbeat_front, heartbeat_back }
    }
}

/// The replica count out of a `pg_pool_t`.
struct PoolSize(u8);

impl Decode for PoolSize {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_, mut pool) = input.versioned("a pool", ANY_VERSION)?;
        let (_type, size): (u8, _) = pool.get()?;
        Ok(Self(size))
    }
}

impl OsdMap {
    /// Decodes a full map, as `ceph osd getmap` gives it.
    pub(crate) fn decode(bytes: &Bytes) -> Result<Self, DecodeError> {
        let (_, mut map) = Decoder::new(bytes).versioned("the OSD map", ANY_VERSION)?;

        // The first part is what clients need.
        let (_, mut part) = map.versioned("the OSD map", ANY_VERSION)?;
        let (fsid, (epoch, _created_and_modified)): (_, (_, [u8; 16])) = part.get()?;
        let pool_sizes: Vec<(i64, PoolSize)> = part.get()?;
        let pool_names: Vec<(i64, Bytes)> = part.get()?;
        let _pool_max_flags_and_max_osd: [u8; 12] = part.get()?;
        let (states, _weights): (Vec<u32>, Vec<u32>) = part.get()?;
        let public: Vec<AddrVec> = part.get()?;

        // The second part is what only OSDs need.
        let (_, mut part) = map.versioned("the OSD map", ANY_VERSION)?;
        let (back, _osd_info): (Vec<AddrVec>, Vec<[u8; 25]>) = part.get()?;
        let (_blocklist, cluster): (Vec<(Option<EntityAddr>, u64)>, Vec<AddrVec>) = part.get()?;
        let (_cluster_snapshot, uuids): ((u32, Bytes), Vec<Uuid>) = part.get()?;
        let (_osd_xinfo, front): (Vec<Skipped>, Vec<AddrVec>) = part.get()?;

        let addrs_of = |id: usize| {
            let first = |by_osd: &[AddrVec]| by_osd.get(id)?.0.first().copied();
            Some(OsdAddrs {
                public: first(&public)?,
                cluster: first(&cluster)?,
                heartbeat_front: first(&front)?,
                heartbeat_back: first(&back)?,
            })
        };
        let osd = |(id, state): (usize, u32)| {
            (state & CEPH_OSD_EXISTS != 0).then(|| OsdInfo {
                up: state & CEPH_OSD_UP != 0,
                uuid: uuids.get(id).copied().unwrap_or_default(),
                addrs: addrs_of(id),
            })
        };
        let pool = |((id, PoolSize(size)), (_, name)): (_, (_, Bytes))| Pool {
            id,
            name: String::from_utf8_lossy(&name).into(),
            size,
        };
        // Both lists are sorted by pool id, so they line up.
        let pools = pool_sizes.into_iter().zip(pool_names).map(pool).collect();
        Ok(Self { fsid, epoch, pools, osds: states.into_iter().enumerate().map(osd).collect() })
    }

    /// Makes a map that has pools but no OSDs.
    #[cfg(test)]
    pub(crate) fn with_pools(epoch: u32, pools: Vec<Pool>) -> Self {
        Self { epoch, pools, ..Self::default() }
    }

    /// Returns the cluster's UUID.
    pub fn fsid(&self) -> Uuid {
        self.fsid
    }

    /// Returns the ids of the OSDs that are up, in ascending order.
    pub fn up_osds(&self) -> impl Iterator<Item = u32> {
        self.osds
            .iter()
            .zip(0..)
            .filter(|(osd, _)| osd.as_ref().is_some_and(|osd| osd.up))
            .map(|(_, id)| id)
    }

    /// Returns the map's epoch.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Returns the pools, in the order of their ids.
    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    /// Returns the OSD with this id, if the map has one.
    pub fn osd(&self, id: u32) -> Option<&OsdInfo> {
        self.osds.get(id as usize)?.as_ref()
    }
}
