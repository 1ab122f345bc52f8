//! The front or back heartbeat messenger of an OSD.

use std::net::IpAddr;
use std::sync::Arc;

use super::handler::HeartbeatHandler;
use super::osd_map::SharedOsdMap;
use super::ud::UdSource;
use crate::Messenger;
use crate::network::MessengerBuilder;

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
        osd_map: SharedOsdMap,
    ) -> Self {
        let ud_source = builder.ud_provider().map(|provider| UdSource { provider, local_ip });
        let handler = Arc::new(HeartbeatHandler::new(osd_map, ud_source));
        Self { messenger: builder.for_heartbeats().build(handler.clone()), handler }
    }
}
