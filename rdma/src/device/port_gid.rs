//! [`PortGid`]: the local end of a QP's path.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv6Addr, SocketAddrV6, UdpSocket};
use std::sync::Arc;

use osd_net_msgr::{Error, RdmaFaultKind};

use super::settings::Settings;
use crate::verbs::{AhAttr, DeviceCaps, Gid, Port, PortKind};

const MIN_MTU: u16 = 256;

/// One port of a device, together with one of its GIDs and one of its partitions.
#[derive(Clone, Debug)]
pub struct PortGid {
    /// The device's name.
    pub device: String,
    /// The port number.
    pub port: u8,
    /// The source GID.
    pub gid: Gid,
    /// The kind of network.
    pub kind: PortKind,
    pub(crate) lid: u16,
    /// The port's active MTU in bytes.
    pub(crate) mtu: u16,
    pub(crate) pkey_index: u16,
    /// The port's P_Key table, on InfiniBand.
    pkeys: Arc<[u16]>,
    pub(super) caps: DeviceCaps,
    /// Whether an IPoIB interface has selected the port, so that its peers are on InfiniBand too.
    pub(crate) is_by_ipoib: bool,
    /// All of the port's GIDs that the options allow.
    gids: Arc<[Gid]>,
}

/// The kernel finds a path on RoCE only between two GIDs of the same class.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum GidClass {
    Ipv4,
    LinkLocal,
    Ipv6,
}

fn class_of(gid: Ipv6Addr) -> GidClass {
    match gid.to_ipv4_mapped() {
        Some(_) => GidClass::Ipv4,
        None if gid.is_unicast_link_local() => GidClass::LinkLocal,
        None => GidClass::Ipv6,
    }
}

/// A port has its link-local GID even with IPv6 off, and no peer can then resolve it. Only an address
/// that the interface really has can be bound.
fn is_assigned(gid: &Gid) -> bool {
    !gid.value.is_unicast_link_local()
        || UdpSocket::bind(SocketAddrV6::new(gid.value, 0, 0, gid.ifindex)).is_ok()
}

impl PortGid {
    pub(super) fn new(port: &Port, gid: Gid, pkey_index: u16, is_by_ipoib: bool) -> Self {
        let Port { number, kind, lid, mtu, caps, .. } = *port;
        let (device, gids) = (port.device.clone(), port.gids[..].into());
        let pkeys = port.pkeys[..].into();
        Self {
            device,
            port: number,
            kind,
            gid,
            lid,
            mtu,
            pkey_index,
            pkeys,
            caps,
            is_by_ipoib,
            gids,
        }
    }

    /// Returns whether a QP that was made for `other` would do for this one.
    pub(crate) fn is_same_path(&self, other: &Self) -> bool {
        let path = |it: &Self| (it.port, it.gid, it.lid, it.mtu, it.pkey_index);
        self.device == other.device && path(self) == path(other)
    }

    /// Returns whether `ports` shows this port as active, with the same LID, GID entry and P_Key.
    pub(super) fn is_active_in(&self, ports: &[Port]) -> bool {
        let index = usize::from(self.pkey_index);
        ports.iter().any(|port| {
            (port.number, port.lid) == (self.port, self.lid)
                && port.active
                && port.gids.contains(&self.gid)
                && port.pkeys.get(index) == self.pkeys.get(index)
        })
    }

    /// Returns the wire code of a GID's network: 0 for InfiniBand, or else the RoCE version.
    fn network_type_of(&self, gid: Gid) -> u8 {
        if self.kind == PortKind::Roce { 1 + u8::from(gid.roce_v2) } else { 0 }
    }

    pub(crate) fn network_type(&self) -> u8 {
        self.network_type_of(self.gid)
    }

    /// Returns the entries that have this GID's address, one for each RoCE version.
    fn versions(&self) -> impl Iterator<Item = Gid> {
        let has_address = |it: &Gid| (it.value, it.ifindex) == (self.gid.value, self.gid.ifindex);
        self.gids.iter().copied().filter(has_address)
    }

    /// Returns a bit for each network type that this address has.
    pub(crate) fn network_types(&self) -> u8 {
        self.versions().fold(0, |bits, gid| bits | 1 << self.network_type_of(gid))
    }

