//! The configuration of the two processes in one run.

use std::sync::Arc;
use std::time::Duration;

use osd_net::{EntityAddr, EntityName, Mode, Policy};
use osd_net_msgr::auth::{AuthConfig, AuthMethods, Credentials};
use osd_net_msgr::proto::{LocalEntity, Settings};

use crate::keys;

pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub scenario: Scenario,
    pub auth: Auth,
    pub rdma: Rdma,
}

/// The policies of the two nodes. Node 0 is the client, where there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    Peers,
    LosslessClient,
    LossyClient,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auth {
    None,
    /// Both nodes demand cephx, and use this connection mode.
    Cephx(Mode),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rdma {
    Off,
    /// Only node 0 offers the upgrade, so every link stays on TCP.
    OneSided,
    Offered,
    /// Both nodes offer the upgrade, and node 0 has `ms_async_rdma_required`.
    Required,
}

impl Setup {
    /// Chooses by the seed's remainders, so that any 96 seeds in a row cover every combination.
    pub(super) fn of_seed(seed: u64) -> Self {
        use Scenario::{LosslessClient, LossyClient, Peers};
        let scenarios = [Peers, Peers, LosslessClient, LossyClient];
        let auths = [Auth::None, Auth::None, Auth::Cephx(Mode::Crc), Auth::Cephx(Mode::Secure)];
        let rdmas =
            [Rdma::Off, Rdma::Off, Rdma::OneSided, Rdma::Offered, Rdma::Offered, Rdma::Required];
        let seed = seed as usize;
        Self {
            scenario: scenarios[seed % 4],
            auth: auths[seed / 4 % 4],
            rdma: rdmas[seed / 16 % 6],
        }
    }

    pub(super) fn policy(self, node: usize) -> Policy {
        let policies = match self.scenario {
            Scenario::Peers => [Policy::lossless_peer(); 2],
            Scenario::LosslessClient => [Policy::lossless_client(), Policy::stateful_server()],
            Scenario::LossyClient => [Policy::lossy_client(), Policy::stateless_server()],
        };
        policies[node]
    }

    pub(super) fn is_lossy(self) -> bool {
        self.scenario == Scenario::LossyClient
    }

    pub(super) fn is_secure(self) -> bool {
        self.auth == Auth::Cephx(Mode::Secure)
    }

    pub(super) fn can_upgrade(self) -> bool {
        matches!(self.rdma, Rdma::Offered | Rdma::Required)
    }

    pub(super) fn can_connect(self, node: usize) -> bool {
        node == 0 || self.scenario == Scenario::Peers
    }

    /// Returns the identity of a process that has just started. Its `global_seq` counts from the
    /// start again, as Ceph's does. One in five speaks msgr2.0, unless secure mode rules that out.
    pub(super) fn boot(
        self,
        node: usize,
        addr: EntityAddr,
        rng: &mut fastrand::Rng,
    ) -> LocalEntity {
        let name = EntityName::osd(node as u32);
        // A stateful server may give up a client after the idle timeout, which is not tested here.
        let waits_for_ever = node == 1 && self.scenario == Scenario::LosslessClient;
        let settings = Settings {
            idle_timeout: if waits_for_ever { IDLE_TIMEOUT * 10_000 } else { IDLE_TIMEOUT },
            keepalive_interval: IDLE_TIMEOUT / 3,
            frame_timeout: IDLE_TIMEOUT / 2,
            initial_backoff: Duration::from_millis(20),
            max_backoff: Duration::from_secs(2),
            upgrade_timeout: Duration::from_millis([200, 3000][rng.usize(..2)]),
            send_queue_bytes: [1 << 10, 1 << 20][rng.usize(..2)],
            requires_rdma: node == 0 && self.rdma == Rdma::Required,
            auth: match self.auth {
                Auth::None => AuthConfig::default(),
                Auth::Cephx(mode) => cephx(keys::credentials(&name.to_string(), self.key()), mode),
            },
            ..Settings::default()
        };
        let mut local = LocalEntity::new(name, settings, 0, 1);
        assert!(local.set_addrs(addr.into()));
        if rng.u8(..5) == 0 && !self.is_secure() {
            local.banner.supported = 0;
        }
        if self.can_upgrade() || node == 0 && self.rdma == Rdma::OneSided {
            local.enable_rdma();
        }
        local
    }

    /// Returns the key of the nodes. Each of Ceph's two key types is used in some scenario.
    pub(super) fn key(self) -> &'static str {
        if self.scenario == Scenario::Peers { keys::AES_KEY } else { keys::AES256K_KEY }
    }
}

/// Returns the configuration of an OSD that allows only cephx, and only `mode`.
pub(super) fn cephx(credentials: Arc<Credentials>, mode: Mode) -> AuthConfig {
    AuthConfig {
        connect_with: Some(credentials.clone()),
        accept_with: Some(credentials),
        cluster_methods: AuthMethods::CEPHX,
        cluster_modes: vec![mode],
        ..AuthConfig::default()
    }
}
