//! This side's identity: the name, address, banner and features that all of a messenger's sessions
//! present to their peers.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Settings;
use crate::wire::banner::{self, Banner};
use crate::wire::codec::AddrVec;
use crate::wire::control::{FLAG_LOSSY, Ident};
use crate::{EntityAddr, EntityName};

/// The Ceph feature bits that osd-net has: those of Ceph 16, and the later ones below. Ceph 20's
/// bits for NVMe-oF gateways are left out.
pub const FEATURES: u64 = 0x3f01_cfb9_fffd_ffff
    | SERVER_QUINCY
    | RANGE_BLOCKLIST
    | CRUSH_MSR
    | SERVER_SQUID
    | SERVER_TENTACLE;

/// This changes only messages of peering and scrubbing, which osd-net leaves undecoded.
const SERVER_QUINCY: u64 = 1 << 33;
/// An OSD refuses clients in the map's blocklisted ranges.
const RANGE_BLOCKLIST: u64 = 1 << 34;
/// Placement follows CRUSH's multi-step retry rules.
const CRUSH_MSR: u64 = 1 << 38;
/// Clients send version 9 of `MOSDOp`.
const SERVER_SQUID: u64 = 1 << 49;
/// The OSD map's pools have more fields at their end.
const SERVER_TENTACLE: u64 = 1 << 50;

/// This is `CEPH_FEATURE_MSG_ADDR2`, the address encoding that msgr2's own frames use.
pub(super) const REQUIRED_FEATURES: u64 = 1 << 59;

/// What all of one messenger's sessions know about their own side.
pub struct LocalEntity {
    pub(crate) name: EntityName,
    pub(crate) settings: Settings,
    /// The protocol features that each link offers.
    pub banner: Banner,
    /// The address that the messenger listens on. It is set once, by `bind`.
    pub my_addr: OnceLock<EntityAddr>,
    /// All its addresses, of both protocols and both families. The first is `my_addr`.
    addr_vec: OnceLock<AddrVec>,
    /// While the messenger does not listen, this tells it from the others on its host.
    nonce: u32,
    global_seq: AtomicU64,
}

impl LocalEntity {
    /// Creates the identity of a messenger that does not listen yet, and has no RDMA.
    ///
    /// `global_seq` should be above any that an earlier process at this address used, as the wall
    /// clock is. Ceph takes a peer whose `global_seq` went back for a stale one.
    pub fn new(name: EntityName, settings: Settings, nonce: u32, global_seq: u64) -> Self {
        // Compression costs the handshake a round trip, so it is offered only when it is wanted.
        let compression = if settings.compression.is_empty() { 0 } else { banner::COMPRESSION };
        Self {
            name,
            settings,
            banner: Banner { supported: banner::REVISION_1 | compression, required: 0 },
            my_addr: OnceLock::new(),
            addr_vec: OnceLock::new(),
            nonce,
            global_seq: global_seq.into(),
        }
    }

    /// Makes the banner offer or require the upgrade to RDMA, as far as the settings ask for it.
    pub fn enable_rdma(&mut self) {
        if self.settings.offers_upgrade {
            self.banner.supported |= banner::UPGRADE;
            if self.settings.requires_rdma {
                self.banner.required |= banner::UPGRADE;
            }
        }
    }

    /// Sets the addresses that peers are given. Returns `false` if they have been set before.
    pub(crate) fn set_addrs(&self, addrs: AddrVec) -> bool {
        let first = addrs.msgr2().next();
        first.is_some_and(|addr| self.my_addr.set(addr).is_ok()) && self.addr_vec.set(addrs).is_ok()
    }

    /// Returns the list to give to a peer that knows us as `addr`. It must be the whole list, since
    /// Ceph's clients drop a session whose list differs from the one in the OSD map.
    pub(super) fn addr_vec_with(&self, addr: EntityAddr) -> AddrVec {
        let whole = self.addr_vec.get().filter(|addrs| addrs.msgr2().any(|it| it == addr));
        whole.cloned().unwrap_or_else(|| addr.into())
    }

    /// Returns our msgr1 address in the family of `local`.
    pub(super) fn msgr1_addr_on(&self, local: SocketAddr) -> EntityAddr {
        let mut addrs = self.addr_vec.get().into_iter().flat_map(AddrVec::msgr1);
        addrs.find(|addr| addr.socket().is_ipv4() == local.is_ipv4()).unwrap_or(local.into())
    }

    /// Returns our address for a peer that reaches this host at `ip`.
    pub(super) fn addr_on(&self, ip: IpAddr) -> EntityAddr {
        match self.my_addr.get() {
            Some(addr) if !addr.socket().ip().is_unspecified() => *addr,
            Some(addr) => EntityAddr::new(SocketAddr::new(ip, addr.socket().port()), addr.nonce()),
            None => EntityAddr::new(SocketAddr::new(ip, 0), self.nonce),
        }
    }

    /// Returns the IP address that selects the RDMA device and GID for a link. The address that we
    /// listen on is preferred, because the routing table chooses that of a connecting socket.
    pub(crate) fn rdma_ip(&self, socket_ip: IpAddr) -> IpAddr {
        let listening_ip = self.addr_on(socket_ip).socket().ip();
        if listening_ip.is_loopback() { socket_ip } else { listening_ip }
    }

    pub(super) fn next_global_seq(&self) -> u64 {
        self.global_seq.fetch_add(1, Ordering::Relaxed)
    }

    /// Returns the fields of a `CLIENT_IDENT` or `SERVER_IDENT` from this side.
    pub(super) fn ident(&self, lossy: bool, cookie: u64) -> Ident {
        Ident {
            gid: self.name.id(),
            global_seq: self.next_global_seq(),
            supported: FEATURES,
            required: REQUIRED_FEATURES,
            flags: if lossy { FLAG_LOSSY } else { 0 },
            cookie,
        }
    }
}