    /// Checks a peer's endpoint, and returns this port with the latest RoCE version that both have.
    pub(crate) fn agree_with(&self, network_types: u8, mtu: u16) -> Result<Self, Error> {
        if mtu < MIN_MTU || !mtu.is_power_of_two() {
            return Err(Error::Protocol("an RDMA endpoint has an impossible MTU".into()));
        }
        let is_shared = |gid: &Gid| network_types >> self.network_type_of(*gid) & 1 != 0;
        let shared = self.versions().filter(is_shared).max_by_key(|gid| gid.roce_v2);
        let advice = "use InfiniBand on both, or the same version of RoCE";
        shared.map(|gid| Self { gid, ..self.clone() }).ok_or_else(|| {
            Error::rdma(format!("the two sides are on different kinds of RDMA network: {advice}"))
        })
    }

    /// Returns this port with one GID of each class and RoCE version that it has.
    pub(crate) fn with_each_kind_of_gid(&self) -> Vec<Self> {
        let kinds = self.gids.iter().map(|gid| ((class_of(gid.value), gid.roce_v2), *gid));
        kinds
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .map(|gid| Self { gid, ..self.clone() })
            .collect()
    }

    /// Returns this port as a stock Ceph peer with the GID `peer` needs it: on P_Key index 0, and with
    /// a GID of the same class. Ceph's default is the first link-local one.
    pub(crate) fn for_ceph_peer(&self, peer: Option<Ipv6Addr>) -> Result<Self, Error> {
        let on_index_0 = Self { pkey_index: 0, ..self.clone() };
        let Some(peer) = peer.filter(|it| self.kind == PortKind::Roce && !it.is_multicast()) else {
            return Ok(on_index_0);
        };
        let others =
            self.gids.iter().filter(|gid| gid.ifindex == self.gid.ifindex && is_assigned(gid));
        match std::iter::once(&self.gid)
            .chain(others)
            .find(|gid| class_of(gid.value) == class_of(peer))
        {
            Some(gid) => Ok(Self { gid: *gid, ..on_index_0 }),
            None => Err(self.unfit_gid_error(peer)),
        }
    }

    /// Returns the error for a stock Ceph peer that no GID of this port can reach.
    pub(crate) fn unfit_gid_error(&self, peer: Ipv6Addr) -> Error {
        Error::Rdma(RdmaFaultKind::Gid.because(format!(
            "Ceph uses the GID {}, and {} has none that reaches it: on both sides, set \
             ms_async_rdma_gid_idx to the GID of the IP address, which `ibv_devinfo -v` lists",
            peer.to_canonical(),
            self.device
        )))
    }

    /// Returns the address vector from this port and GID to a peer's.
    pub(crate) fn ah_attr(&self, dgid: Ipv6Addr, dlid: u16, settings: &Settings) -> AhAttr {
        AhAttr {
            port_num: self.port,
            sgid_index: self.gid.index,
            sl: settings.service_level,
            traffic_class: settings.traffic_class,
            dgid,
            dlid,
        }
    }

    /// Returns the error for an address vector that the device could not resolve.
    pub(crate) fn no_path_error(&self, ah_attr: &AhAttr, cause: &io::Error) -> Error {
        let (name, gid) = (&self.device, ah_attr.dgid.to_canonical());
        let is_mismatch =
            self.kind == PortKind::Roce && class_of(self.gid.value) != class_of(ah_attr.dgid);
        let (kind, advice) = match is_mismatch {
            true => (
                RdmaFaultKind::Gid,
                "the two GIDs are of different kinds, so check ms_async_rdma_gid_idx on both hosts",
            ),
            false => (RdmaFaultKind::Other, "check the routes"),
        };
        kind.because(format!("{name} finds no path to {gid} ({cause}): {advice}")).into()
    }

    /// Says what to check if packets do not get through.
    pub(crate) fn path_advice(&self) -> &'static str {
        match self.kind {
            PortKind::InfiniBand => {
                "check the link, and that both ports are in the same partition (P_Key)"
            }
            PortKind::Roce if self.gid.roce_v2 => {
                "check the link, the MTU and any firewall on UDP 4791"
            }
            _ => "check the link and the MTU",
        }
    }
}
