//! The front or back heartbeat messenger of an OSD.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::handler::HeartbeatHandler;
use super::liveness::Liveness;
use super::map_sharing::MapSharing;
use super::ud::UdSource;
use crate::process::network::MessengerBuilder;
use crate::{Connection, EntityName, Messenger};

/// A messenger that carries only heartbeats, together with its handler. It serves both the
/// sessions that we open to ping peers, and those that peers open to ping us.
pub(crate) struct HeartbeatMessenger {
    pub(crate) messenger: Arc<dyn Messenger>,
    pub(super) handler: Arc<HeartbeatHandler>,
}

impl HeartbeatMessenger {
    /// Builds the messenger, but does not bind it. If its stack is RDMA, datagrams will use the
    /// device that has the address `local_ip`.
    pub(crate) fn new(
        builder: MessengerBuilder<'_>,
        local_ip: IpAddr,
        liveness: Arc<Liveness>,
        map_sharing: Arc<MapSharing>,
    ) -> Self {
        let ud_source = builder.ud_provider().map(|provider| UdSource { provider, local_ip });
        let handler = Arc::new(HeartbeatHandler::new(liveness, map_sharing, ud_source));
        Self { messenger: builder.for_heartbeats().build(handler.clone()), handler }
    }

    pub(crate) fn has_ping_from(&self, osd: u32, within: Duration) -> bool {
        self.handler.last_pings.get(&osd).is_some_and(|time| time.elapsed() < within)
    }

    /// Returns whether this OSD has pinged us, and has no session open for that any more.
    pub(crate) fn has_lost_session_from(&self, osd: u32) -> bool {
        let is_its_session = |connection: &Connection| {
            connection.peer_name() == Some(EntityName::osd(osd))
                && !self.handler.pingers.contains_key(&connection.id())
        };
        self.handler.last_pings.contains_key(&osd)
            && !self.messenger.connections().iter().any(is_its_session)
    }
}
