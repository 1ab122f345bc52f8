//! This side's identity: the name, address, banner and features that all of a messenger's sessions
//! present to their peers.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Settings;
use crate::wire::banner::{self, Banner};
use crate::wire::control::{FLAG_LOSSY, Ident};
use crate::{EntityAddr, EntityName};

/// The feature bits of Ceph 16, whose encodings every later release still speaks.
pub const FEATURES: u64 = 0x3f01_cfb9_fffd_ffff;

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
