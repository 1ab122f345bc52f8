//! As much of the monitor map and the OSD map as addresses and up or down need.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{AddrList, Decode, Decoder};

use super::Uuid;
use crate::{DecodeError, EntityAddr};

const EXISTS: u32 = 1;
const UP: u32 = 2;

/// Only the leading fields are read, which later versions have always kept.
const ANY_VERSION: u8 = u8::MAX;

/// A versioned structure that is passed over.
struct Skipped;

impl Decode for Skipped {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        input.versioned("a map", ANY_VERSION).map(|_| Self)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct MonMap {
    pub addrs: Vec<EntityAddr>,
}

struct MonInfo(AddrList);

impl Decode for MonInfo {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok(Self(input.versioned("a monitor", ANY_VERSION)?.1.get::<(Bytes, _)>()?.1))
    }
}

impl Decode for MonMap {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_, mut map) = input.versioned("the monitor map", ANY_VERSION)?;
        let (_identity_and_times, _features): ([u8; 36], (Skipped, Skipped)) = map.get()?;
        let monitors: Vec<(Bytes, MonInfo)> = map.get()?;
        Ok(Self { addrs: monitors.into_iter().flat_map(|(_, info)| info.0.0).collect() })
    }
}

/// The cluster's OSDs and pools at one epoch.
#[derive(Clone, Debug, Default)]
pub struct OsdMap {
    fsid: Uuid,
    epoch: u32,
    pools: Vec<Pool>,
    osds: Vec<Option<OsdInfo>>,
}

/// One pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pool {
    /// Its number.
    pub id: i64,
    /// Its name.
    pub name: String,
    /// How many OSDs hold each object.
    pub size: u8,
}

/// One OSD.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OsdInfo {
    /// Whether it is up.
    pub up: bool,
    /// What tells it from another OSD that once had its number.
    pub uuid: Uuid,
    /// Where it listens, or last did.
    pub addrs: Option<OsdAddrs>,
}

/// The four addresses of an OSD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OsdAddrs {
    /// For clients.
    pub public: EntityAddr,
    /// For other OSDs.
    pub cluster: EntityAddr,
    /// For heartbeats on the public network.
    pub heartbeat_front: EntityAddr,
    /// For heartbeats on the cluster network.
    pub heartbeat_back: EntityAddr,
}

impl OsdAddrs {
    /// The addresses, in the order of the fields.
    pub(crate) fn all(self) -> [EntityAddr; 4] {
        [self.public, self.cluster, self.heartbeat_front, self.heartbeat_back]
    }

    pub(crate) fn new([public, cluster, heartbeat_front, heartbeat_back]: [EntityAddr; 4]) -> Self {
        Self { public, cluster, heartbeat_front, heartbeat_back }
    }
}

struct PoolSize(u8);

impl Decode for PoolSize {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok(Self(input.versioned("a pool", ANY_VERSION)?.1.get::<(u8, _)>()?.1))
    }
}

impl OsdMap {
    /// Reads a whole map, as `ceph osd getmap` gives it.
    pub(crate) fn decode(bytes: &Bytes) -> Result<Self, DecodeError> {
        let (_, mut whole) = Decoder::new(bytes).versioned("the OSD map", ANY_VERSION)?;
        let (_, mut clients) = whole.versioned("the OSD map", ANY_VERSION)?;
        let (fsid, (epoch, _times)): (_, (_, [u8; 16])) = clients.get()?;
        let sizes: Vec<(i64, PoolSize)> = clients.get()?;
        let names: Vec<(i64, Bytes)> = clients.get()?;
        let (_counts_and_flags, (states, _weights)): ([u8; 12], (Vec<u32>, Vec<u32>)) =
            clients.get()?;
        let public: Vec<AddrList> = clients.get()?;

        let (_, mut osds) = whole.versioned("the OSD map", ANY_VERSION)?;
        let (back, _histories): (Vec<AddrList>, Vec<[u8; 25]>) = osds.get()?;
        let (_blocklist, cluster): (Vec<(Option<EntityAddr>, u64)>, Vec<AddrList>) = osds.get()?;
        let (_snapshot, uuids): ((u32, Bytes), Vec<Uuid>) = osds.get()?;
        let (_extras, front): (Vec<Skipped>, Vec<AddrList>) = osds.get()?;

        let osd = |(id, state): (usize, u32)| {
            let addrs = || {
                let [a, b, c, d] =
                    [&public, &cluster, &front, &back].map(|all| all.get(id)?.0.first().copied());
                Some(OsdAddrs::new([a?, b?, c?, d?]))
            };
            let uuid = uuids.get(id).copied().unwrap_or_default();
            (state & EXISTS != 0).then(|| OsdInfo { up: state & UP != 0, uuid, addrs: addrs() })
        };
        // Both lists are in the order of the ids.
        let pool = |((id, PoolSize(size)), (_, name)): (_, (_, Bytes))| Pool {
            id,
            name: String::from_utf8_lossy(&name).into(),
            size,
        };
        let pools = sizes.into_iter().zip(names).map(pool).collect();
        Ok(Self { fsid, epoch, pools, osds: states.into_iter().enumerate().map(osd).collect() })
    }

    /// The cluster's identity.
    pub fn fsid(&self) -> Uuid {
        self.fsid
    }

    /// The numbers of the OSDs that are up, in order.
    pub fn up_osds(&self) -> impl Iterator<Item = u32> {
        self.osds
            .iter()
            .zip(0..)
            .filter(|(osd, _)| osd.as_ref().is_some_and(|it| it.up))
            .map(|(_, id)| id)
    }

    /// Its epoch.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// The pools.
    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    /// The OSD with this number, if there is one.
    pub fn osd(&self, id: u32) -> Option<&OsdInfo> {
        self.osds.get(id as usize)?.as_ref()
    }
}
