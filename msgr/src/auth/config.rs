//! The choice of authentication methods and connection modes, by the type of the peer.

use std::sync::Arc;

use super::Credentials;
use crate::{EntityType, Mode};

/// The authentication methods and connection modes that a messenger uses.
#[derive(Clone, Debug)]
pub struct AuthConfig {
    /// With these credentials the messenger connects by cephx, and never by "none".
    pub connect_with: Option<Arc<Credentials>>,
    /// With these credentials it verifies the tickets of peers that connect to it.
    pub accept_with: Option<Arc<Credentials>>,
    /// The methods that it accepts from daemons, from `auth_cluster_required`.
    pub cluster_methods: AuthMethods,
    /// The methods that it accepts from clients, from `auth_service_required`.
    pub service_methods: AuthMethods,
    /// The modes towards monitors and managers, best first.
    pub monitor_modes: Vec<Mode>,
    /// The modes between daemons.
    pub cluster_modes: Vec<Mode>,
    /// The modes of a client towards a daemon.
    pub client_modes: Vec<Mode>,
    /// The modes of a daemon towards a client.
    pub service_modes: Vec<Mode>,
}

/// A set of authentication methods.
#[derive(Clone, Copy, Debug)]
pub struct AuthMethods {
    /// The peer presents a ticket, and proves that it has the session key.
    pub cephx: bool,
    /// The peer only states a name.
    pub none: bool,
}

impl AuthMethods {
    /// This set has only cephx.
    pub const CEPHX: Self = Self { cephx: true, none: false };
    /// This set has only "none".
    pub const NONE: Self = Self { cephx: false, none: true };
}

impl Default for AuthConfig {
    fn default() -> Self {
        let usual = || vec![Mode::Crc, Mode::Secure];
        Self {
            connect_with: None,
            accept_with: None,
            cluster_methods: AuthMethods::NONE,
            service_methods: AuthMethods::NONE,
            monitor_modes: vec![Mode::Secure, Mode::Crc],
            cluster_modes: usual(),
            client_modes: usual(),
            service_modes: usual(),
        }
    }
}

impl AuthConfig {
    /// Returns the methods that a connecting peer may use. An unknown type counts as a daemon.
    pub(crate) fn methods(&self, peer: EntityType) -> AuthMethods {
        if peer == EntityType::CLIENT { self.service_methods } else { self.cluster_methods }
    }

    /// Returns the modes that are allowed between these two types, best first.
    pub(crate) fn modes(&self, us: EntityType, peer: EntityType) -> &[Mode] {
        match (us, peer) {
            (_, EntityType::MON | EntityType::MGR) => &self.monitor_modes,
            (EntityType::CLIENT, _) => &self.client_modes,
            (_, EntityType::CLIENT) => &self.service_modes,
            _ => &self.cluster_modes,
        }
    }
}
