//! What the OSD map says about one OSD.

use std::sync::Arc;

use osd_net_msgr::wire::codec::AddrVec;

use crate::rados::Uuid;
use crate::{EntityAddr, encoded};

// These are the bits of an OSD's state, Ceph's `CEPH_OSD_*`.
pub(super) const EXISTS: u32 = 1;
pub(crate) const UP: u32 = 1 << 1;
pub(super) const AUTOOUT: u32 = 1 << 2;
pub(super) const NEW: u32 = 1 << 3;
const DESTROYED: u32 = 1 << 7;
pub(super) const NOUP: u32 = 1 << 8;
pub(super) const STOP: u32 = 1 << 12;

/// With this affinity, an OSD is the primary wherever CRUSH puts it first.
pub(super) const FULL_AFFINITY: u32 = 0x1_0000;

/// An OSD of the [`OsdMap`](crate::cluster::OsdMap).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OsdInfo {
    /// Whether the map shows the OSD up.
    pub up: bool,
    /// The UUID, which tells this OSD from an earlier one with the same id.
    pub uuid: Uuid,
    /// The addresses on which the OSD listens, or last listened.
    pub addrs: Option<OsdAddrs>,
    /// The epoch in which the OSD was last marked up.
    pub up_from: u32,
    /// The latest epoch at which the OSD has told the monitors that it was up.
    pub up_thru: u32,
    /// The epoch in which the OSD was last marked down.
    pub down_at: u32,
    /// This rises when the OSD's store is given up, by `ceph osd lost` or by a boot with an empty one.
    pub lost_at: u32,
    /// The latest epoch at which the OSD is known to have served nothing. Its read leases from before have ended.
    pub dead_epoch: u32,
    /// The feature bits with which the OSD last booted.
    pub features: u64,
    pub(super) primary_affinity: u32,
    state: u32,
    /// The whole lists that `addrs` are taken from, in the order of its fields.
    addr_vecs: Arc<[AddrVec; 4]>,
}

encoded! {
    /// `osd_xinfo_t`, with what the monitors have learnt about an OSD.
    pub(crate) struct ExtraInfo [version 3, compat 1, 0 => 4] {
        down_stamp_and_lagginess: [u8; 16],
        features: u64,
        _: u32 = |_| 0,
        _: u64 [since 4] = |_| 0,
        dead_epoch: u32 [since 4],
    }
}

impl OsdInfo {
    pub(super) fn set_extra(&mut self, extra: &ExtraInfo) {
        (self.features, self.dead_epoch) = (extra.features, extra.dead_epoch);
    }

    /// Returns the entry of an id that no OSD has.
    pub(super) fn unused() -> Self {
        let (uuid, addr_vecs) = Default::default();
        Self {
            up: false,
            uuid,
            addrs: None,
            up_from: 0,
            up_thru: 0,
            down_at: 0,
            lost_at: 0,
            dead_epoch: 0,
            features: 0,
            primary_affinity: FULL_AFFINITY,
            state: 0,
            addr_vecs,
        }
    }

    pub(crate) fn state(&self) -> u32 {
        self.state
    }

    pub(super) fn set_state(&mut self, state: u32) {
        (self.state, self.up) = (state, state & UP != 0);
    }

    pub(super) fn set_addrs(&mut self, addr_vecs: [AddrVec; 4]) {
        self.addrs = OsdAddrs::first_of(&addr_vecs);
        self.addr_vecs = addr_vecs.into();
    }

    /// Returns the OSD's addresses in the families of `ours`, as far as it has them.
    pub(crate) fn addrs_towards(&self, ours: OsdAddrs) -> Option<OsdAddrs> {
        let ours = ours.to_array();
        OsdAddrs::if_complete(std::array::from_fn(|index| {
            self.addr_vecs[index].msgr2_towards(ours[index].socket())
        }))
    }

    pub(crate) fn cluster_addr_vec(&self) -> &AddrVec {
        &self.addr_vecs[1]
    }

    /// Returns all public addresses, by which the monitors identify the OSD's process.
    pub(crate) fn public_addr_vec(&self) -> &AddrVec {
        &self.addr_vecs[0]
    }

    /// Returns whether no process has booted since `ceph osd new` made this OSD.
    pub fn is_new(&self) -> bool {
        self.up_from == 0 || self.state & NEW != 0
    }

    /// Returns whether `ceph osd destroy` has been run for this OSD.
    pub fn is_destroyed(&self) -> bool {
        self.state & DESTROYED != 0
    }

    /// Returns whether `ceph osd stop` has been run for this OSD since it was last marked up.
    pub(crate) fn is_stopped(&self) -> bool {
        self.state & STOP != 0
    }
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
    /// Takes the first msgr2 address of each list.
    pub(crate) fn first_of(addr_vecs: &[AddrVec; 4]) -> Option<Self> {
        Self::if_complete(addr_vecs.each_ref().map(|addrs| addrs.msgr2().next()))
    }

    fn if_complete([public, cluster, front, back]: [Option<EntityAddr>; 4]) -> Option<Self> {
        Some(Self::from_array([public?, cluster?, front?, back?]))
    }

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
