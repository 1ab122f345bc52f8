use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Settings;
use crate::wire::banner::{self, Banner};
use crate::wire::control::{FLAG_LOSSY, Ident};
use crate::{EntityAddr, EntityName};

/// The feature bits of Ceph 16, whose encodings every later release still speaks.
pub const FEATURES: u64 = 0x3f01_cfb9_fffd_ffff;

/// `MSG_ADDR2`: msgr2's own frames need this address encoding.
const REQUIRED_FEATURES: u64 = 1 << 59;

/// What all of one messenger's sessions know about their own side.
pub struct Local {
    /// The name that peers see.
    pub name: EntityName,
    /// Deadlines and limits.
    pub settings: Settings,
    /// The protocol features on offer.
    pub banner: Banner,
    /// The listening address, once there is one.
    pub bound: OnceLock<EntityAddr>,
    /// Tells this messenger from the others on its host while it does not listen.
    nonce: u32,
    global_seq: AtomicU64,
}

impl Local {
    /// `first_seq` should be above any that an earlier process at this address used, such as the
    /// wall clock: Ceph takes a peer whose numbers went back for a stale one.
    pub fn new(name: EntityName, settings: Settings, nonce: u32, first_seq: u64) -> Self {
        // It costs the handshake a round trip, so it is offered only when it is wanted.
        let compression = if settings.compression.is_empty() { 0 } else { banner::COMPRESSION };
        Self {
            name,
            settings,
            banner: Banner { supported: banner::REVISION_1 | compression, required: 0 },
            bound: OnceLock::new(),
            nonce,
            global_seq: first_seq.into(),
        }
    }

    /// Our address for a peer that reaches this host at `ip`.
    pub(super) fn addr_on(&self, ip: IpAddr) -> EntityAddr {
        match self.bound.get() {
            Some(bound) if !bound.socket().ip().is_unspecified() => *bound,
            Some(bound) => {
                EntityAddr::new(SocketAddr::new(ip, bound.socket().port()), bound.nonce())
            }
            None => EntityAddr::new(SocketAddr::new(ip, 0), self.nonce),
        }
    }

    /// The address that picks the device for a link whose socket has `ip`. The routes choose a
    /// dialled socket's, so the one that we listen on comes first.
    pub fn fabric_ip(&self, ip: IpAddr) -> IpAddr {
        Some(self.addr_on(ip).socket().ip()).filter(|bound| !bound.is_loopback()).unwrap_or(ip)
    }

    pub(super) fn next_global_seq(&self) -> u64 {
        self.global_seq.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn ident(&self, lossy: bool, cookie: u64) -> Ident {
        Ident {
            id: self.name.id(),
            global_seq: self.next_global_seq(),
            supported: FEATURES,
            required: REQUIRED_FEATURES,
            flags: if lossy { FLAG_LOSSY } else { 0 },
            cookie,
        }
    }
}

/// The features that both sides have.
pub(super) fn common_features(peer: &Ident) -> u64 {
    FEATURES & peer.supported
}

/// The features that we need and the peer lacks.
pub(super) fn missing_features(peer: &Ident) -> u64 {
    REQUIRED_FEATURES & !peer.supported
}
