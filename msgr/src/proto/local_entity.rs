//! This side's identity: the name, address, banner and features that all of a messenger's sessions
//! present to their peers.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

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

/// The peer is of Ceph 17 or later, whose PG statistics have more fields.
pub const SERVER_QUINCY: u64 = 1 << 33;
/// An OSD refuses clients in the map's blocklisted ranges.
const RANGE_BLOCKLIST: u64 = 1 << 34;
/// Placement follows CRUSH's multi-step retry rules.
const CRUSH_MSR: u64 = 1 << 38;
/// The peer is of Ceph 19 or later. Clients then send version 9 of `MOSDOp`, and a scrub's reservation has a nonce.
pub const SERVER_SQUID: u64 = 1 << 49;
/// The peer is of Ceph 20 or later. A transaction then travels in two buffers, and erasure coding has new messages.
pub const SERVER_TENTACLE: u64 = 1 << 50;

/// This is `CEPH_FEATURE_MSG_ADDR2`, the address encoding that msgr2's own frames use.
pub(super) const REQUIRED_FEATURES: u64 = 1 << 59;

/// What all of one messenger's sessions know about their own side.
pub struct LocalEntity {
    pub(crate) name: EntityName,
    pub(crate) settings: Settings,
    /// The protocol features that each link offers.
    pub banner: Banner,
    /// The addresses that the messenger has begun to listen on, of both protocols and both families.
    bound: OnceLock<AddrVec>,
    /// What has been added to their nonces since.
    nonce_step: AtomicU32,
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
            bound: OnceLock::new(),
            nonce_step: AtomicU32::new(0),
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
    pub fn set_addrs(&self, addrs: AddrVec) -> bool {
        addrs.msgr2().count() > 0 && self.bound.set(addrs).is_ok()
    }

    /// Returns the addresses that peers are given. There are none while the messenger does not listen.
    pub(crate) fn addrs(&self) -> AddrVec {
        let step = self.nonce_step.load(Ordering::SeqCst);
        self.bound.get().map(|addrs| addrs.with_nonces_raised(step)).unwrap_or_default()
    }

    /// Returns the first of those addresses.
    pub fn my_addr(&self) -> Option<EntityAddr> {
        self.addrs().msgr2().next()
    }

    /// Gives the addresses a new nonce, so that peers take this side for another process. The step is Ceph's.
    pub(crate) fn renew_nonce(&self) {
        self.nonce_step.fetch_add(1_000_000, Ordering::SeqCst);
    }

    /// Returns the list to give to a peer that knows us as `addr`. It must be the whole list, since
    /// Ceph's clients drop a session whose list differs from the one in the OSD map.
    pub(super) fn addr_vec_with(&self, addr: EntityAddr) -> AddrVec {
        let whole = Some(self.addrs()).filter(|addrs| addrs.msgr2().any(|it| it == addr));
        whole.unwrap_or_else(|| addr.into())
    }

    /// Returns our msgr1 address in the family of `local`.
    pub(super) fn msgr1_addr_on(&self, local: SocketAddr) -> EntityAddr {
        self.addrs()
            .msgr1()
            .find(|addr| addr.socket().is_ipv4() == local.is_ipv4())
            .unwrap_or(local.into())
    }

    /// Returns our address for a peer that reaches this host at `ip`.
    pub(super) fn addr_on(&self, ip: IpAddr) -> EntityAddr {
        match self.my_addr() {
            Some(addr) if !addr.socket().ip().is_unspecified() => addr,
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
            supported: self.settings.features,
            required: REQUIRED_FEATURES,
            flags: if lossy { FLAG_LOSSY } else { 0 },
            cookie,
        }
    }
}
