//! The resources that the heartbeat tasks of all peers share.

use osd_net_msgr::runtime::WorkerView;
use tokio::sync::Notify;

use super::peer::Peer;
use crate::EntityName;
use crate::osd::heartbeat::{HeartbeatConfig, HeartbeatMessenger, PeerEvent};
use crate::process::network::Network;

/// The function that receives each peer's events.
pub(crate) type PeerEventCallback = Box<dyn Fn(&Peer, PeerEvent) + Send + Sync>;

/// The tasks hold this and not the table, so that dropping the table aborts them.
pub(crate) struct PeerContext {
    pub(crate) network: Network,
    /// The heartbeats run here, so that they never wait for a store's work.
    pub(super) for_heartbeats: Network,
    /// Their worker is inspected to detect a stall of our own.
    pub(super) workers: Vec<WorkerView>,
    /// The name of this OSD.
    pub(super) name: EntityName,
    /// The front and the back heartbeat messenger.
    pub(crate) heartbeat_messengers: [HeartbeatMessenger; 2],
    pub(super) on_event: PeerEventCallback,
    /// Wakes the failure reporter after each event.
    pub(crate) wake_failure_reporter: Notify,
}

impl PeerContext {
    pub(crate) fn new(
        (network, for_heartbeats): (&Network, Network),
        name: EntityName,
        heartbeat_messengers: [HeartbeatMessenger; 2],
        on_event: PeerEventCallback,
    ) -> Self {
        Self {
            network: network.clone(),
            workers: for_heartbeats.workers.views(),
            for_heartbeats,
            name,
            heartbeat_messengers,
            on_event,
            wake_failure_reporter: Notify::new(),
        }
    }

    pub(crate) fn config(&self) -> HeartbeatConfig {
        HeartbeatConfig::new(&self.network.live_config.current())
    }
}
